"""A checkpoint's config.json as one struct, with whatever Hocket cannot run refused by name.

This reads the JSON itself because transformers' config classes import torch, which would cost
every driver seconds and hundreds of megabytes. A test holds the defaults to transformers' own.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from hocket.models.caches import Paged
from hocket.models.model import LayerInfo, ModelInfo, Spec
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError, UnsupportedError

Size = Annotated[int, msgspec.Meta(gt=0)]

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_QWEN_MOE = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}
_MIXTRAL = {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "num_mtp_layers": 1,
}


@dataclass(frozen=True)
class _Family:
    architecture: str
    defaults: dict[str, Any]  # what transformers assumes where config.json is silent
    fixed: dict[str, Any]  # what its code does, whatever config.json says


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_QWEN3 = {"mlp_bias": False, "qk_norm": True}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM", {"max_position_embeddings": 2048}, {"sliding_window": None}
    ),
    "mistral": _Family("MistralForCausalLM", _MISTRAL, _NO_BIAS),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, _NO_BIAS | {"qkv_bias": True}),
    "qwen3": _Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _QWEN3),
    "mixtral": _Family("MixtralForCausalLM", _MISTRAL | _MIXTRAL, _NO_BIAS),
    "qwen3_moe": _Family(
        "Qwen3MoeForCausalLM",
        _QWEN | _QWEN_MOE,
        _QWEN3 | {"layer_types": None, "max_window_layers": 0},
    ),
    "deepseek_v3": _Family(
        "DeepseekV3ForCausalLM", _DEEPSEEK, {"mlp_bias": False, "sliding_window": None}
    ),
}
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int = 0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 0.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def magnitude(self, weight: float) -> float:
        """How much YaRN sharpens attention to make up for a stretched context."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


class Mixture(msgspec.Struct, frozen=True):
    """The layers that have experts in place of an MLP, and how tokens are routed to them."""

    layers: frozenset[int]
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool
    grouped: bool  # DeepSeek's routing, which the rest is for
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    n_shared_experts: int = 0


class Latent(msgspec.Struct, frozen=True):
    """Attention over one compressed vector a token. `head_dim` is the width of its rotated part."""

    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool


class ModelSpec(Spec, frozen=True, kw_only=True):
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
    num_nextn_predict_layers: int  # stored after the last layer, to draft tokens
    tie_word_embeddings: bool
    headless: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sliding_window: Size | None
    rope: Rope
    mixture: Mixture | None
    latent: Latent | None
    dtype: str

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers

    def cache(self, layer: int) -> Paged:
        return Paged(
            layer=layer,
            heads=self.num_key_value_heads,
            head_dim=self.head_dim + (self.latent.kv_lora_rank if self.latent else 0),
            query_heads=self.num_attention_heads,
            parts=1 if self.latent else 2,
        )

    def layer_info(self, layer: int) -> LayerInfo:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        width = active = self.intermediate_size
        if self.mixture and self.has_experts(layer):
            each = self.mixture.moe_intermediate_size
            width = each * (self.mixture.num_experts + self.mixture.n_shared_experts)
            active = each * (self.mixture.num_experts_per_tok + self.mixture.n_shared_experts)
        return LayerInfo(
            parameters=(attention + 3 * width) * self.hidden_size,
            active_parameters=(attention + 3 * active) * self.hidden_size,
        )

    def info(self) -> ModelInfo:
        layers = range(self.num_hidden_layers)
        return ModelInfo(
            spec=self,
            model_type=self.model_type,
            dtype=self.dtype,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            headless=self.headless,
            tied=self.tie_word_embeddings,
            layers=tuple(map(self.layer_info, layers)),
            caches=tuple(map(self.cache, layers)),
            cuts=tuple(layers[1:]),
        )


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
    name = stored["model_type"]
    family, declared = _FAMILIES.get(name), (stored.get("architectures") or [None])[0]
    # An embedding model is often saved as the bare decoder, with no head to generate with.
    headless = family is not None and declared == family.architecture.replace(
        "ForCausalLM", "Model"
    )
    if family is None or not (headless or declared in (None, family.architecture)):
        known = ", ".join(each.architecture for each in _FAMILIES.values())
        raise NotImplementedError(
            f"the architecture {declared or name} ({name}) is not one of {known}"
        )
    config = family.defaults | stored | family.fixed
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", quantisation)
        raise NotImplementedError(f"quantisation ({method}) is not supported")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise NotImplementedError("bidirectional attention is not supported")
    if config.get("hidden_act", "silu") != "silu":
        raise NotImplementedError(f"the activation {config['hidden_act']!r} is not supported")

    heads = config["num_attention_heads"]
    biased, rope = config.get("attention_bias", False), _rope(config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    draft_layers = config.get("num_nextn_predict_layers", config.get("num_mtp_layers"))
    resolved = {
        "num_nextn_predict_layers": draft_layers or 0,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "tie_word_embeddings": headless or config.get("tie_word_embeddings", False),
        "headless": headless,
        "qkv_bias": family.fixed.get("qkv_bias", biased),
        "output_bias": biased,
        "mlp_bias": config.get("mlp_bias", False),
        "qk_norm": family.fixed.get("qk_norm", False),
        "sliding_window": config.get("sliding_window") if _slides(config, family) else None,
        "rope": rope,
        "mixture": _mixture(config),
        "latent": None,
        "dtype": dtype if dtype in ("bfloat16", "float16") else "float32",
    }
    if rope["rope_type"] == "yarn":  # Users add it to a config, and leave the old length there.
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        resolved["max_position_embeddings"] = max(stretched, config["max_position_embeddings"])
    if "kv_lora_rank" in family.defaults:
        shape = {"num_key_value_heads": 1, "head_dim": config["qk_rope_head_dim"]}
        resolved |= {"latent": config, **shape}
    spec = msgspec.convert(config | resolved, ModelSpec)
    if spec.num_attention_heads % spec.num_key_value_heads or spec.head_dim % 2:
        raise ValueError("num_key_value_heads must divide the query heads, and head_dim be even")
    return spec


def _mixture(config: dict[str, Any]) -> dict[str, Any] | None:
    layers = range(config["num_hidden_layers"])
    own = {"num_experts": config.get("num_local_experts", config.get("num_experts"))}
    match config["model_type"]:
        case "mixtral":
            own |= {"moe_intermediate_size": config["intermediate_size"], "norm_topk_prob": True}
            sparse = list(layers)
        case "qwen3_moe":
            step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
            sparse = [layer for layer in layers[step - 1 :: step] if layer not in dense]
        case "deepseek_v3":
            for name, known in {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}.items():
                if config.get(name, known) != known:
                    raise NotImplementedError(f"{name} {config[name]!r} is not supported")
            own = {"num_experts": config["n_routed_experts"]}
            if own["num_experts"] and own["num_experts"] < 2 * config["n_group"]:
                raise ValueError("n_group must leave two experts or more in a group")
            sparse = list(layers[config["first_k_dense_replace"] :])
        case _:
            return None
    own |= {"layers": sparse, "grouped": config["model_type"] == "deepseek_v3"}
    return config | own if sparse and own["num_experts"] else None


def _slides(config: dict[str, Any], family: _Family) -> bool:
    if "max_window_layers" not in family.defaults:
        return True
    if kinds := config.get("layer_types"):
        sliding = "sliding_attention" in kinds
    else:
        sliding = config["max_window_layers"] < config["num_hidden_layers"]
    return sliding and config["use_sliding_window"]


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Merge the old spelling (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`)."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | {key: value for key, value in given.items() if value is not None}
    if rope["rope_type"] in ("llama3", "yarn"):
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
