"""CPU collectives over plain sockets: the kernel moves the bytes while the model computes.

gloo's threads take a millisecond over each collective, and compete with the model for its cores.
It keeps the large ones among three or more ranks, where its ring sends fewer bytes.

Every rank sends to every other at once, and reads when the event is awaited. Events are awaited in
the order in which they were started, so messages need no labels.
"""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.events import ReadEvent

_SMALL_BYTES = 128 << 10  # that a rank sends in all


class Peer(Protocol):
    def send(self, message: object) -> None: ...

    async def receive(self) -> bytes: ...


class MeshGroup(Group):
    capturable = False

    def __init__(self, large: Group, peers: Mapping[int, Peer]) -> None:
        self._large = large
        self._peers = peers
        self.rank = large.rank
        self.size = large.size

    def all_reduce(self, x: Tensor) -> Awaitable[None]:
        return self.all_reduce_in_order(x) if self._is_direct(x) else self._large.all_reduce(x)

    def all_reduce_in_order(self, x: Tensor) -> Awaitable[None]:
        ours = self._send(x)

        async def add() -> None:
            first, *rest = await self._parts(ours)
            ours[...] = sum(rest, first)

        return ReadEvent(add)

    def broadcast(self, x: Tensor) -> Awaitable[None]:
        if not self._is_direct(x):
            return self._large.broadcast(x)
        ours = x.numpy() if self.rank else self._send(x)

        async def take() -> None:
            if self.rank:
                ours[...] = await self._read(0, ours)

        return ReadEvent(take)

    def all_gather(self, x: Tensor) -> tuple[Tensor, Awaitable[None]]:
        if not self._is_direct(x):
            return self._large.all_gather(x)
        ours = self._send(x)
        gathered = np.empty((len(x), self.size * x.shape[1]), ours.dtype)

        async def join() -> None:
            np.concatenate(await self._parts(ours), axis=1, out=gathered)

        return torch.from_numpy(gathered), ReadEvent(join)

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        """At any size, like `all_to_all`: no ring would send fewer bytes."""
        return self._join_rows(self._send(x), sum(counts))

    def all_to_all(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        parts = np.split(x.numpy(), np.cumsum(counts[:-1]))
        for rank, peer in self._peers.items():
            peer.send(parts[rank].tobytes())
        return self._join_rows(parts[self.rank], self.size * counts[self.rank])

    def _join_rows(self, ours: np.ndarray, rows: int) -> tuple[Tensor, Awaitable[None]]:
        joined = np.empty((rows, ours.shape[1]), ours.dtype)

        async def join() -> None:
            np.concatenate(await self._parts(ours), out=joined)

        return torch.from_numpy(joined), ReadEvent(join)

    def _is_direct(self, x: Tensor) -> bool:
        return self.size == 2 or x.nbytes * len(self._peers) <= _SMALL_BYTES

    def _send(self, x: Tensor) -> np.ndarray:
        ours = x.numpy()
        for peer in self._peers.values():
            peer.send(ours.tobytes())
        return ours

    async def _read(self, rank: int, like: np.ndarray) -> np.ndarray:
        """It may have another number of rows."""
        data = await self._peers[rank].receive()
        return np.frombuffer(data, like.dtype).reshape(-1, *like.shape[1:])

    async def _parts(self, ours: np.ndarray) -> list[np.ndarray]:
        return [ours if r == self.rank else await self._read(r, ours) for r in range(self.size)]
