"""Decode steps as captured graphs: padded to a few sizes, and fed through static buffers."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
from torch import Tensor

from hocket.runtime.execution.device import Device, Work
from hocket.runtime.execution.layout import Rows, pack

Forward = Callable[[Tensor, list[slice]], Awaitable[Tensor]]

_SIZES = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32)]


class Graphs:
    """A graph runs one micro-batch of some size, or two of the same size."""

    def __init__(self, device: Device, padding_slot: int) -> None:
        self._device, self._padding_slot = device, padding_slot
        self._graphs: dict[tuple[int, int], tuple[Tensor, Work]] = {}

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def capture(self, forward: Forward, max_rows: int, whole: bool, split: bool) -> None:
        """Capture what steps of up to `max_rows` can need. Largest first: they share one pool."""
        shapes = {(1, _padded(rows)) for rows in range(1, max_rows + 1 if whole else 2)}
        shapes |= {(2, _padded(-(-rows // 2))) for rows in range(2, max_rows + 1) if split}
        nothing = Rows(np.zeros(0, np.int64), np.zeros(0, np.int64))
        for halves, size in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape))[::-1]:
            if size:
                buffer, places = self._pack([nothing] * halves, size)
                static = self._device.upload(buffer)
                replay = self._device.capture(partial(forward, static, places))
                self._graphs[halves, size] = static, replay

    async def replay(self, halves: list[Rows]) -> Tensor | None:
        """Hidden states, valid until the next replay; None if no graph fits."""
        size = _padded(max(map(len, halves)))
        graph = self._graphs.get((len(halves), size))
        if graph is None or any(half.offsets.any() for half in halves):
            return None
        static, replay = graph
        static.copy_(self._device.upload(self._pack(halves, size)[0]))
        first = size - len(halves[0])
        return (await replay())[first : first + sum(map(len, halves))]

    def _pack(self, halves: list[Rows], size: int) -> tuple[np.ndarray, list[slice]]:
        """The first half is padded in front and the second behind, so real rows stay together."""
        arrays = []
        for index, half in enumerate(halves):
            padding = np.full(size - len(half), self._padding_slot)
            slots = np.concatenate([half.slots, padding] if index else [padding, half.slots])
            arrays += Rows(slots, np.zeros(size, np.int64)).arrays(self._device.ops.tile_rows)
        return pack(arrays)


def _padded(rows: int) -> int:
    """The graph size for `rows`, or 0 if they are too many to gain from one."""
    return _SIZES[bisect_left(_SIZES, rows)] if rows <= _SIZES[-1] else 0
