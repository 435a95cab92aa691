"""Other names and shapes under which the same tensors come."""

import re
from collections.abc import Iterator
from typing import Any

_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
_MIXTRAL |= {".w2.": ".down_proj."}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def usual_name(name: str) -> str:
    """Mixtral's files name its experts unlike every other family's."""
    if ".block_sparse_moe." in name:
        for theirs, ours in _MIXTRAL.items():
            name = name.replace(theirs, ours)
    return name


def unstacked(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """A `state_dict` of transformers has a layer's experts in two tensors, unlike its files."""
    if not (match := _STACKED.fullmatch(name)) or tensor.dim() != 3:
        yield usual_name(name), tensor
        return
    parts = ["gate_proj", "up_proj"] if match[2] == "gate_up_proj" else ["down_proj"]
    for index, expert in enumerate(tensor):
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{match[1]}.{index}.{part}.weight", rows
