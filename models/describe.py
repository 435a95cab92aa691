"""Chooses the implementation that runs a checkpoint, and asks it for the `ModelInfo`."""

import re
from contextlib import suppress
from typing import cast

import msgspec

from hocket.models.encoders.families import architecture, find_vision, has_encoder
from hocket.models.formats import ScaleType
from hocket.models.hosted.spec import HostedSpec
from hocket.models.inquiry import hosted_info
from hocket.models.model import ModelInfo, declared_dtype
from hocket.models.native.families import FAMILIES, is_family_class, read_spec
from hocket.models.native.spec import ModelSpec
from hocket.models.overrides import Config, read_config
from hocket.models.quantisation import ON_LOAD, Quantisation
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError, UnsupportedError
from hocket.models.weights.formats.declared import declared_quantisation, without_declaration
from hocket.models.weights.formats.parts import quantised_layers

# This matches the class in `architectures`, to which trainers add prefixes of their own.
_OTHER_TASK = re.compile(
    r"Classif|Reward|Regression|QuestionAnswering|MultipleChoice|MaskedLM|Bi(directional)?Model"
)
# The names under which transformers' causal models store an output head.
_HEAD = re.compile(
    r"^(head|output)\."
    r"|(^|\.|_)(lm_head|lm_loss|embed_out|unembed|output_projection|pred_layer|predictions)\."
)
_ENCODER_CLASSES = {"AutoModel", "AutoModelForSeq2SeqLM", "AutoModelForSequenceClassification"}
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
    name = f"{checkpoint.name} with its hf_overrides" if hf_overrides else checkpoint.name
    try:
        quantisation = _quantisation(checkpoint, config, quantization)
        config = without_declaration(config)
        _check_runnable(config)
        info = _native_info(config, model_impl, trust_remote_code)
        if info is None:
            info = _hosted_info(checkpoint, config, model_impl, trust_remote_code, may_import_torch)
    except NotImplementedError as error:
        raise UnsupportedError(f"cannot run {name}: {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot run {name}: {error}") from error
    if not has_encoder(config) and _lacks_a_head(checkpoint, config, info):
        info = _without_head(info)
    info = _with_vision(checkpoint, config, info)
    info = msgspec.structs.replace(info, quantisation=quantisation)
    return info if dtype == "auto" else msgspec.structs.replace(info, dtype=dtype)


def _check_runnable(config: Config) -> None:
    """Refuses what neither implementation runs."""
    text = config.get("text_config") or config
    if not isinstance(config.get("model_type"), str):
        raise ValueError("its config.json lacks 'model_type'")
    if has_encoder(config):
        if (config.get("auto_map") or {}).keys() & _ENCODER_CLASSES:
            raise NotImplementedError("it is an encoder with code of its own")
        return
    if _OTHER_TASK.search(architecture(config)):
        raise NotImplementedError(
            f"the architecture {architecture(config)} is not a causal language model"
        )
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise NotImplementedError("bidirectional attention is not supported")


def _quantisation(checkpoint: Checkpoint, config: Config, asked: str | None) -> Quantisation | None:
    declared = declared_quantisation(checkpoint, config, cast(ScaleType, declared_dtype(config)))
    if declared and _may_be_quantised(checkpoint):
        if asked and not declared.is_called(asked):
            raise ValueError(
                f"quantization={asked!r} conflicts with its own quantisation ({declared.name}): "
                "leave the setting out, or use the 16-bit checkpoint"
            )
        return declared
    if asked and asked not in ON_LOAD:
        raise ValueError(
            f"quantization={asked!r}: it is not quantised, and only {', '.join(ON_LOAD)} "
            "can be applied while loading"
        )
    return Quantisation(asked, on_load=True) if asked else None


def _may_be_quantised(checkpoint: Checkpoint) -> bool:
    """A model that was dequantised and saved often keeps the declaration in its config."""
    with suppress(CheckpointError):  # Dummy weights need no files, and loading names a fault.
        return bool(quantised_layers(checkpoint.tensor_names()))
    return True


def _with_vision(checkpoint: Checkpoint, config: Config, info: ModelInfo) -> ModelInfo:
    found = find_vision(checkpoint, config)
    if isinstance(found, str):
        return without_images(info, found)
    if isinstance(info.spec, HostedSpec) and info.spec.code:
        return without_images(info, "the checkpoint runs code of its own")
    if reason := info.limits.get("prompt_embeds"):
        return without_images(info, reason)
    return msgspec.structs.replace(info, vision=found)


def without_images(info: ModelInfo, reason: str) -> ModelInfo:
    return msgspec.structs.replace(info, vision=None, limits=info.limits | {"images": reason})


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


def _hosted_info(
    checkpoint: Checkpoint,
    config: Config,
    model_impl: str,
    trust_remote_code: bool,
    may_import_torch: bool,
) -> ModelInfo:
    hosted = config if trust_remote_code else _as_transformers_knows(config)
    try:
        return hosted_info(checkpoint, hosted, trust_remote_code, may_import_torch)
    except NotImplementedError as lacking:
        if model_impl == "transformers" and config["model_type"] in FAMILIES:
            raise ValueError(f'{lacking}; model_impl="auto" tries the native code') from None
        raise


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
    if architecture(config).lower().endswith(bare_decoder):
        return True
    if not info.tied:
        with suppress(CheckpointError):  # Dummy weights need no files, and loading names a fault.
            return not any(map(_HEAD.search, checkpoint.tensor_names()))
    return False


def _without_head(info: ModelInfo) -> ModelInfo:
    if isinstance(info.spec, ModelSpec):
        return msgspec.structs.replace(info.spec, headless=True, tie_word_embeddings=True).info()
    return msgspec.structs.replace(info, headless=True)
