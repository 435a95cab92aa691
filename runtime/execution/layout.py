"""Which rows run over which layers in a step, packed with its changes for one upload."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hocket.models.batch import Batch, Cache, PromptRun
from hocket.runtime.devices.rows import Packer, Rows
from hocket.runtime.devices.slots import Slots
from hocket.runtime.execution.changes import NO_CHANGES, Changes
from hocket.runtime.messages import RankRows


class MicroBatch(NamedTuple):
    places: list[slice]  # where the arrays of its `Rows` lie in the buffer
    rank_rows: list[int]  # as in `Batch`
    prompt_runs: list[PromptRun]  # likewise


class Span(NamedTuple):
    """Layers that a step runs in one way: whole, or as two micro-batches."""

    layers: range
    micro_batches: list[MicroBatch]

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
        for each in self.micro_batches:
            arrays = [buffer[place] for place in each.places]
            end = first + len(arrays[0])
            entering = None if hidden is None else hidden[first:end]
            ours = None if added is None else added[:, first:end]
            batch = slots.batch(arrays, caches, self.layers, entering, each.rank_rows, ours)
            if each.prompt_runs:
                batch = replace(batch, prompt_runs=each.prompt_runs)
            batches.append(batch)
            first = end
        return batches


class Packing(NamedTuple):
    """What lies where in a step's buffer."""

    spans: list[Span]
    changes: list[slice]  # for each table of `Changes`


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def lay_out(
    rows: Rows,
    split: int,
    layers: range,
    split_layers: range,
    tile_rows: range | None,
    ranks: RankRows | None = None,
    changes: Changes = NO_CHANGES,
    fixed: bool = False,
) -> tuple[np.ndarray, Packing]:
    """The rows are cut at `split`, unless that is 0, over those of `layers` in `split_layers`.

    `tile_rows` and `fixed` are as in `Rows.arrays`.
    """
    packer = Packer()

    def packed(part: Rows, rank_rows: list[int]) -> MicroBatch:
        places = packer.add(part.arrays(tile_rows, fixed))
        return MicroBatch(places, rank_rows, part.prompt_runs())

    halved = overlap(layers, split_layers) if split else range(0)
    whole = [] if halved == layers else [packed(rows, ranks.totals() if ranks else [])]
    if halved:
        halves = map(packed, rows.halves(split), ranks.micro_batches if ranks else [[], []])
        spans = [
            Span(range(layers.start, halved.start), whole),
            Span(halved, list(halves)),
            Span(range(halved.stop, layers.stop), whole),
        ]
    else:
        spans = [Span(layers, whole)]
    places = packer.add(changes)
    return packer.buffer(), Packing([span for span in spans if span.layers], places)
