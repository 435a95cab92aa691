"""How many positions a hosted model has, where its rope depends on the length of the sequence.

Past some length transformers changes such a model's angles for all positions, and computes the
sequence anew. A cache shared between steps and requests cannot follow, so that length is the limit.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions")  # the second is Whisper's
_WITHOUT_POSITIONS = 32768  # for a model whose config sets no limit, as a pure recurrence's


def max_positions(config: Any) -> tuple[int, str | None]:
    """The count, and why it is less than the config says, if it is."""
    declared = (getattr(config, key, None) for key in _LENGTH_KEYS)
    count = next(filter(None, declared), _WITHOUT_POSITIONS)
    for rope in _ropes(config):
        original = rope.get("original_max_position_embeddings") or count
        if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            return min(original, count), (
                "beyond those, LongRoPE changes the angles of the whole sequence; to use the long "
                "ones throughout, set short_factor to long_factor in hf_overrides"
            )
        if rope.get("rope_type") == "yarn":  # Users add it to a config, and leave the old length.
            count = max(count, int((rope.get("factor") or 1) * original))
    return count, None


def fix_angles(module: nn.Module) -> None:
    """Within `max_positions` they never change, and the check would read a step's positions."""
    each: Any
    for each in module.modules():
        kinds = getattr(each, "rope_type", None)
        if isinstance(kinds, dict):
            each.rope_type = {layer: _fixed(kind) for layer, kind in kinds.items()}
        elif isinstance(kinds, str):
            each.rope_type = _fixed(kinds)


def _fixed(kind: str) -> str:
    return "default" if kind in ("dynamic", "longrope") else kind


def _ropes(config: Any) -> Iterator[dict[str, Any]]:
    """One for all layers, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    yield given
    yield from (each for each in given.values() if isinstance(each, dict))
