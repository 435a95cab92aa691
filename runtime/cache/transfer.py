"""Moves KV pages from one replica's shards straight to another's, whatever their sizes.

Pages go in pieces, through a few buffers that all of a shard's links share. That cannot deadlock:
a sender takes a buffer only once its receiver has come for the piece, and the receiver takes one
only once the sender has its own. So whoever holds a receiver's buffer waits for nothing else, and
a shard only ever sends or only ever receives.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import numpy as np
import torch
from torch import Tensor

from hocket.models.caches import CacheSpec
from hocket.runtime.comms.collectives import Group, close_together
from hocket.runtime.execution.coordinator import within
from hocket.runtime.execution.device import Device

_BUFFERS = 2  # A link uses one at a time, so a peer that hangs does not hold up the others.
# On a GPU a piece may have to wait behind a step's collectives, so it pays to have few.
_PIECE_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}


def routes(spec: CacheSpec, senders: int, receivers: int) -> dict[tuple[int, int], list[int]]:
    """For each sending and receiving rank, the KV heads that pass between them."""
    held = [spec.held(rank, senders) for rank in range(senders)]
    pairs: dict[tuple[int, int], list[int]] = {}
    for receiver in range(receivers):
        for head in spec.held(receiver, receivers):
            holders = [rank for rank, heads in enumerate(held) if head in heads]
            pairs.setdefault((holders[receiver % len(holders)], receiver), []).append(head)
    return dict(sorted(pairs.items()))


def reserved_bytes(kv: Tensor, longest: int) -> int:
    """What `Buffers` takes beside this pool, if no sequence has more than `longest` pages."""
    return _BUFFERS * _buffer_bytes(kv, longest)


def _buffer_bytes(kv: Tensor, longest: int) -> int:
    page = kv[:, :, 0].nbytes
    return max(page, min(_PIECE_BYTES[kv.device.type], longest * page))


class _Buffer:
    """Room for a piece. On a GPU it has a stream of its own, so that no copy waits for a step."""

    def __init__(self, device: Device, kv: Tensor, size: int) -> None:
        self._device = device
        self._kv = kv
        self._stream = torch.cuda.Stream(kv.device) if kv.is_cuda else None
        with self.scope():
            # A row is one head of one page, in words that every copy and collective knows.
            self._pool = kv.view(torch.uint8).flatten(0, 3).flatten(1).view(torch.int64)
            width = self._pool.shape[1]
            self._rows = self._pool.new_zeros(size // self._pool[0].nbytes, width)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._device.scope():
            if self._stream is None:
                yield
            else:
                with torch.cuda.stream(self._stream):
                    yield

    def renew(self) -> None:
        """Take other memory. Torch reuses what is freed only on its own stream, so that stays."""
        with self.scope():
            self._rows = torch.empty_like(self._rows)

    async def send(self, group: Group, pages: list[int], heads: range) -> None:
        index = self._index(pages, heads)
        piece = torch.index_select(self._pool, 0, index, out=self._rows[: len(index)])
        staged = group.meet()
        await group.deliver(piece)
        await staged

    async def receive(self, group: Group, pages: list[int], heads: range) -> None:
        index = self._index(pages, heads)
        piece = self._rows[: len(index)]
        await group.deliver(piece)
        self._pool.index_copy_(0, index, piece)
        if self._stream is not None:
            with self._device.scope():  # Later steps read these pages, or are given them anew.
                torch.cuda.current_stream().wait_stream(self._stream)

    def _index(self, pages: list[int], heads: range) -> Tensor:
        layers, parts = self._kv.shape[:2]
        places = np.ix_(range(layers), range(parts), pages, heads)
        return self._device.upload(np.ravel_multi_index(places, self._kv.shape[:4]).ravel())


class Buffers:
    """All the memory that a shard's transfers use."""

    def __init__(self, device: Device, kv: Tensor, longest: int) -> None:
        self._device = device
        self._kv = kv
        self._free: asyncio.Queue[_Buffer] = asyncio.Queue()
        for _ in range(_BUFFERS):
            self._free.put_nowait(_Buffer(device, kv, _buffer_bytes(kv, longest)))

    def piece_pages(self, heads: int) -> int:
        """For a piece of so many heads. Both ends of a link find the same number."""
        page = heads * self._kv[:, :, 0, 0].nbytes
        return max(1, _PIECE_BYTES[self._kv.device.type] // page)

    async def settled(self) -> None:
        """Wait for what the device has queued, which the buffers' streams do not follow."""

        async def wait() -> None:
            await self._device.download([])[1]

        await within(self._device.scope, wait())

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[_Buffer]:
        buffer = await self._free.get()
        try:
            yield buffer
        except BaseException:
            buffer.renew()  # An abandoned collective may write to it, until its link is closed.
            self._free.put_nowait(buffer)
            raise
        self._free.put_nowait(buffer)


class Link:
    """One rank's end. Each pair of ranks is a group of two, in which the sender broadcasts."""

    def __init__(
        self,
        spec: CacheSpec,
        sizes: tuple[int, int],
        sending: bool,
        rank: int,
        join: Callable[[str, int], Group],
    ) -> None:
        """This blocks until the other ends have come. All ranks meet their peers in one order."""
        side = 0 if sending else 1
        first = spec.held(rank, sizes[side]).start
        pairs = routes(spec, *sizes)
        self._move_piece = _send if sending else _receive
        self._most_heads = max(map(len, pairs.values()))
        self._pairs: list[tuple[Group, range]] = []
        try:
            for pair, heads in pairs.items():
                if pair[side] == rank:
                    ours = range(heads[0] - first, heads[-1] - first + 1)
                    self._pairs.append((join(str(pair), side), ours))
        except BaseException:
            self.close()
            raise

    async def start(self, buffers: Buffers, pages: list[int], moved: Callable[[], None]) -> None:
        """One transfer at a time, in one order at both ends. `moved` is called after each piece.

        If this fails or is cancelled, the ends are out of step, and the link must be closed.
        """
        await buffers.settled()
        count = buffers.piece_pages(self._most_heads)
        for first in range(0, len(pages), count):
            for group, heads in self._pairs:
                await self._move_piece(buffers, group, pages[first : first + count], heads)
                moved()

    def close(self) -> None:
        close_together([group for group, _ in self._pairs])


async def _send(buffers: Buffers, group: Group, pages: list[int], heads: range) -> None:
    await group.meet()
    async with buffers.borrowed() as buffer:
        await within(buffer.scope, buffer.send(group, pages, heads))


async def _receive(buffers: Buffers, group: Group, pages: list[int], heads: range) -> None:
    come = group.meet()
    staged = group.meet()
    await come
    await staged
    async with buffers.borrowed() as buffer:
        await within(buffer.scope, buffer.receive(group, pages, heads))
