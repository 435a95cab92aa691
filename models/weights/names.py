"""What a tensor's name alone tells, for any model. Nothing here needs torch."""

import re

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_BARE_DECODER = ("embed_tokens.", "layers.", "norm.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SPARE = re.compile(
    # Buffers that follow from the config.
    r"(^|\.)(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|position_ids)$"
    # Heads that draft tokens, or estimate a value in training.
    r"|^(model\.)?(mtp|mtp_layers|medusa_head|draft_head|v_head|value_head)\."
    # What turns pictures and sound into embeddings.
    r"|^(model\.)?(\w*(vision|visual|image|video|audio|speech)\w*"
    r"|\w+_projector|connector|aligner)(\.|$)"
)
# What calibration stores for an fp8 KV cache, by its kind.
_KV_SCALES = {
    "k": re.compile(r"\.(k_scale|k_cache\.scale)$"),
    "v": re.compile(r"\.(v_scale|v_cache\.scale)$"),
    "kv": re.compile(r"\.kv_scale$"),
    "k_output": re.compile(r"\.k_proj\.output_scale$"),
    "v_output": re.compile(r"\.v_proj\.output_scale$"),
    "zero_point": re.compile(r"\.([kv]_zero_point|[kv]_proj\.(output_zero_point|[kv]_bias))$"),
    # Of queries and probabilities, which are never quantised.
    "unused": re.compile(r"\.(q_scale|q\.scale|q_zero_point|prob_scale)$"),
}


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def text_name(name: str) -> str:
    """The name in a causal language model, of a tensor in a multimodal model or a bare decoder."""
    name, prefixed = _TEXT_MODEL.subn("", unwrapped(name))
    if name.startswith(_BARE_DECODER) or (prefixed and not name.startswith("lm_head.")):
        return f"model.{name}"
    return name


def layer_of(name: str) -> int | None:
    found = _LAYER.match(text_name(name))
    return int(found[1]) if found else None


def is_spare(name: str) -> bool:
    """Whether a tensor, if no layer uses it, is known to have no part in a text's results."""
    return bool(_SPARE.search(text_name(name)) or kv_scale_kind(name))


def kv_scale_kind(name: str) -> str | None:
    """None unless the tensor is from the calibration of the text model's attention."""
    if not name.endswith(("scale", "zero_point", "_bias")) or _SPARE.search(text_name(name)):
        return None
    return next((kind for kind, pattern in _KV_SCALES.items() if pattern.search(name)), None)


def numbers_in(name: str) -> tuple[int, ...]:
    """(3, 1) for `model.layers.3.self_attn.1.k_scale`."""
    return tuple(int(part) for part in name.split(".") if part.isdecimal())
