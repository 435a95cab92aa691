"""Other names and shapes under which the same tensors come, and tensors that may go unused."""

import re
from collections.abc import Iterator, Sequence

from hocket.models.native.spec import ModelSpec

_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
_MIXTRAL |= {".w2.": ".down_proj."}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SPARE = re.compile(
    # Buffers that follow from the config.
    r"(^|\.)(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|position_ids)$"
    # Heads that draft tokens, or estimate a value in training.
    r"|^(model\.)?(mtp|mtp_layers|medusa_head|draft_head|v_head|value_head)\."
    # What turns pictures and sound into embeddings.
    r"|^(model\.)?(vision_(tower|model|encoder)|visual|audio_tower|image_newline"
    r"|multi_modal_projector|mm_projector)(\.|$)"
)


def is_spare(name: str, spec: ModelSpec) -> bool:
    """Whether a tensor that no layer uses is known to have no part in the model's results."""
    if layer := _LAYER.match(name):
        beyond = int(layer[1]) - spec.num_hidden_layers
        # Transformers skips DeepSeek-V3's own draft layer by its number, whatever the config says.
        listed = spec.model_type == "deepseek_v3" and layer[1] == "61"
        if beyond >= 0 and (beyond < spec.num_nextn_predict_layers or listed):
            return True
    return bool(_SPARE.search(name))


def _usual_name(name: str) -> str:
    """Mixtral's files name its experts unlike every other family's."""
    if ".block_sparse_moe." in name:
        for theirs, ours in _MIXTRAL.items():
            name = name.replace(theirs, ours)
    return name


def unstacked(name: str, shape: Sequence[int]) -> Iterator[tuple[str, tuple[int, range] | None]]:
    """The usual names in a tensor. Transformers' `state_dict` has a layer's experts in two.

    For those, each name comes with its expert and its rows.
    """
    if not (match := _STACKED.fullmatch(name)) or len(shape) != 3:
        yield _usual_name(name), None
        return
    parts = ["gate_proj", "up_proj"] if match[2] == "gate_up_proj" else ["down_proj"]
    rows = shape[1] // len(parts)
    for expert in range(shape[0]):
        for i, part in enumerate(parts):
            yield f"{match[1]}.{expert}.{part}.weight", (expert, range(i * rows, (i + 1) * rows))
