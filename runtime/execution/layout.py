"""Which rows run over which layers in a step, packed for one upload."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hocket.models.batch import Batch, Cache
from hocket.runtime.devices.rows import Rows, pack
from hocket.runtime.devices.slots import Slots


@dataclass(frozen=True, slots=True)
class Span:
    """Layers that a step runs in one way: whole, or as two micro-batches."""

    layers: range
    micro_batches: list[list[slice]]  # for each, where its arrays of `Rows` lie in the buffer

    def batches(
        self, buffer: Tensor, slots: Slots, caches: Mapping[int, Cache], hidden: Tensor | None
    ) -> list[Batch]:
        """`hidden` is what enters the layers, for all the rows."""
        batches = []
        first = 0
        for places in self.micro_batches:
            arrays = [buffer[place] for place in places]
            end = first + len(arrays[0])
            entering = None if hidden is None else hidden[first:end]
            batches.append(slots.batch(arrays, caches, self.layers, entering))
            first = end
        return batches


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def lay_out(
    rows: Rows, split: int, layers: range, split_layers: range, tile_rows: range | None
) -> tuple[np.ndarray, list[Span]]:
    """The rows are cut at `split`, unless that is 0, over those of `layers` in `split_layers`.

    With no `tile_rows`, every row attends by itself.
    """
    halved = overlap(layers, split_layers)
    if split and halved:
        before = range(layers.start, halved.start)
        after = range(halved.stop, layers.stop)
        ways = [(before, [rows]), (halved, rows.halves(split)), (after, [rows])]
        ways = [(span, parts) for span, parts in ways if span]
    else:
        ways = [(layers, [rows])]

    arrays = [
        part.arrays(tile_rows) if tile_rows else part.as_singles()
        for _, parts in ways
        for part in parts
    ]
    buffer, places = pack([array for own in arrays for array in own])
    remaining = iter(places)
    packed = iter([[next(remaining) for _ in own] for own in arrays])
    return buffer, [Span(span, [next(packed) for _ in parts]) for span, parts in ways]
