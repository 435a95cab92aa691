"""Chooses the implementation that runs a checkpoint, and asks it for the `ModelInfo`."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from hocket.models.inquiry import hosted_info
from hocket.models.model import ModelInfo
from hocket.models.native.families import is_family_class, read_spec
from hocket.models.native.spec import ModelSpec
from hocket.models.overrides import Config, read_config
from hocket.models.quantisation import Quantisation
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError, UnsupportedError

# This matches the class in `architectures`, to which trainers add prefixes of their own.
_OTHER_TASK = re.compile(
    r"Classif|Reward|Regression|QuestionAnswering|MultipleChoice|MaskedLM|Bi(directional)?Model"
)
# The names under which transformers' causal models store an output head.
_HEAD = re.compile(
    r"^(head|output)\."
    r"|(^|\.|_)(lm_head|lm_loss|embed_out|unembed|output_projection|pred_layer|predictions)\."
)
# Native families that transformers has under another name.
KNOWN_AS = {"kimi_k2": "deepseek_v3"}


def describe(
    checkpoint: Checkpoint,
    *,
    model_impl: str = "auto",
    hf_overrides: Config | None = None,
    trust_remote_code: bool = False,
    dtype: str = "auto",
    quantization: str | None = None,
    may_import_torch: bool = False,
) -> ModelInfo:
    """The keywords are `EngineConfig`'s, but for the last. No weights are read. This blocks."""
    config = read_config(checkpoint, hf_overrides)
    quantised = checkpoint.settings("hf_quant_config.json")
    name = f"{checkpoint.name} with its hf_overrides" if hf_overrides else checkpoint.name
    try:
        _check_runnable(config, quantised)
        info = _native_info(config, model_impl, trust_remote_code)
        if info is None:
            hosted = config if trust_remote_code else _as_transformers_knows(config)
            info = hosted_info(checkpoint, hosted, trust_remote_code, may_import_torch)
    except NotImplementedError as error:
        raise UnsupportedError(f"cannot run {name}: {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot run {name}: {error}") from error
    if _lacks_a_head(checkpoint, config, info):
        info = _without_head(info)
    if quantization:
        info = msgspec.structs.replace(info, quantisation=Quantisation(quantization, on_load=True))
    return info if dtype == "auto" else msgspec.structs.replace(info, dtype=dtype)


def _check_runnable(config: Config, hf_quant_config: Config) -> None:
    """Refuses what neither implementation runs."""
    text = config.get("text_config") or config
    if method := _quantisation(config) or _quantisation(text) or _method(hf_quant_config):
        raise NotImplementedError(f"quantisation ({method}) is not supported")
    if not isinstance(config.get("model_type"), str):
        raise ValueError("its config.json lacks 'model_type'")
    if _OTHER_TASK.search(_architecture(config)):
        raise NotImplementedError(
            f"the architecture {_architecture(config)} is not a causal language model"
        )
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise NotImplementedError("bidirectional attention is not supported")


def _quantisation(config: Config) -> str | None:
    return _method(config.get("quantization_config") or config.get("compression_config"))


def _method(declared: dict[str, Any] | None) -> str | None:
    if not declared:
        return None
    details = declared.get("quantization") or declared  # as ModelOpt writes it
    names = [declared.get("quant_method"), details.get("quant_algo")]
    return " ".join(filter(None, names)) or ", ".join(declared)


def _architecture(config: Config) -> str:
    declared = config.get("architectures") or [""]
    return declared if isinstance(declared, str) else declared[0]


def _native_info(config: Config, model_impl: str, trust_remote_code: bool) -> ModelInfo | None:
    """None where transformers' code is to run the model."""
    if model_impl == "transformers":
        return None
    try:
        if trust_remote_code:
            _check_own_class(config)
        return read_spec(config).info()
    except NotImplementedError as lacking:
        if model_impl == "auto":
            return None
        raise ValueError(
            f'model_impl="native" does not implement {lacking}; '
            'model_impl="auto" tries transformers\' code instead'
        ) from None


def _as_transformers_knows(config: Config) -> Config:
    return config | {"model_type": KNOWN_AS.get(config["model_type"], config["model_type"])}


def _check_own_class(config: Config) -> None:
    """A checkpoint's copy of a family's code gives way to the native one. Other code does not."""
    own_class = (config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if own_class and not is_family_class(own_class.rpartition(".")[2]):
        raise NotImplementedError(f"the checkpoint's own class {own_class}")


def _lacks_a_head(checkpoint: Checkpoint, config: Config, info: ModelInfo) -> bool:
    """An embedding model is often saved without one, whatever class its config names."""
    bare_decoder = config["model_type"].replace("_", "") + "model"
    if _architecture(config).lower().endswith(bare_decoder):
        return True
    if not info.tied:
        with suppress(CheckpointError):  # Dummy weights need no files, and loading names a fault.
            return not any(map(_HEAD.search, checkpoint.tensor_names()))
    return False


def _without_head(info: ModelInfo) -> ModelInfo:
    if isinstance(info.spec, ModelSpec):
        return msgspec.structs.replace(info.spec, headless=True, tie_word_embeddings=True).info()
    return msgspec.structs.replace(info, headless=True)
