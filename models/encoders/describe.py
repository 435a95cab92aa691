"""The `ModelInfo` of an encoder or an encoder-decoder, from its config alone."""

import json
from typing import Any

from msgspec.structs import replace

from hocket.models.caches import Paged
from hocket.models.encoders.build import build_encoder
from hocket.models.hosted.spec import HostedSpec
from hocket.models.model import LayerInfo, ModelInfo, declared_dtype

_T5_POSITIONS = 4096
_LIMITS = {
    "double_sparsity": "it has an encoder",
    "kv_cache_dtype": "it has an encoder, whose keys and values have no scales",
    "pipeline_parallel_size": "it has an encoder, which is not cut into stages",
    "prompt_embeds": "it has an encoder",
}


def describe_encoder(stored_config: dict[str, Any]) -> ModelInfo:
    spec = HostedSpec(config=json.dumps(stored_config))
    module = build_encoder(spec)
    config = module.config
    describe = _encoder_decoder if config.is_encoder_decoder else _encoder
    particulars = describe(module)
    parameters = module.num_parameters() - module.get_input_embeddings().weight.numel()
    dtype = declared_dtype(stored_config)
    each = parameters // len(particulars["caches"])
    return ModelInfo(
        spec=replace(spec, resolved=config.to_json_string(use_diff=False)),
        model_type=config.model_type,
        dtype="bfloat16" if dtype in particulars["limits"] else dtype,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        tied=True,
        layers=(LayerInfo(parameters=each, active_parameters=each),) * len(particulars["caches"]),
        cuts=(),
        **particulars,
    )


def _encoder(module: Any) -> dict[str, Any]:
    """No later step reads its keys and values. So it counts as one layer, with one cache."""
    config = module.config
    heads = config.num_attention_heads
    skipped = 0 if config.model_type == "bert" else config.pad_token_id + 1
    return {
        "max_positions": config.max_position_embeddings - skipped,
        "headless": True,
        "caches": _caches(1, heads, config.hidden_size // heads),
        "limits": _LIMITS | {"speculative_model": "it generates no tokens"},
        "encoder_only": True,
        "ranks_pairs": hasattr(module, "classifier"),
    }


def _encoder_decoder(module: Any) -> dict[str, Any]:
    config = module.config
    limits = _LIMITS | {"speculative_model": 'only "ngram" drafts for an encoder-decoder'}
    common = {"headless": False, "limits": limits, "source": "text"}
    if config.model_type == "t5":
        limits["float16"] = "its activations exceed that type's range; use bfloat16 or float32"
        limits["max_model_len"] = "for more, raise n_positions in hf_overrides"
        return common | {
            "max_positions": max(getattr(config, "n_positions", 0), _T5_POSITIONS),
            "caches": _caches(config.num_decoder_layers, config.num_heads, config.d_kv),
        }
    heads = config.decoder_attention_heads
    if config.encoder_attention_heads != heads:
        raise NotImplementedError("its encoder and its decoder have different numbers of heads")
    common["caches"] = _caches(config.decoder_layers, heads, config.d_model // heads)
    if config.model_type == "bart":
        return common | {"max_positions": config.max_position_embeddings}
    return common | {
        "max_positions": config.max_target_positions,
        "source": "audio",
        "audio_positions": config.max_source_positions,
    }


def _caches(layers: int, heads: int, dim: int) -> tuple[Paged, ...]:
    return tuple(
        Paged(layer=layer, heads=heads, head_dim=dim, query_heads=heads) for layer in range(layers)
    )
