"""What PEFT's `LoraConfig` says of each layer. Whatever else it may say is refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.names import numbers_in

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_LARGEST_ALPHA = 1e9  # far beyond any in use. Much larger ones overflow a norm's squares.

# These tell how it was trained or stored. Its tensors and its results are those of plain LoRA.
_HARMLESS = {
    "auto_mapping",
    "base_model_name_or_path",
    "fan_in_fan_out",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules_to_tie",
    "task_type",
}
# `init_lora_weights` says whether these changed the base. A converted adapter still has them.
_INIT_CONFIGS = {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"}
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "bias": "trained biases",
    "lora_bias": "a bias of lora_B",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
}
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


class LoraSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] = []
    target_parameters: list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    ensure_weight_tying: bool = False

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a `LoraConfig`, or a dict as in adapter_config.json."""
        given = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(given, Mapping):
            raise CheckpointError(f"config must be a dict or a LoraConfig, not {type(config)}")
        if given and all(hasattr(each, "peft_type") for each in given.values()):
            raise CheckpointError(
                f"config holds the configs of adapters: pass peft_config[{next(iter(given))!r}]"
            )
        kind = given.get("peft_type")
        if kind not in (None, "LORA"):  # First, since the other settings are then another method's.
            name = getattr(kind, "value", kind)  # PEFT's types are enums.
            raise CheckpointError(f"the adapter's peft_type is {name!r}: only LORA is supported")
        ours = {}
        for key, value in given.items():
            if key not in cls.__struct_fields__:
                _check_unused(key, value)
            elif value is not None or key in ("r", "lora_alpha"):  # Their null is no default.
                ours[key] = value
        try:
            return msgspec.convert(ours, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"the adapter's config is not valid: {error}") from error

    def rank_of(self, key: str) -> int:
        """Here and below, `key` names a module, or a parameter that is targeted itself."""
        return int(_by_pattern(self.rank_pattern, key, self.r))

    def scale_of(self, key: str) -> float:
        rank = self.rank_of(key)
        alpha = _by_pattern(self.alpha_pattern, key, self.lora_alpha)
        if not abs(alpha) < _LARGEST_ALPHA:
            raise CheckpointError(f"the adapter's lora_alpha is {alpha} for {key}")
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, key: str) -> bool:
        return _is_among(self.target_parameters, key)

    def why_left_out(self, module: str) -> str | None:
        """The setting by which PEFT would give this module no adapter, if there is one."""
        targets = self.target_modules
        if self.exclude_modules and _is_among(self.exclude_modules, module):
            return "exclude_modules"
        if targets is None or targets == "all-linear":
            return None
        if self.ensure_weight_tying and not numbers_in(module):  # PEFT unlists a tied head.
            return None
        if not _is_among(targets, module):
            return "target_modules"
        if isinstance(targets, str) or module in targets or self._is_in_chosen_layer(module):
            return None
        return "layers_to_transform"

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = _listed(self.layers_to_transform)
        lists = [rf"(?:.*?\.)??{each}" for each in _listed(self.layers_pattern or [])]
        for pattern in lists or [r".*?\.[^.]*"]:
            if found := _match(rf"{pattern}\.(?P<layer>\d+)\..*", module):
                return not chosen or int(found["layer"]) in chosen
        return not chosen


def _check_unused(key: str, value: Any) -> None:
    if key == "init_lora_weights":
        if isinstance(value, str) and value.lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise CheckpointError(
                f"the adapter's init_lora_weights is {value!r}, so it was trained on changed base "
                "weights: convert it with save_pretrained's "
                "path_initial_model_for_weight_conversion, or merge it"
            )
    elif value and key not in _HARMLESS | _INIT_CONFIGS and (key, value) != ("bias", "none"):
        feature = f" ({_FEATURES[key]})" if key in _FEATURES else ""
        raise CheckpointError(
            f"the adapter's config sets {key}{feature}, which is not supported: merge it into its "
            "base model with PEFT's merge_and_unload"
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_among(names: str | list[str], key: str) -> bool:
    """A string is a regular expression. A list holds whole names, or their last parts."""
    if isinstance(names, str):
        return bool(_match(names, key))
    return any(f".{key}".endswith(f".{name}") for name in names)


def _by_pattern(values: Mapping[str, float], key: str, default: float) -> float:
    matching = (value for each, value in values.items() if _match(rf"(.*\.)?({each})", key))
    return next(matching, default)


def _match(pattern: str, key: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, key)
    except re.error as error:
        raise CheckpointError(
            f"the adapter's config has a pattern that is not valid, {pattern!r}: {error}"
        ) from error
