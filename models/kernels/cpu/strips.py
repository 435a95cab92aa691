"""How the CPU lays out matrices, and shares their products among threads.

A strip is one vector of outputs, [depth, LANES]. Four strips make a pair of panels, and a matrix is
held as [STRIPS, pairs, depth, LANES]. A thread thus reads four long streams at once, which a core
does a third faster than one. A stack's matrices follow each other along `pairs`.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.packing import write_pairs
from hocket.models.kernels.cpu.rows import aligned
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import FEW_ROWS, LANES, PAIR, TILE

STRIPS = PAIR // LANES
BLOCK = 96  # rows that stay in the L2 cache while the panels pass
_AHEAD = 4096  # bytes by which prefetches lead
_AHEAD_OF_FEW = 1024


def pairs_for(outputs: int) -> int:
    return -(-outputs // PAIR)


def write_outputs(strips: Tensor, first: int, rows: Tensor) -> None:
    """[n, depth] -> the outputs from `first` on."""
    head = min(-first % PAIR, len(rows))
    stop = head + (len(rows) - head) // PAIR * PAIR
    write_pairs(strips, (first + head) // PAIR, rows[head:stop])
    if stop - head < len(rows):
        edges = torch.cat([torch.arange(head), torch.arange(stop, len(rows))])
        strips.permute(1, 0, 3, 2)[_places(first + edges)] = rows[edges]


def read_outputs(strips: Tensor, index: Tensor) -> Tensor:
    """[n] -> [n, depth]"""
    pair, strip, lane = _places(index)
    return strips[strip, pair, :, lane].contiguous()


def _places(index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return index // PAIR, index // LANES % STRIPS, index % LANES


@numba.njit(inline="always")
def for_each_block(
    work: Any, x: ndarray, bounds: ndarray, out: ndarray, room: int, threads: int, operands: Any
) -> None:
    """`work(rows of x, pair, rows of out, first column, scratch, *operands)`, in a parallel kernel.

    Matrix i takes the rows from `bounds[i]` to `bounds[i + 1]`. A scratch has `room` floats.
    """
    pairs = out.shape[1] // PAIR
    blocks = _row_blocks(bounds)
    cursors = stretches(len(blocks) * pairs, threads)
    for thread in numba.prange(threads):
        scratch = aligned(1, room)[0]
        item = claim(cursors, thread)
        while item >= 0:
            block, pair = divmod(item, pairs)
            matrix, first, stop = blocks[block]
            ours = matrix * pairs + pair
            work(x[first:stop], ours, out[first:stop], pair * PAIR, scratch, *operands)
            item = claim(cursors, thread)


@numba.njit(inline="always")
def panel_operands(strips: ndarray, pair: int, side: int, tile: int, tiles: int, rows: int) -> Any:
    """A panel's two strips, as `tiles` takes weights, for one of the tiles that `rows` make.

    The first of several tiles alone would wait for the memory, and the others leave it idle.
    So each fetches its share of the same strips of the next pair.
    """
    _, pairs, depth, _ = strips.shape
    size = depth * LANES
    share = -(-LANES // tiles)
    ahead = size + tile * share * depth
    if tiles == 1:
        ahead = (_AHEAD if rows > FEW_ROWS else _AHEAD_OF_FEW) // strips.itemsize
    start = (2 * side * pairs + pair) * size
    low = strips, start, LANES, ahead, share
    high = strips, start + pairs * size, LANES, ahead, share
    return low, high


@numba.njit(inline="always")
def pair_operands(strips: ndarray, pair: int, first: int) -> Any:
    """All four strips from their row `first` on, as `tiles` takes weights for FEW_ROWS."""
    _, pairs, depth, _ = strips.shape
    start = (pair * depth + first) * LANES
    apart = pairs * depth * LANES
    ahead = _AHEAD_OF_FEW // strips.itemsize
    return (
        (strips, start, LANES, ahead, LANES),
        (strips, start + apart, LANES, ahead, LANES),
        (strips, start + 2 * apart, LANES, ahead, LANES),
        (strips, start + 3 * apart, LANES, ahead, LANES),
    )


@kernel(**JIT)
def _row_blocks(bounds: ndarray) -> ndarray:
    """[blocks, 3]: the matrix, the first row and the stop. Idle matrices have none."""
    blocks = np.empty((len(bounds) + bounds[-1] // BLOCK, 3), np.int64)
    count = 0
    for matrix in range(len(bounds) - 1):
        stop = bounds[matrix + 1]
        rows = stop - bounds[matrix]
        if not rows:
            continue
        pieces = -(-rows // BLOCK)
        height = -(-rows // (pieces * TILE)) * TILE
        for first in range(bounds[matrix], stop, height):
            blocks[count, 0] = matrix
            blocks[count, 1] = first
            blocks[count, 2] = min(first + height, stop)
            count += 1
    return blocks[:count]


@kernel(**INNER)
def tile_rows(tile: int, tiles: int, rows: int) -> tuple[int, int]:
    """The first row and the height of one of `tiles` tiles of even height."""
    first = tile * rows // tiles
    return first, (tile + 1) * rows // tiles - first
