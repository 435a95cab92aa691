"""The head and the sampler as captured graphs, by the padded count of sampled rows.

One is replayed right behind the forward, be that a graph or not. Were they part of the forward's
graphs, each count of tokens would need one for each count of sampled rows.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.devices.device import Device, Work

# Given hidden states, their slots and depths, and whether any has penalties or cuts: the tokens
# and the logits' checksums.
Head = Callable[[Tensor, Tensor, Tensor, bool], Awaitable[tuple[Tensor, Tensor]]]


@dataclass(frozen=True, slots=True)
class HeadGraph:
    rows: Tensor  # [size]: which of the step's rows are sampled
    hidden: Tensor  # [size, hidden]
    checksums: Tensor  # [size]
    replay: Work


class HeadGraphs:
    """Steps with no penalty or cut have graphs without those kernels.

    A padding row samples the step's first row greedily, for position 0 of the padding slot.
    """

    def __init__(self, device: Device, padding_slot: int, most_rows: int) -> None:
        self._device = device
        self._padding_slot = padding_slot
        sizes = device.graph_sizes
        self._sizes = sizes[: bisect_left(sizes, most_rows) + 1]
        self._start = device.inputs.reserve(self._padding(self._sizes[-1]).size)
        self._graphs: dict[tuple[int, bool], HeadGraph] = {}
        self.most_rows = 0  # for which there is a graph

    def capture(self, head: Head, zeros: Callable[[int], Tensor]) -> None:
        """`zeros` makes so many rows of hidden states."""
        inputs = self._device.inputs
        hidden = zeros(self._sizes[-1])
        checksums = hidden.new_zeros(len(hidden), dtype=torch.float32)

        async def work(slots: Tensor, depths: Tensor, narrows: bool) -> Tensor:
            tokens, sums = await head(hidden[: len(slots)], slots, depths, narrows)
            checksums[: len(slots)].copy_(sums)
            return tokens

        for size in reversed(self._sizes):  # The largest come first, since all share one pool.
            table = self._padding(size)
            inputs.write(self._start, table.ravel())
            inputs.flush()
            slots, rows, depths = inputs.view(self._start, table.size).view(3, -1)[:, :size]
            for narrows in True, False:
                replay = self._device.capture(partial(work, slots, depths, narrows))
                self._graphs[size, narrows] = HeadGraph(
                    rows, hidden[:size], checksums[:size], replay
                )
        self.most_rows = self._sizes[-1]

    def prepare(self, table: list[np.ndarray], narrows: bool) -> HeadGraph:
        """The graph for these slots, rows and depths, which leave with the forward's inputs."""
        count = len(table[0])
        size = self._sizes[bisect_left(self._sizes, count)]
        padded = self._padding(size)
        padded[:, :count] = table
        self._device.inputs.write(self._start, padded.ravel())
        return self._graphs[size, narrows]

    async def replay(
        self, graph: HeadGraph, hidden: Tensor, checksums: Tensor, count: int
    ) -> Tensor:
        """The tokens of `count` sampled rows. Their logits are added to the step's `checksums`."""
        tokens = await self.run(graph, hidden)
        checksums.index_add_(0, graph.rows[:count], graph.checksums[:count])
        return tokens[:count].clone()  # The next step's graphs may run before they are copied.

    async def run(self, graph: HeadGraph, hidden: Tensor) -> Tensor:
        """The padded tokens, valid until the next replay."""
        self._device.inputs.flush()
        torch.index_select(hidden, 0, graph.rows, out=graph.hidden)
        return await graph.replay()

    def _padding(self, size: int) -> np.ndarray:
        """Each of the three starts on a 16-byte boundary, as Triton's kernels were compiled for."""
        table = np.zeros((3, size + size % 2), np.int64)
        table[0] = self._padding_slot
        return table
