"""Decode steps as captured graphs: padded to a few sizes, and fed through static buffers."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
from torch import Tensor

from hocket.runtime.execution.device import Device, Work
from hocket.runtime.execution.layout import Rows, pack

# Given the packed arrays of each micro-batch, and the hidden states that enter the first layer.
Run = Callable[[Tensor, list[slice], Tensor | None], Awaitable[Tensor]]

_SIZES = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32)]
MAX_ROWS = 2 * _SIZES[-1]


class Graphs:
    """A graph runs one micro-batch of some size, or two of the same size.

    Each row attends by itself, so a graph fits any step whose runs have at most `drafts` more rows.
    """

    def __init__(self, device: Device, padding_slot: int, drafts: int) -> None:
        self._device, self._padding_slot, self._drafts = device, padding_slot, drafts
        self._graphs: dict[tuple[int, int], tuple[Tensor, Work]] = {}
        self._entering: Tensor | None = None
        self._merged = False

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def capture(
        self, run: Run, whole: int, split: int, entering: Tensor | None, merged: bool
    ) -> None:
        """For steps of up to `whole` rows, and split ones of up to `split`.

        `entering` is the static input of a later stage. With `merged`, the halves' rows are also
        given as one batch. The largest are captured first, since all share one pool.
        """
        self._entering, self._merged = entering, merged
        shapes = {(1, _padded(rows)) for rows in range(1, whole + 1)}
        shapes |= {(2, _padded(-(-rows // 2))) for rows in range(2, split + 1)}
        nothing = Rows(np.zeros(0, np.int64), np.zeros(0, np.int64))
        for halves, size in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape))[::-1]:
            if size:
                buffer, places = self._pack([nothing] * halves, size)
                static = self._device.upload(buffer)
                hidden = None if entering is None else entering[: halves * size]
                replay = self._device.capture(partial(run, static, places, hidden))
                self._graphs[halves, size] = static, replay

    async def replay(self, halves: list[Rows], entering: Tensor | None) -> Tensor | None:
        """Hidden states, valid until the next replay; None if no graph fits."""
        size = _padded(max(map(len, halves)))
        graph = self._graphs.get((len(halves), size))
        # A draft model starts a row before the last token.
        if graph is None or any(abs(half.offsets).max() > self._drafts for half in halves):
            return None
        real = slice(size - len(halves[0]), size + sum(map(len, halves[1:])))
        if entering is not None:
            if self._entering is None:
                return None
            self._entering[real].copy_(entering)
        static, replay = graph
        static.copy_(self._device.upload(self._pack(halves, size)[0]))
        return (await replay())[real]

    def _pack(self, halves: list[Rows], size: int) -> tuple[np.ndarray, list[slice]]:
        """The first half is padded in front and the second behind, so real rows stay together."""
        slots = np.full(len(halves) * size, self._padding_slot)
        padded, first = Rows(slots, np.zeros_like(slots)), size - len(halves[0])
        for half in halves:
            real = slice(first, first := first + len(half))
            padded.slots[real], padded.offsets[real] = half.slots, half.offsets
        parts = [padded] if len(halves) == 1 else padded.halves(size) + [padded] * self._merged
        return pack([array for part in parts for array in part.as_singles()])


def _padded(rows: int) -> int:
    """The graph size for `rows`, or 0 if they are too many to gain from one."""
    return _SIZES[bisect_left(_SIZES, rows)] if rows <= _SIZES[-1] else 0
