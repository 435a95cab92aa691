"""Moves blocks of every cache from one replica's shards straight to another's, of whatever sizes.

Blocks go in pieces, through a few buffers that all of a shard's links share. That cannot deadlock:
a sender takes a buffer only once its receiver has come for the piece, and the receiver takes one
only once the sender has its own. So whoever holds a receiver's buffer waits for nothing else, and
a shard only ever sends or only ever receives.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hocket.models.caches import CacheSpec, State
from hocket.runtime.cache.store import Pool
from hocket.runtime.comms.collectives import Group, close_together
from hocket.runtime.devices.device import Device, read
from hocket.runtime.devices.scopes import within

_BUFFERS = 2  # A link uses one at a time, so a peer that hangs does not hold up the others.
# On a GPU a piece may have to wait behind a step's collectives, so it pays to have few.
_PIECE_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}


def routes(spec: CacheSpec, senders: int, receivers: int) -> dict[tuple[int, int], list[int]]:
    """For each sending and receiving rank, the heads that pass between them."""
    held = [spec.held(rank, senders) for rank in range(senders)]
    pairs: dict[tuple[int, int], list[int]] = {}
    for receiver in range(receivers):
        for head in spec.held(receiver, receivers):
            holders = [rank for rank, heads in enumerate(held) if head in heads]
            pairs.setdefault((holders[receiver % len(holders)], receiver), []).append(head)
    return pairs


def reserved_bytes(pools: list[Pool], longest: int) -> int:
    """What `Buffers` takes beside these pools, if no sequence has more than `longest` pages."""
    return _BUFFERS * _buffer_bytes(pools, longest)


def _buffer_bytes(pools: list[Pool], longest: int) -> int:
    nbytes = 0
    for pool in pools:
        sequence = pool.block_bytes * (1 if isinstance(pool.spec, State) else longest)
        piece = min(sequence, _PIECE_BYTES[pool.tensor.device.type])
        nbytes = max(nbytes, piece, pool.heads * _row_bytes(pool))
    return nbytes


def _row_bytes(pool: Pool) -> int:
    return pool.tensor[0, 0, 0, 0].nbytes


def _rows(pool: Pool) -> Tensor:
    """A row is one head of a block of one layer and part, in words that every collective knows."""
    words = torch.int32 if _row_bytes(pool) % 8 else torch.int64
    return pool.tensor.view(torch.uint8).view(-1, _row_bytes(pool)).view(words)


@dataclass(frozen=True)
class _Piece:
    rows: Tensor  # all of a pool's
    index: np.ndarray  # those that move


class _Buffer:
    """Room for a piece. On a GPU it has a stream of its own, so that no copy waits for a step."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        on = device.ops.device
        self._stream = torch.cuda.Stream(on) if on.type == "cuda" else None
        with self.scope():
            self._memory = torch.zeros(size, dtype=torch.uint8, device=on)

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
            self._memory = torch.empty_like(self._memory)

    async def send(self, group: Group, piece: _Piece) -> None:
        index = self._device.upload(piece.index)
        rows = torch.index_select(piece.rows, 0, index, out=self._room(piece))
        staged = group.meet()
        await group.deliver(rows)
        await staged

    async def receive(self, group: Group, piece: _Piece) -> None:
        index = self._device.upload(piece.index)
        rows = self._room(piece)
        await group.deliver(rows)
        piece.rows.index_copy_(0, index, rows)
        if self._stream is not None:
            with self._device.scope():  # Later steps read these blocks, or are given them anew.
                torch.cuda.current_stream().wait_stream(self._stream)

    def _room(self, piece: _Piece) -> Tensor:
        count = len(piece.index)
        return self._memory[: count * piece.rows[0].nbytes].view(piece.rows.dtype).view(count, -1)


class Buffers:
    """All the memory that a shard's transfers use."""

    def __init__(self, device: Device, pools: list[Pool], longest: int) -> None:
        self._device = device
        self._free: asyncio.Queue[_Buffer] = asyncio.Queue()
        for _ in range(_BUFFERS):
            self._free.put_nowait(_Buffer(device, _buffer_bytes(pools, longest)))

    async def settled(self) -> None:
        """Wait for what the device has queued, which the buffers' streams do not follow."""
        await within(self._device.scope, read(self._device))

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


class _PoolRoutes:
    """How one pool's blocks are cut into pieces. Both ends of a link cut them alike."""

    def __init__(self, pool: Pool, sizes: tuple[int, int], side: int, rank: int) -> None:
        self._pool = pool
        pairs = routes(pool.spec, *sizes)
        first = pool.spec.held(rank, sizes[side]).start
        # For each pair that this rank is in, counted from the first head that it holds.
        self.heads = {
            pair: np.array(heads) - first for pair, heads in pairs.items() if pair[side] == rank
        }
        widest = max(map(len, pairs.values())) * _row_bytes(pool)
        self._piece_size = max(1, _PIECE_BYTES[pool.tensor.device.type] // widest)

    def pieces(self, blocks: list[list[int]]) -> Iterator[dict[tuple[int, int], _Piece]]:
        """By pair. A piece may hold part of a block: a state of all layers can be larger."""
        layers, parts, size, heads = self._pool.tensor.shape[:4]
        ours = np.array(blocks[self._pool.group], np.int64)
        rows = _rows(self._pool)
        total = layers * parts * len(ours)
        for first in range(0, total, self._piece_size):
            numbers = np.arange(first, min(first + self._piece_size, total))
            layer_parts, places = np.divmod(numbers, len(ours))
            first_heads = (layer_parts * size + ours[places]) * heads
            yield {
                pair: _Piece(rows, np.add.outer(first_heads, moving).ravel())
                for pair, moving in self.heads.items()
            }


class Link:
    """One shard's end, which reaches every attention rank of the other replica.

    Each pair of shards is a group of two, in which the sender broadcasts.
    """

    def __init__(
        self,
        pools: list[Pool],
        sizes: tuple[int, int],
        sending: bool,
        rank: int,
        ranks: tuple[int, int],
        attention_rank: int,
        join: Callable[[int, str], Group],
    ) -> None:
        """`sizes` are the shards of an attention rank, the sender's first. `rank` is among those.

        `ranks` count the attention ranks likewise. This blocks until the other ends have come.
        All shards meet in one order of rounds, in each of which an attention rank has one peer.
        """
        side = 0 if sending else 1
        self._move_piece = _send if sending else _receive
        self._routes = [_PoolRoutes(pool, sizes, side, rank) for pool in pools]
        peers = range(ranks[1 - side])
        self._groups: list[dict[tuple[int, int], Group]] = [{} for _ in peers]
        pairs = sorted({pair for each in self._routes for pair in each.heads})
        try:
            for peer in sorted(peers, key=lambda peer: (attention_rank + peer) % max(ranks)):
                for pair in pairs:
                    self._groups[peer][pair] = join(peer, str(pair))
        except BaseException:
            self.close()
            raise

    async def move(
        self, buffers: Buffers, peer: int, blocks: list[list[int]], moved: Callable[[], None]
    ) -> None:
        """`blocks` are by group. `moved` is called after each piece.

        One transfer runs at a time, in one order at both ends. If this fails or is cancelled, the
        ends are out of step, and the link must be closed.
        """
        await buffers.settled()
        for pool_routes in self._routes:
            for pieces in pool_routes.pieces(blocks):
                for pair, group in self._groups[peer].items():
                    if pair in pieces:
                        await self._move_piece(buffers, group, pieces[pair])
                    else:  # Its ends keep in step, or one would time out waiting for the other.
                        await group.meet()
                    moved()

    def close(self) -> None:
        close_together([group for groups in self._groups for group in groups.values()])


async def _send(buffers: Buffers, group: Group, piece: _Piece) -> None:
    await group.meet()
    async with buffers.borrowed() as buffer:
        await within(buffer.scope, buffer.send(group, piece))


async def _receive(buffers: Buffers, group: Group, piece: _Piece) -> None:
    come = group.meet()
    staged = group.meet()
    await come
    await staged
    async with buffers.borrowed() as buffer:
        await within(buffer.scope, buffer.receive(group, piece))
