"""`LowRank` for the CPU.

Decoding is bound by reading the factors, so a pair is one stream, as long as its own rank makes it:
each part's `a` and then its `b`, as `thin` takes them. Rows that share a pair are a tile, and pass
over each piece of the stream while that is in the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy import int64, ndarray
from torch import Tensor
from torch.nn.functional import pad

from hocket.models.kernels.cpu.arrays import as_array
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.recording import launch
from hocket.models.kernels.cpu.thin import GROUP, expand, shrink
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import HAS_BF16, LANES, PAIR
from hocket.models.kernels.storage import Storage

_TILE = 16  # rows
_COLUMNS = 8 * PAIR  # of `b`, over which a tile's rows pass at once


class _Packed(NamedTuple):
    streams: Tensor  # [n, weights]
    ranks: Tensor  # [n, parts]: that of the stream's layout, or 0 for a part that adds nothing


class CpuLowRank:
    def __init__(
        self,
        storage: Storage,
        count: int,
        widths: Sequence[int],
        inputs: int,
        rank: int,
        dtype: torch.dtype,
    ) -> None:
        self._dtype = dtype
        self._packing = 2 if HAS_BF16 and dtype == torch.bfloat16 else 1
        self._widths = list(widths)
        a_size = _whole(rank, GROUP) * _whole(inputs, LANES * self._packing)
        size = sum(a_size + _whole(each, PAIR) * _whole(rank, self._packing) for each in widths)
        self._streams = storage.zeros((count, size), dtype)
        self._ranks = storage.zeros((count, len(widths)), torch.int32)
        streams = as_array(self._streams)
        self._operands = (
            streams.view(np.uint32) if self._packing == 2 else streams,
            as_array(self._ranks),
            np.array([rank, self._packing, *widths]),
        )

    def pack(self, a: Tensor, b: Tensor) -> _Packed:
        parts = b.split(self._widths, 1)
        pieces = []
        for down, up in zip(a.unbind(1), parts, strict=True):
            pieces.append(_in_blocks(down, GROUP, LANES * self._packing))
            pieces.append(_in_blocks(up, PAIR, self._packing))
        used = torch.stack([each.flatten(1).any(1) for each in parts], 1)
        return _Packed(torch.cat(pieces, 1).to(self._dtype), used * a.shape[2])

    def write(self, first: int, packed: _Packed) -> None:
        count, size = packed.streams.shape
        self._streams[first : first + count, :size] = packed.streams
        self._ranks[first : first + count] = packed.ranks

    def clear(self, first: int, count: int) -> None:
        self._ranks[first : first + count] = 0

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> None:
        threads = torch.get_num_threads()
        launch(_add, as_array(out), as_array(x), as_array(pairs), threads, *self._operands)


def _whole(size: int, block: int) -> int:
    return -(-size // block) * block


def _in_blocks(matrices: Tensor, height: int, width: int) -> Tensor:
    """[n, rows, columns] -> [n, weights]: padded, and cut into blocks along the rows."""
    count, rows, columns = matrices.shape
    padded = pad(matrices, (0, -columns % width, 0, -rows % height))
    blocks = padded.view(count, -(-rows // height), height, -(-columns // width), width)
    return blocks.transpose(2, 3).flatten(1)


@kernel(**INNER)
def _rank(ranks: ndarray, pair: int) -> int:
    rank = 0
    for part in range(ranks.shape[1] if pair >= 0 else 0):
        rank = max(rank, ranks[pair, part])
    return rank


@kernel(**INNER)
def _sort_into_tiles(pairs: ndarray, ranks: ndarray, tiles: ndarray, last: ndarray) -> int:
    """Returns how many there are. Each has its count of rows, and then those rows."""
    for pair in pairs:
        last[max(pair, 0)] = -1
    count = 0
    for row, pair in enumerate(pairs):
        if _rank(ranks, pair):
            if last[pair] < 0 or tiles[last[pair], 0] == _TILE:
                last[pair] = count
                tiles[count, 0] = 0
                count += 1
            tile = last[pair]
            tiles[tile, 0] += 1
            tiles[tile, tiles[tile, 0]] = row
    return count


@numba.njit(inline="always")
def _two_rows(array: ndarray, rows: ndarray, i: int, each: int, column: int) -> Any:
    """As an operand: a tile's row `i` and its next, if it has one. Each serves `each` in turn."""
    first = rows[i] // each
    second = rows[min(i + 1, len(rows) - 1)] // each
    return array, first * array.shape[1] + column, (second - first) * array.shape[1]


@kernel(**INNER)
def _add_tiles(
    thread: int,
    cursors: ndarray,
    tiles: ndarray,
    inner: ndarray,
    out: ndarray,
    x: ndarray,
    pairs: ndarray,
    streams: ndarray,
    ranks: ndarray,
    sizes: ndarray,
) -> None:
    packing = sizes[1]
    inputs = x.shape[1]
    each = len(out) // len(x)
    stride = inner.shape[1]
    group_size = -(-inputs // (LANES * packing)) * GROUP * LANES
    tile = claim(cursors, thread)
    while tile >= 0:
        rows = tiles[tile, 1 : 1 + tiles[tile, 0]]
        pair = pairs[rows[0]]
        rank = _rank(ranks, pair)
        depth = -(-rank // packing)
        start = pair * streams.shape[1]
        column = 0
        for part in range(ranks.shape[1]):
            width = sizes[2 + part]
            last_row = len(rows) if ranks[pair, part] else 0
            for first in range(0, rank, GROUP):
                for i in range(0, last_row, 2):
                    ours = inner, (thread * _TILE + i) * stride + first // packing, stride
                    shrink(_two_rows(x, rows, i, each, 0), ours, (streams, start, 0), inputs)
                start += group_size
            for first in range(0, width, _COLUMNS):
                b = streams, start + first * depth, 0
                outputs = min(width - first, _COLUMNS)
                for i in range(0, last_row, 2):
                    ours = inner, (thread * _TILE + i) * stride, stride
                    expand(_two_rows(out, rows, i, 1, column + first), ours, b, outputs, depth)
            start += -(-width // PAIR) * PAIR * depth
            column += width
        tile = claim(cursors, thread)


@kernel(parallel=True, **JIT)
def _add(
    out: ndarray,
    x: ndarray,
    pairs: ndarray,
    threads: int,
    streams: ndarray,
    ranks: ndarray,
    sizes: ndarray,
) -> None:
    """`sizes` are the greatest rank, how many weights a unit of `streams` has, and the widths."""
    tiles = np.empty((len(pairs), 1 + _TILE), int64)
    count = _sort_into_tiles(pairs, ranks, tiles, np.empty(len(ranks), int64))
    cursors = stretches(count, threads)
    inner = np.empty((threads * _TILE, sizes[0] + GROUP), np.float32)
    if count < 2:
        _add_tiles(int64(0), cursors, tiles, inner, out, x, pairs, streams, ranks, sizes)
    else:
        for thread in numba.prange(threads):
            _add_tiles(int64(thread), cursors, tiles, inner, out, x, pairs, streams, ranks, sizes)
