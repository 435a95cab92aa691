"""A checkpoint's config.json as one struct, with whatever Hocket cannot run refused by name.

This reads the JSON itself because transformers' config classes import torch, which would cost
every driver seconds and hundreds of megabytes. A test holds the defaults to transformers' own.
"""

from typing import Annotated, Any

import msgspec

from hocket.models.checkpoint import Checkpoint, CheckpointError, UnsupportedError

PAGE_SIZE = 16  # tokens in a page of KV

Size = Annotated[int, msgspec.Meta(gt=0)]

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

# For each model_type: its class, and what transformers assumes where config.json is silent.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}),
}
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int = 0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Fields keep config.json's names where it has one."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool
    headless: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sliding_window: Size | None
    rope: Rope
    dtype: str


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    checkpoint.path("config.json")
    stored = checkpoint.settings("config.json")
    try:
        return _parse(stored)
    except KeyError as error:
        raise CheckpointError(f"config.json of {checkpoint.name} lacks {error}") from error
    except NotImplementedError as error:
        raise UnsupportedError(f"cannot run {checkpoint.name}: {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"cannot run {checkpoint.name}: {error}") from error


def _parse(stored: dict[str, Any]) -> ModelSpec:
    family = stored["model_type"]
    architecture, defaults = _FAMILIES.get(family, (None, {}))
    declared = (stored.get("architectures") or [architecture or family])[0]
    # An embedding model is often saved as the bare decoder, with no head to generate with.
    headless = architecture is not None and declared == architecture.replace("ForCausalLM", "Model")
    if declared != architecture and not headless:
        known = ", ".join(name for name, _ in _FAMILIES.values())
        raise NotImplementedError(f"the architecture {declared} ({family}) is not one of {known}")
    config = defaults | stored
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", quantisation)
        raise NotImplementedError(f"quantisation ({method}) is not supported")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise NotImplementedError("bidirectional attention is not supported")
    if config.get("hidden_act", "silu") != "silu":
        raise NotImplementedError(f"the activation {config['hidden_act']!r} is not supported")

    heads = config["num_attention_heads"]
    biased = family in ("llama", "qwen3") and config.get("attention_bias", False)
    dtype = config.get("dtype") or config.get("torch_dtype")
    resolved = {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "tie_word_embeddings": headless or config.get("tie_word_embeddings", False),
        "headless": headless,
        "qkv_bias": biased or family == "qwen2",
        "output_bias": biased,
        "mlp_bias": family == "llama" and config.get("mlp_bias", False),
        "qk_norm": family == "qwen3",
        "sliding_window": config["sliding_window"] if _slides(config) else None,
        "rope": _rope(config),
        "dtype": dtype if dtype in ("bfloat16", "float16") else "float32",
    }
    spec = msgspec.convert(config | resolved, ModelSpec)
    if spec.num_attention_heads % spec.num_key_value_heads or spec.head_dim % 2:
        raise ValueError("num_key_value_heads must divide the query heads, and head_dim be even")
    return spec


def _slides(config: dict[str, Any]) -> bool:
    if not config["model_type"].startswith("qwen"):
        return config["model_type"] == "mistral"
    if kinds := config.get("layer_types"):
        sliding = "sliding_attention" in kinds
    else:
        sliding = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    return sliding and config.get("use_sliding_window", False)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Merge the old spelling (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`)."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | given
    if rope["rope_type"] == "llama3":
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope["rope_type"] not in _ROPE_NEEDS:
        raise NotImplementedError(
            f"the rope type {rope['rope_type']!r} is not one of {list(_ROPE_NEEDS)}"
        )
    if rope["partial_rotary_factor"] not in (None, 1):
        raise NotImplementedError("partial_rotary_factor is not supported")
    if any(isinstance(value, dict) for value in given.values()):
        raise NotImplementedError("rope settings that differ by layer type are not supported")
    if missing := [key for key in _ROPE_NEEDS[rope["rope_type"]] if key not in rope]:
        raise KeyError(missing[0])
    return rope
