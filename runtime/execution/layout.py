"""Which rows run over which layers in a step, packed for one upload."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hocket.models.batch import Batch, Cache
from hocket.runtime.devices.rows import Packer, Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import RankRows


@dataclass(frozen=True, slots=True)
class Span:
    """Layers that a step runs in one way: whole, or as two micro-batches."""

    layers: range
    micro_batches: list[list[slice]]  # for each, where its arrays of `Rows` lie in the buffer
    rank_rows: list[list[int]]  # for each, as in `Batch`

    def batches(
        self,
        buffer: Tensor,
        slots: Slots,
        caches: Mapping[int, Cache],
        hidden: Tensor | None,
        added: Tensor | None = None,
    ) -> list[Batch]:
        """`hidden` and `added` are as in `Batch`, for all the rows."""
        batches = []
        first = 0
        for places, rank_rows in zip(self.micro_batches, self.rank_rows, strict=True):
            arrays = [buffer[place] for place in places]
            end = first + len(arrays[0])
            entering = None if hidden is None else hidden[first:end]
            ours = None if added is None else added[:, first:end]
            batches.append(slots.batch(arrays, caches, self.layers, entering, rank_rows, ours))
            first = end
        return batches


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def lay_out(
    rows: Rows,
    split: int,
    layers: range,
    split_layers: range,
    tile_rows: range | None,
    ranks: RankRows | None = None,
) -> tuple[np.ndarray, list[Span]]:
    """The rows are cut at `split`, unless that is 0, over those of `layers` in `split_layers`."""
    halves_rows = ranks.micro_batches if ranks else [[], []]
    whole = [rows], [ranks.totals() if ranks else []]
    ways = [(layers, whole)]
    if split and (halved := overlap(layers, split_layers)):
        before = range(layers.start, halved.start)
        after = range(halved.stop, layers.stop)
        ways = [(before, whole), (halved, (rows.halves(split), halves_rows)), (after, whole)]
    packer = Packer()
    spans = []
    for span, (parts, rank_rows) in ways:
        if span:
            places = [packer.add(part.arrays(tile_rows)) for part in parts]
            spans.append(Span(span, places, rank_rows))
    return packer.buffer(), spans
