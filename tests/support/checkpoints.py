"""Tiny random checkpoints, and tokenizers of both families."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WITH_EOS = processors.TemplateProcessing(
    "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_COMMON = {
    "vocab_size": 258,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = ["llama", "llama3", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "deepseek"]
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
# With fewer heads, many scores would be exactly zero, and transformers breaks ties in no set way.
_INDEXED = _DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 14, "index_topk": 12}
INDEXED = ["deepseek_v32", "glm5"]
VARIANTS = {
    # SmolLM2's heads, which two shards do not divide.
    "llama": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1, "head_dim": 16}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 6}),
    "mixtral": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [0],
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "rope_parameters": YARN,
        },
    ),
    "deepseek": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "deepseek_plain": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "deepseek_v32": (
        "deepseek_v32",
        _INDEXED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm5": (
        "glm_moe_dsa",
        _INDEXED
        | {"num_hidden_layers": 4, "indexer_types": ["full", "full", "full", "shared"]}
        | {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"]},
    ),
    "deep": ("llama", {"num_hidden_layers": 4}),
    "spare_rows": ("llama", {"vocab_size": 1000}),
}


def _with_bos(tokenizer):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def byte_level():
    """A token for each byte, so that random output is cut inside characters all the time."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _with_bos(tokenizer)


def sentencepiece():
    """Laid out as Llama 2's and Mistral's are."""
    letters = [*"▁abcdefghijklmnopqrstuvwxyz", "▁a", "▁w"]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "w")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _with_bos(tokenizer)


def save_tokenizer(folder):
    byte_level().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make(name, folder, seed=0, noise=0):
    """With `noise` it is a near copy, whose drafts are sometimes right."""
    family, changes = VARIANTS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in dict(model.state_dict()).values():
        if weight.dim() == 1:  # Norms and biases start as constants, which would hide a mix-up.
            weight.data += 0.2 * torch.randn_like(weight)
    for weight in model.parameters() if noise else []:
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "qwen3" else "1GB")
    save_tokenizer(folder)
    return str(folder)


def edited(source, folder, file="config.json", drop=(), **changes):
    """A copy of a checkpoint with one of its JSON files changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = Path(folder, file)
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))
    return str(folder)
