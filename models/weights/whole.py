"""The names that an update by named tensors must bring, to count as all of a model's weights.

Only the last stage knows whether the head is a tensor of its own, and only a layer's own stage
whether it has stored KV scales.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hocket.models.weights.bindings import Weights


def serving_names(weights: "Weights") -> list[str]:
    """Enough to serve after a sleep at level 2. Buffers survive it, and a trainer sends none."""
    optional = weights.zero_if_absent | weights.buffers | weights.naming.buffers.keys()
    return [name for name in weights.shapes if name not in optional]


def superseding_names(weights: "Weights", is_tied_by_config: bool) -> list[str] | None:
    """Enough that a shard has nothing left from its checkpoint, if any names are.

    A checkpoint may also decide the layout of codes, some scales, and whether the head is tied.
    """
    has_own_head = is_tied_by_config and weights.naming.head not in weights.naming.ties
    quantisation = weights.quantisation
    has_codes = quantisation and not quantisation.on_load
    has_column_scales = quantisation and quantisation.name == "int4"
    if has_codes or has_column_scales or weights.kv_scales.are_stored or has_own_head:
        return None
    return list(weights.shapes)
