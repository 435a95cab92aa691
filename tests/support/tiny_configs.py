"""A tiny config for any `model_type` of transformers, with every kind of layer that the type has.

Each field that a config has is looked up by name in one table. `OVERRIDES` holds the exceptions.
"""

import copy
import dataclasses

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.support.checkpoints import BOS, EOS

VOCAB = 258
HIDDEN = 64
LAYERS = 4
HEADS = 4
KV_HEADS = 2
WINDOW = 20  # not a whole number of pages
CHUNK = 24
POSITIONS = 1024

_FIELDS_BY_SIZE = [
    (VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size"),
    (HIDDEN, "hidden_size d_model n_embd emb_dim embedding_dim embed_dim word_embed_proj_dim"),
    (HIDDEN, "embedding_size input_embedding_size output_embedding_size out_hidden_size"),
    (HIDDEN, "lru_width ple_embed_dim shape_embed_dim pronunciation_embed_dim"),
    (HIDDEN, "hidden_size_global projector_input_dim projector_output_dim vision_output_dim"),
    (HIDDEN, "adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers num_blocks depth"),
    (LAYERS, "decoder_layers encoder_layers num_decoder_layers num_encoder_layers"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    # Attention
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads"),
    (KV_HEADS, "num_key_value_heads num_kv_heads swa_num_key_value_heads"),
    (24, "head_dim swa_head_dim dim_head kv_channels"),
    (16, "d_head attention_head_size qk_nope_head_dim query_pre_attn_scalar"),
    (8, "qk_rope_head_dim rotary_dim"),
    (12, "v_head_dim"),
    (28, "kv_lora_rank"),
    (20, "q_lora_rank o_lora_rank"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    (WINDOW, "keep_window_size rel_extent"),
    (2 * WINDOW, "local_attention"),
    (CHUNK, "attention_chunk_size"),
    (16, "floor_scale log_scaling_n_floor"),
    # Sparse attention, which must choose among more tokens than it keeps
    (16, "index_head_dim indexer_head_dim index_topk indexer_budget"),
    (2, "index_n_heads index_num_heads indexer_n_heads"),
    # Feed-forward layers and experts
    (80, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_inner dff dim_ff"),
    (80, "decoder_ffn_dim encoder_ffn_dim feed_forward_size dense_intermediate_size"),
    (80, "first_dense_intermediate_size mlp_only_intermediate_size"),
    (24, "moe_intermediate_size expert_ffn_hidden_size"),
    (40, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    (40, "shared_intermediate_size moe_shared_expert_intermediate_size"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num"),
    (2, "n_group num_expert_group"),
    (1, "topk_group first_k_dense_replace num_dense_layers"),
    # Recurrences
    (2, "linear_num_key_heads n_groups mamba_n_groups mamba_ngroups"),
    (4, "linear_num_value_heads linear_num_heads"),
    (16, "linear_key_head_dim linear_head_dim"),
    (12, "linear_value_head_dim"),
    (8, "mamba_num_heads mamba_n_heads"),
    (16, "mamba_head_dim mamba_d_head"),
    (2 * HIDDEN, "mamba_d_ssm"),
    (12, "ssm_state_size mamba_d_state state_size"),
    (16, "chunk_size mamba_chunk_size block_size"),
    # Low ranks
    (8, "time_step_rank mamba_dt_rank adapter_rank laurel_rank hc_lowrank loop_gate_rank"),
    (8, "hidden_size_per_layer_input router_hidden_size"),
    # Caps that are reached, and scales that are not 1
    (2.0, "attn_logit_softcapping swiglu_limit"),
    (3.0, "final_logit_softcapping logits_soft_cap"),
    (0.3, "attention_multiplier"),
    (0.8, "residual_multiplier logit_scale"),
    (1.5, "embedding_multiplier logits_scaling routed_scaling_factor"),
    # Tokens
    (BOS, "bos_token_id pad_token_id decoder_start_token_id"),
    (EOS, "eos_token_id forced_eos_token_id"),
    (True, "is_decoder"),
]
SIZES = {field: size for size, fields in _FIELDS_BY_SIZE for field in fields.split()}
# Where these default to None, that is no choice of the architecture's.
_ALWAYS_SET = {"num_key_value_heads", "bos_token_id", "eos_token_id"}
_LAYER_KINDS = ["layer_types", "mlp_layer_types", "layers_block_type", "indexer_types"]

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
_BOTH_KINDS = {"layer_types": [SLIDING, FULL] * 2}
_SHORT_CONVOLUTIONS = {"layer_types": ["conv", FULL] * 2, "block_multiple_of": 8}
_SHARED_BLOCKS = {"layers_block_type": [LINEAR, "hybrid"] * 2, "num_key_value_heads": HEADS}
_MAMBA_WITH_ATTENTION = {"attn_layer_period": 2, "attn_layer_offset": 1}
_QWEN4 = {
    "head_dim": 16,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
OVERRIDES = {
    "bailing_hybrid": {"head_dim": 16},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere2_moe": {"first_k_dense_replace": 1},
    "cohere_compass_text": _BOTH_KINDS
    | {"rope_parameters": {SLIDING: _ROPE | {"mrope_section": [3, 3, 2]}, FULL: None}},
    "dbrx": {"attn_config": {"kv_n_heads": KV_HEADS, "rope_theta": 1e4, "clip_qkv": 2.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "head_dim": 32,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    },
    # Its scales are divided by `initializer_range`: at the default, fp32 is 0.1 away from fp64.
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "head_dim": 24,
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": HEADS,
        "swa_q_lora_rank": 20,
        "swa_kv_lora_rank": 28,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 12,
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 4, 4]},
    "emu3": {"vocabulary_map": {"<image>": VOCAB}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16, "embed_dim": 4},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "gemma3n_text": {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 2,
        "intermediate_size": 80,
        "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0, 0.0, 0.0],
    },
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "head_dim": 24},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2},
    "helium": {"head_dim": HIDDEN // HEADS},
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 2, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": 24},
    "hunyuan_v1_moe": {"head_dim": 24},
    "inkling2_loop_text": {
        "num_hidden_layers": 6,
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    },
    "inkling_text": {"logits_mup_width_multiplier": 1.5},
    "jamba": _MAMBA_WITH_ATTENTION,
    # With fewer heads, an indexer's scores tie at zero.
    "deepseek_v32": {"index_n_heads": 32},
    "glm_moe_dsa": {"index_n_heads": 32},
    "kolibri1_1": {"head_dim": 16, "index_compression": 4, "index_num_local_tokens": 4},
    "laguna": _BOTH_KINDS | {"num_attention_heads_per_layer": [6, 4] * 2},
    "lfm2": _SHORT_CONVOLUTIONS,
    "lfm2_moe": _SHORT_CONVOLUTIONS,
    "llama4_text": {"interleave_moe_layer_step": 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "mellum": _BOTH_KINDS,
    "minicpm3": {"dim_model_base": 48},
    "minimax_m3_vl_text": {
        "layer_types": [FULL, "minimax_m3_sparse"] * 2,
        "index_block_size": 4,
        "index_topk_blocks": 4,
    },
    "ministral": {"head_dim": 24},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, LINEAR, "mlp"]},
    "phi3": {"sliding_window": WINDOW},
    "qwen3_next": {"mlp_only_layers": [1]},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_text": _QWEN4,
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds_dim": [HIDDEN // 2, HIDDEN // 2],
        "axial_pos_shape": [32, 32],
        "local_attn_chunk_length": 16,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS,
    "zamba2": _SHARED_BLOCKS,
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2}
    | {"sliding_window": WINDOW},
}


def tiny_config(model_type, **changes):
    """`changes` are to the config of the text model."""
    return _shrunk(CONFIG_MAPPING[model_type](), changes)


def _shrunk(default, changes):
    fields = _shrunk_fields(default)
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if part is not None:
            fields[name] = _shrunk(part, changes if name == "text_config" else {})
    fields |= copy.deepcopy(OVERRIDES.get(default.model_type, {}))
    if "text_config" not in default.sub_configs:
        fields |= changes

    # A pattern that repeats every six layers would leave a model of four with one kind.
    config = type(default)(**copy.deepcopy(fields))
    for name in _LAYER_KINDS:
        kinds = list(dict.fromkeys(getattr(default, name, None) or []))
        layers = getattr(config, name, None) or []
        if name not in fields and set(kinds) - set(layers):
            fields[name] = [kinds[layer % len(kinds)] for layer in range(len(layers))]
    return type(default)(**fields)


def _shrunk_fields(default):
    stored = default.to_dict()
    fields = {}
    for name in SIZES.keys() & {field.name for field in dataclasses.fields(default)}:
        value = stored.get(default.attribute_map.get(name, name))
        if name in _ALWAYS_SET or isinstance(value, int | float):
            fields[name] = SIZES[name]
        elif value is None and name == "sliding_window":  # not the class's own default
            fields[name] = None
    if "kv_lora_rank" in fields:  # Latent attention has a key for every head.
        fields["num_key_value_heads"] = HEADS
        fields.pop("head_dim", None)
    return fields
