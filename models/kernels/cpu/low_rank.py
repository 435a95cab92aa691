"""`LowRank` for the CPU.

Decoding is bound by reading the factors, so a pair is one stream, as long as its own rank makes it:
each part's `a` in strips of LANES, and then each part's `b` in panels. Rows that share a pair pass
through both products a tile at a time, rounded as the inputs of the layer's own matrix are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy import float32, int64, ndarray, uint16, uint32
from torch import Tensor
from torch.nn.functional import pad

from hocket.models.kernels.cpu.arrays import as_array
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.recording import launch
from hocket.models.kernels.cpu.rows import aligned, nearest_bf16
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import HAS_BF16, LANES, PANEL, TILE, product
from hocket.models.kernels.storage import Storage

_AHEAD = 4096  # bytes by which prefetches lead
_UNITS = {torch.bfloat16: torch.int32, torch.float16: torch.int16, torch.float32: torch.float32}


class _Packed(NamedTuple):
    streams: Tensor  # [n, units]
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
        self._unit = _UNITS[dtype]
        self._packing = self._unit.itemsize // dtype.itemsize
        self._widths = np.array(widths, int64)
        a_units = len(widths) * _whole(rank, LANES) * -(-inputs // self._packing)
        b_units = sum(_whole(width, PANEL) for width in widths) * -(-rank // self._packing)
        self._streams = storage.zeros((count, a_units + b_units), self._unit)
        self._ranks = storage.zeros((count, len(widths)), torch.int32)
        streams = self._streams.numpy()
        self._operands = (
            streams.view(uint32) if dtype == torch.bfloat16 else streams,
            self._ranks.numpy(),
            self._widths,
            self._packing,
            # Its type tells how the products take their inputs.
            np.empty(0, uint32 if HAS_BF16 and dtype == torch.bfloat16 else float32),
        )

    def pack(self, a: Tensor, b: Tensor) -> _Packed:
        parts = b.split(self._widths.tolist(), 1)
        strips = [self._in_columns(each, LANES) for each in a.unbind(1)]
        panels = [self._in_columns(each, PANEL) for each in parts]
        used = torch.stack([each.flatten(1).any(1) for each in parts], 1)
        return _Packed(torch.cat(strips + panels, 1), used * a.shape[2])

    def write(self, first: int, packed: _Packed) -> None:
        count, units = packed.streams.shape
        self._streams[first : first + count, :units] = packed.streams
        self._ranks[first : first + count] = packed.ranks

    def clear(self, first: int, count: int) -> None:
        self._ranks[first : first + count] = 0

    def add(self, out: Tensor, x: Tensor, pairs: Tensor) -> None:
        threads = torch.get_num_threads()
        launch(_add, as_array(out), as_array(x), as_array(pairs), threads, *self._operands)

    def _in_columns(self, matrices: Tensor, width: int) -> Tensor:
        """[n, outputs, inputs] -> [n, units], as blocks of `width` outputs, each [depth, width]."""
        count, outputs, inputs = matrices.shape
        padded = pad(matrices, (0, -inputs % self._packing, 0, -outputs % width))
        units = padded.to(self._dtype).contiguous().view(self._unit)
        return units.view(count, -(-outputs // width), width, units.shape[2]).mT.flatten(1)


def _whole(size: int, block: int) -> int:
    return -(-size // block) * block


@kernel(**JIT)
def _tiles(pairs: ndarray, ranks: ndarray) -> tuple[ndarray, ndarray]:
    """The rows that get a product, by their pair; and where each tile of them starts or ends."""
    starts = np.zeros(len(ranks) + 1, int64)
    for pair in pairs:
        if pair >= 0 and ranks[pair].any():
            starts[pair + 1] += 1
    edges = np.zeros(len(pairs) + 1, int64)
    tiles = 0
    for pair in range(len(ranks)):
        first = starts[pair]
        starts[pair + 1] += first
        for start in range(first, starts[pair + 1], TILE):
            tiles += 1
            edges[tiles] = min(start + TILE, starts[pair + 1])
    rows = np.empty(starts[-1], int64)
    for row, pair in enumerate(pairs):
        if pair >= 0 and ranks[pair].any():
            rows[starts[pair]] = row
            starts[pair] += 1
    return rows, edges[: tiles + 1]


@kernel(**INNER)
def _take(source: ndarray, target: ndarray, rounds: bool) -> None:
    """A row as a product's input. A zero follows, since weights may come in pairs."""
    size = len(source)
    if rounds:
        halves = target.view(uint16)
        for i in range(size):
            halves[i] = nearest_bf16(source[i])
        halves[size] = 0
    else:
        floats = target.view(float32)
        for i in range(size):
            floats[i] = source[i]
        floats[size] = 0


@kernel(**INNER)
def _add_panel(rows: int, inner: Any, panel: Any, out: Any, depth: int) -> None:
    product(rows, PANEL, inner, panel, out, depth, True)


@kernel(**INNER)
def _expand(
    out: ndarray, first: int, stop: int, inner: Any, b: Any, depth: int, edge: ndarray
) -> None:
    """Into the columns from `first` to `stop` of some neighbouring rows."""
    rows, stride = out.shape
    stream, start, ahead = b
    for column in range(first, stop, PANEL):
        low = start + (column - first) * depth
        panel = (stream, low, PANEL, ahead, PANEL), (stream, low + LANES, PANEL, ahead, PANEL)
        width = stop - column
        if width >= PANEL:
            _add_panel(rows, inner, panel, (out, column, stride), depth)
            continue
        for row in range(rows):
            for i in range(PANEL):
                edge[row, i] = out[row, column + i] if i < width else 0
        _add_panel(rows, inner, panel, (edge, 0, PANEL), depth)
        for row in range(rows):
            for i in range(width):
                out[row, column + i] = edge[row, i]


@kernel(**INNER)
def _add_tile(
    out: ndarray,
    x: ndarray,
    rows: ndarray,
    stream: ndarray,
    ranks: ndarray,
    widths: ndarray,
    packing: int,
    rounds: bool,
    scratch: Any,
) -> None:
    inputs, sums, inner, edge = scratch
    height = len(rows)
    for i in range(height):
        _take(x[rows[i] // (len(out) // len(x))], inputs[i], rounds)
    rank = 0
    for each in ranks:
        rank = max(rank, each)
    lanes = -(-rank // LANES) * LANES
    a_depth = -(-x.shape[1] // packing)
    b_depth = -(-rank // packing)
    ahead = _AHEAD // stream.itemsize
    for part in range(len(ranks)):
        for lane in range(part * lanes, (part + 1) * lanes if ranks[part] else 0, LANES):
            strip = stream, lane * a_depth, LANES, ahead, LANES
            target = sums, lane, sums.shape[1]
            product(height, LANES, (inputs, 0, inputs.shape[1]), strip, target, a_depth, False)
    start = len(ranks) * lanes * a_depth
    column = 0
    for part, width in enumerate(widths):
        b = stream, start, ahead
        run = 0
        for i in range(height if ranks[part] else 0):
            _take(sums[i, part * lanes : part * lanes + rank], inner[i], rounds)
            if i + 1 == height or rows[i + 1] != rows[i] + 1:
                ours = inner, run * inner.shape[1], inner.shape[1]
                _expand(
                    out[rows[run] : rows[i] + 1], column, column + width, ours, b, b_depth, edge
                )
                run = i + 1
        start += -(-width // PANEL) * PANEL * b_depth
        column += width


@kernel(parallel=True, **JIT)
def _add(
    out: ndarray,
    x: ndarray,
    pairs: ndarray,
    threads: int,
    streams: ndarray,
    ranks: ndarray,
    widths: ndarray,
    packing: int,
    like: ndarray,
) -> None:
    rows, edges = _tiles(pairs, ranks)
    if len(rows):
        cursors = stretches(len(edges) - 1, threads)
        for thread in numba.prange(threads):
            _work(
                out, x, pairs, rows, edges, cursors, thread, streams, ranks, widths, packing, like
            )


@kernel(**JIT)
def _work(
    out: ndarray,
    x: ndarray,
    pairs: ndarray,
    rows: ndarray,
    edges: ndarray,
    cursors: ndarray,
    thread: int,
    streams: ndarray,
    ranks: ndarray,
    widths: ndarray,
    packing: int,
    like: ndarray,
) -> None:
    """One thread's tiles."""
    rounds = like.dtype == np.dtype(uint32)
    lanes = -(-ranks.max() // LANES) * LANES
    scratch = (
        aligned(TILE, (x.shape[1] // 16 + 1 | 1) * 16).view(like.dtype),  # an odd count of lines
        aligned(TILE, len(widths) * lanes),
        aligned(TILE, lanes + LANES).view(like.dtype),
        aligned(TILE, PANEL),
    )
    tile = claim(cursors, thread)
    while tile >= 0:
        ours = rows[edges[tile] : edges[tile + 1]]
        pair = pairs[ours[0]]
        _add_tile(out, x, ours, streams[pair], ranks[pair], widths, packing, rounds, scratch)
        tile = claim(cursors, thread)
