"""Reads a hosted model's config as `AutoConfig` would, and finds a checkpoint's own classes."""

import json
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hocket.models.hosted.failures import UnusableError, explained
from hocket.models.hosted.spec import HostedSpec
from hocket.models.weights.checkpoint import ChangedError, Checkpoint
from hocket.models.weights.code import without_code

# A trainer may have left these set. They change what a forward returns, and not its logits.
_PLAIN_OUTPUT = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}
_TEXT_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size")


def has_own_code(stored: dict[str, Any]) -> bool:
    """A copy of a class that transformers has does not count. It is older, and seldom has hooks."""
    auto_map = stored.get("auto_map") or {}
    name = auto_map.get("AutoModelForCausalLM", "").rpartition(".")[2]
    known = stored.get("model_type") in transformers.CONFIG_MAPPING
    return bool(auto_map) and not (known and name and hasattr(transformers, name))


def read_config(spec: HostedSpec) -> Any:
    stored = json.loads(spec.config, object_hook=None if spec.code else without_code)
    for each in stored, stored.get("text_config") or {}:
        each.update({key: value for key, value in _PLAIN_OUTPUT.items() if key in each})
    config_class = own_class(spec, stored.get("auto_map"), "AutoConfig") or _known_class(stored)
    with explained("transformers rejects its config.json"):
        # from_pretrained reads numbers that JSON lacks, such as infinity, in this way.
        config = config_class.from_dict(config_class._decode_special_floats(stored))
    _check_text_config(stored, config)
    return config


def own_class(spec: HostedSpec, auto_map: dict[str, str] | None, role: str) -> Any:
    if spec.code is None or not auto_map or role not in auto_map:
        return None
    name, commit = spec.code
    if commit is None and Checkpoint.open(name).code_digests() != spec.code_digests:
        raise ChangedError(f"the Python files of {name} have changed since they were first read")
    with explained(f"its code cannot be imported with transformers {transformers.__version__}"):
        return get_class_from_dynamic_module(auto_map[role], name, revision=commit)


def _known_class(stored: dict[str, Any]) -> Any:
    model_type = stored.get("model_type")
    if model_type == "mistral" and "layer_types" in stored:  # as AutoConfig has it
        model_type = "ministral"
    if model_type not in transformers.CONFIG_MAPPING:
        raise NotImplementedError(
            f"transformers {transformers.__version__} has no model type {model_type!r}"
        )
    return transformers.CONFIG_MAPPING[model_type]


def _check_text_config(stored: dict[str, Any], config: Any) -> None:
    text = config.get_text_config()
    if any("compressed" in kind for kind in getattr(text, "layer_types", None) or ()):
        raise NotImplementedError(
            "compressed attention, which pools runs of tokens into one key, is not implemented"
        )
    if "text_config" in config.sub_configs and "text_config" not in stored:
        # Some types make it from the outer config. The others take another model's defaults.
        sizes = stored.keys() & _TEXT_SIZES
        if any(stored[size] != getattr(text, size, stored[size]) for size in sizes):
            raise UnusableError(
                "its config.json lacks 'text_config', where transformers looks for the text "
                f"model of a {config.model_type}"
            )
