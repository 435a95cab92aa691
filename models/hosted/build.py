"""Builds transformers' module for a config, with no storage for its weights."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hocket.models.hosted import attention, experts, recurrences
from hocket.models.hosted.rope import fix_angles
from hocket.models.hosted.spec import HostedSpec
from hocket.models.weights.checkpoint import ChangedError, Checkpoint

# A checkpoint with towers for pictures or sound keeps its wrapper, whose head is the exact one.
_WRAPPERS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_MULTIMODAL_LM_MAPPING")


def build_module(spec: HostedSpec, tied: bool = True) -> Any:
    """Its parameters and stored buffers are on the meta device. Other buffers have their values.

    With `tied` False, the head is a parameter of its own whatever the config says.
    """
    config = _read_config(spec)
    model_class = _model_class(spec, config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    for each in config, config.get_text_config():
        each.dtype = torch.float32
        if not tied:
            each.tie_word_embeddings = False
    with torch.device("meta"):
        module = model_class._from_config(config, attn_implementation="eager")
    _compute_buffers(module)
    module.eval().requires_grad_(False)
    fix_angles(module)
    experts.hook_llama4(module)
    recurrences.install(module)
    choose_hooks(module, attention.UNMASKED)
    return module


def choose_hooks(module: nn.Module, attention_hook: str) -> None:
    for config in _configs(module):
        config._attn_implementation = attention_hook
        config._experts_implementation = experts.NAME


def _configs(module: nn.Module) -> Iterator[Any]:
    found = (getattr(each, "config", None) for each in module.modules())
    unique = {id(each): each for each in found if isinstance(each, transformers.PreTrainedConfig)}
    yield from unique.values()


def _read_config(spec: HostedSpec) -> Any:
    stored = json.loads(spec.config)
    model_type = stored.get("model_type")
    if model_type == "mistral" and "layer_types" in stored:  # as AutoConfig has it
        model_type = "ministral"
    config_class = _own_class(spec, stored.get("auto_map"), "AutoConfig")
    if config_class is None:
        if model_type not in transformers.CONFIG_MAPPING:
            raise NotImplementedError(
                f"transformers {transformers.__version__} has no model_type {model_type!r}"
            )
        config_class = transformers.CONFIG_MAPPING[model_type]
    # from_pretrained reads numbers that JSON lacks, such as infinity, in this way.
    return config_class.from_dict(config_class._decode_special_floats(stored))


def _model_class(spec: HostedSpec, config: Any) -> Any:
    if own := _own_class(spec, getattr(config, "auto_map", None), "AutoModelForCausalLM"):
        return own
    if config.is_encoder_decoder:
        raise NotImplementedError("it is an encoder-decoder")
    names = ["MODEL_FOR_CAUSAL_LM_MAPPING"]
    says_causal = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if config.get_text_config() is not config:
        names = [*names, *_WRAPPERS] if says_causal else [*_WRAPPERS, *names]
    for name in names:
        mapping = getattr(transformers, name, {})
        if type(config) in mapping:
            return mapping[type(config)]
    raise NotImplementedError(f"transformers has no causal language model for {config.model_type}")


def _own_class(spec: HostedSpec, auto_map: dict[str, str] | None, role: str) -> Any:
    if spec.code is None or role not in (auto_map or {}):
        return None
    assert auto_map is not None
    name, commit = spec.code
    if commit is None and Checkpoint.open(name).code_digests() != spec.code_digests:
        raise ChangedError(f"the Python files of {name} have changed since they were first read")
    return get_class_from_dynamic_module(auto_map[role], name, revision=commit)


def _compute_buffers(module: Any) -> None:
    """Those that no checkpoint stores, such as rope's frequencies: as `from_pretrained` does."""
    for name, buffer in list(module.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    for each in module.modules():
        each._is_hf_initialized = False
    module.initialize_weights()
