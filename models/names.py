"""Other names and shapes under which the same tensors come."""

import re
from collections.abc import Iterator, Sequence

_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
_MIXTRAL |= {".w2.": ".down_proj."}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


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
