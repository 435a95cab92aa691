"""The several tensors in which a quantised layer is stored, by their names. This needs no torch."""

import re
from collections import defaultdict
from collections.abc import Iterable

_OF_A_LAYER = re.compile(
    r"(.+)\.(qweight|qzeros|scales|g_idx"
    r"|weight_(?:packed|shape|scale|scale_inv|scale_2|global_scale|zero_point|g_idx))"
)
# A stack of experts is a parameter, so its parts are no children of it.
_OF_A_STACK = re.compile(
    r"(.+\.experts\.\w+_proj)_(?:(blocks|scales)|(?:weight_)?(scale|scale_inv|scale_2))"
)
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation)_(scale|scale_ub|global_scale|zero_point)$"
)
_PACKED_CODES = {"qweight", "weight_packed", "blocks"}
_SCALES = {"weight_scale", "weight_scale_inv"}


def part_of(name: str) -> tuple[str, str] | None:
    """The plain tensor that this may help to stand for, and its role there."""
    if found := _OF_A_LAYER.fullmatch(name):
        return f"{found[1]}.weight", found[2]
    if found := _OF_A_STACK.fullmatch(name):
        return found[1], found[2] or f"weight_{found[3]}"
    return None


def quantised_layers(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """By the name that each one's plain tensor would have, its stored names by their roles."""
    stored = set(names)
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(stored):
        if part := part_of(name):
            plain, role = part
            layers[plain][role] = name
            if plain in stored:
                layers[plain]["weight"] = plain
    return {plain: parts for plain, parts in layers.items() if _has_codes(parts)}


def _has_codes(parts: dict[str, str]) -> bool:
    return bool(parts.keys() & _PACKED_CODES or ("weight" in parts and parts.keys() & _SCALES))


def scales_activations(name: str) -> bool:
    """Such a tensor is spare: activations are never quantised because a checkpoint says so."""
    return bool(_OF_ACTIVATIONS.search(name))
