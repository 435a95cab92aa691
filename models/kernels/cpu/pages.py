"""Products with a pool's pages: of queries with its keys, and of weights with its values.

Where the processor multiplies bf16, queries and weights are rounded to meet a bf16 pool.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import overload
from numpy import int64, ndarray, uint32

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.rows import aligned, nearest_bf16
from hocket.models.kernels.cpu.tiles import HAS_BF16, PAGES_AHEAD, PANEL, product
from hocket.models.kernels.cpu.tokens import AT_ONCE, read_keys

_PAGES_AT_ONCE = 8  # of values, which stay in the L1 cache while the tiles pass


def as_inputs(x: Any, pool: Any) -> Any:
    """`x` as the inputs of products with `pool`: itself, or rounded to pairs of bf16."""
    raise NotImplementedError("for compiled code only")


@overload(as_inputs, strict=False, jit_options=JIT)
def _input_maker(x: Any, pool: Any) -> Any:
    if HAS_BF16 and pool.dtype == types.uint16:
        return lambda x, pool: _round_to_pairs(x)
    return lambda x, pool: x


@kernel(**JIT)
def _round_to_pairs(x: ndarray) -> ndarray:
    """Rounds `x` in place too. An odd row ends in a zero, as an odd key does."""
    height, width = x.shape
    pairs = aligned(height, -(-width // 2)).view(uint32)
    halves = pairs.view(np.uint16)
    bits = x.view(uint32)
    for row in range(height):
        halves[row, -1] = 0
        for i in range(width):
            nearest = nearest_bf16(x[row, i])
            halves[row, i] = nearest
            bits[row, i] = nearest << uint32(16)
    return pairs


@kernel(**JIT)
def page_starts(pool: ndarray, pages: ndarray, kv_head: int) -> ndarray:
    """Flat indices of each page's keys, then of its values, then the last again for prefetches.

    A last panel may reach one entry past the keys. So in a pool of one part, those come twice.
    """
    parts, pool_pages, kv_heads, _, lanes = pool.shape
    size = PAGE_SIZE * lanes
    count = len(pages)
    starts = np.empty(2 * count + PAGES_AHEAD, int64)
    for page in range(count):
        starts[page] = (pages[page] * kv_heads + kv_head) * size
        starts[count + page] = starts[page] + (parts - 1) * pool_pages * kv_heads * size
    starts[2 * count :] = starts[2 * count - 1]
    return starts


@kernel(**INNER)
def score(queries: ndarray, pool: ndarray, starts: ndarray, scores: ndarray) -> None:
    """Against the transposed keys of the pages at `starts`."""
    _score_columns(queries, pool, starts, scores, 0, scores.shape[1])


@kernel(**INNER)
def _score_columns(
    queries: ndarray, pool: ndarray, starts: ndarray, scores: ndarray, first: int, count: int
) -> None:
    height, width = scores.shape
    depth = queries.shape[1]
    for column in range(0, count, PANEL):
        keys = _keys(pool, starts, column), _keys(pool, starts, column + PANEL // 2)
        target = scores, first + column, width
        product(height, PANEL, (queries, 0, depth), keys, target, depth, False)


@kernel(**JIT)
def score_tokens(
    queries: ndarray, pool: ndarray, starts: ndarray, values: int, scores: ndarray
) -> None:
    """Against a sparse cache's keys. The arguments are those of `read_keys`."""
    lanes = pool.shape[4]
    width = scores.shape[1]
    floats = aligned(1, AT_ONCE * lanes * pool.itemsize // 4)
    keys = floats.view(pool.dtype).reshape(1, -1, 1, PAGE_SIZE, lanes)
    pages = np.arange(keys.shape[1] + PAGES_AHEAD) % keys.shape[1] * PAGE_SIZE * lanes
    for first in range(0, width, AT_ONCE):
        read_keys(pool, starts, first, values, keys)
        _score_columns(queries, keys, pages, scores, first, min(AT_ONCE, width - first))


@numba.njit(inline="always")
def _keys(pool: ndarray, starts: ndarray, column: int) -> Any:
    """From `column` on. Past the last page they are junk, which the softmax never sees."""
    page = column // PAGE_SIZE
    ahead = starts[page + PAGES_AHEAD] - starts[page]
    return pool, starts[page] + column % PAGE_SIZE, PAGE_SIZE, ahead, PAGE_SIZE


@kernel(**INNER)
def mix(
    weights: ndarray, pool: ndarray, starts: ndarray, first: int, stop: int, sums: ndarray
) -> None:
    """Over the columns from `first`, which is in the first page, to `stop`.

    `weights` are from `as_inputs`, and are zero outside those columns. A row's own columns meet the
    same instructions in the same order however far its neighbours see, so its bits are its own.
    """
    lanes = sums.shape[1]
    packing = 2 if isinstance(weights[0, 0], uint32) else 1  # type: ignore[misc]
    column = first
    while column < stop:
        page, offset = divmod(column, PAGE_SIZE)
        count = 1
        stride = lanes
        depth = min(PAGE_SIZE - offset, stop - column) // packing
        taken = depth * packing
        if column % packing or not depth:  # The pair's other value may be junk, so read ours twice.
            stride = 0
            depth = 1
            taken = 1
        elif taken == PAGE_SIZE:
            count = min((stop - column) // PAGE_SIZE, _PAGES_AT_ONCE)
        pages = starts[page : page + count + PAGES_AHEAD]
        add = column > first
        mix_pages(weights, column // packing, pool, pages, offset, stride, depth, sums, add)
        column += count * taken


@kernel(**INNER)
def mix_pages(
    weights: ndarray,
    column: int,
    pool: ndarray,
    pages: ndarray,
    offset: int,
    stride: int,
    depth: int,
    sums: ndarray,
    add: bool,
) -> None:
    height, lanes = sums.shape
    left = weights, column, weights.shape[1]
    for lane in range(0, lanes, PANEL):
        values = pool, offset * lanes + lane, stride, 0, 0
        product(height, PANEL, left, values, (sums, lane, lanes), depth, add, pages)
