"""Decode steps as captured graphs: padded to a few sizes, and fed through static buffers."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from torch import Tensor

from hocket.runtime.devices.device import Device, Work
from hocket.runtime.devices.marks import no_marks
from hocket.runtime.devices.rows import Rows
from hocket.runtime.execution.layout import Span, lay_out
from hocket.runtime.messages import RankRows

# Given a step's packed buffer, its spans, and the hidden states that enter the first layer.
Run = Callable[[Tensor, list[Span], Tensor | None], Awaitable[Tensor]]


@dataclass(frozen=True, slots=True)
class _Graph:
    buffer: Tensor
    replay: Work


class Graphs:
    """A graph runs one micro-batch of some size, or two of the same size.

    Each row attends by itself, so a graph fits any step whose runs have at most `drafts` more rows.
    Real rows stay together and in order, so a recurrence still finds its runs. Padding rows are at
    position 0 of the padding slot, and a capture has no others: they touch no sequence's cache.
    Their marks are zeros, so they have no source to attend to.
    Steps with adapters have graphs of their own, so that the others do not pay for them.
    """

    def __init__(
        self,
        device: Device,
        padding_slot: int,
        drafts: int,
        layers: range,
        split_layers: range,
        entering: Tensor | None,
        marked: bool = False,
        adaptable: bool = False,
    ) -> None:
        """`entering` is a later stage's static input, with rows for two of the largest size."""
        self._device = device
        self._padding_slot = padding_slot
        self._drafts = drafts
        self._layers = layers
        self._split_layers = split_layers
        self._entering = entering
        self._marked = marked
        self._adaptable = adaptable
        # By micro-batches, the rows in each, and whether any has an adapter.
        self._graphs: dict[tuple[int, int, bool], _Graph] = {}

    def capture(self, run: Run, whole: int, split: int) -> None:
        """For steps of up to `whole` rows, and split ones of up to `split`."""
        shapes = {(1, self._padded(rows)) for rows in range(1, whole + 1)}
        shapes |= {(2, self._padded(-(-rows // 2))) for rows in range(2, split + 1)}
        none = np.zeros(0, np.int64)
        kinds = [Rows(none, none, adapters=none)] if self._adaptable else []
        kinds.append(Rows(none, none))
        # The largest come first, since all share one pool.
        for (halves, size), nothing in product(sorted(shapes, key=_total_rows)[::-1], kinds):
            if not size:
                continue
            packed, spans = self._lay_out(nothing, slice(0), halves, size)
            buffer = self._device.upload(packed)
            entering = None if self._entering is None else self._entering[: halves * size]
            replay = self._device.capture(partial(run, buffer, spans, entering))
            self._graphs[halves, size, nothing.adapters is not None] = _Graph(buffer, replay)

    async def replay(
        self, rows: Rows, split: int, entering: Tensor | None, ranks: RankRows | None
    ) -> Tensor | None:
        """Hidden states, valid until the next replay; None if no graph fits.

        Every attention rank replays the graph that the busiest needs, or none of them does.
        """
        if ranks and not ranks.decoding:
            return None
        halves = 2 if split else 1
        size = self._padded(ranks.most(bool(split)) if ranks else max(split, len(rows) - split))
        graph = self._graphs.get((halves, size, rows.adapters is not None))
        # A draft model starts a row before the last token.
        if graph is None or abs(rows.offsets).max() > self._drafts:
            return None
        # The first half is padded in front, and the second behind.
        first = size - (split or len(rows))
        real = slice(first, first + len(rows))
        if entering is not None:
            if self._entering is None:
                return None
            self._entering[real].copy_(entering)
        packed, _ = self._lay_out(rows, real, halves, size)
        graph.buffer.copy_(self._device.upload(packed))
        return (await graph.replay())[real]

    def _padded(self, rows: int) -> int:
        """The graph size for `rows`, or 0 if they are too many to gain from one."""
        sizes = self._device.graph_sizes
        return sizes[bisect_left(sizes, rows)] if rows <= sizes[-1] else 0

    def _lay_out(
        self, rows: Rows, real: slice, halves: int, size: int
    ) -> tuple[np.ndarray, list[Span]]:
        slots = np.full(halves * size, self._padding_slot)
        offsets = np.zeros_like(slots)
        slots[real] = rows.slots
        offsets[real] = rows.offsets
        marks = no_marks(len(slots)) if self._marked else None
        if marks is not None and rows.marks is not None:
            marks[:, real] = rows.marks
        adapters = None
        if rows.adapters is not None:
            adapters = np.full_like(slots, -1)
            adapters[real] = rows.adapters
        split = size if halves == 2 else 0
        padded = Rows(slots, offsets, marks=marks, adapters=adapters)
        return lay_out(padded, split, self._layers, self._split_layers, None)


def _total_rows(shape: tuple[int, int]) -> tuple[int, int]:
    """Ties are broken, since every rank must capture in one order."""
    halves, size = shape
    return halves * size, halves
