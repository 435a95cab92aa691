"""The Numba kernel for attention over a pool, which is laid out as `store` describes.

Where the processor multiplies bf16, queries and weights are rounded to meet a bf16 pool.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import overload
from numpy import float32, int64, ndarray, uint32

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.rows import aligned, exp, largest, nearest_bf16
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import HAS_BF16, PAGES_AHEAD, PANEL, product

NO_SINK = float32(-np.inf)
_PAGES_AT_ONCE = 8  # of values, which stay in the L1 cache while the tiles pass


@kernel(parallel=True, **JIT)
def attend(
    queries: ndarray,
    scale: float,
    window: int,
    chunked: bool,
    soft_cap: float,
    sinks: ndarray,
    scales: ndarray,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    runs: ndarray,
    threads: int,
    out: ndarray,
) -> None:
    """[rows, heads, dim] -> the same. runs: [n, 2], first row and length; sinks may be empty."""
    kv_heads = pool.shape[2]
    cursors = stretches(len(runs) * kv_heads, threads)
    for thread in numba.prange(threads):
        item = claim(cursors, thread)
        while item >= 0:
            run, kv_head = divmod(item, kv_heads)
            first = runs[run, 0]
            stop = first + runs[run, 1]
            grouped = _gather_queries(queries[first:stop], kv_head, kv_heads, scale, scales)
            pages = table[slots[first]]
            position = positions[first]
            mixed = _attend_run(
                grouped, position, window, chunked, soft_cap, sinks, pool, pages, kv_head
            )
            _scatter_results(mixed, kv_head, kv_heads, scales, out[first:stop])
            item = claim(cursors, thread)


@kernel(**JIT)
def _gather_queries(
    queries: ndarray, kv_head: int, kv_heads: int, scale: float, scales: ndarray
) -> ndarray:
    """[rows, heads, dim] -> [rows, group, dim]: those of one KV head, scaled."""
    rows, heads, dim = queries.shape
    group = heads // kv_heads
    grouped = np.empty((rows, group, dim), float32)
    for row in range(rows):
        for member in range(group):
            source = queries[row, kv_head * group + member]
            _rescale(source, float32(scale), scales, 0, kv_head, grouped[row, member])
    return grouped


@kernel(**INNER)
def _scatter_results(
    mixed: Any, kv_head: int, kv_heads: int, scales: ndarray, out: ndarray
) -> None:
    """What `_attend_run` returns -> one KV head's part of [rows, heads, dim]."""
    sums, totals = mixed
    group = out.shape[1] // kv_heads
    for line in range(len(totals)):
        row, member = divmod(line, group)
        target = out[row, kv_head * group + member]
        _rescale(sums[line], float32(1) / totals[line], scales, 1, kv_head, target)


@kernel(**INNER)
def _rescale(
    x: ndarray, factor: float32, scales: ndarray, part: int, kv_head: int, out: ndarray
) -> None:
    """Times `factor`, and times the scales of the pool's keys or values if it has any."""
    for i in range(len(out)):
        out[i] = x[i] * factor
    if len(scales):
        for i in range(len(out)):
            out[i] *= scales[part, kv_head, i]


@kernel(**JIT)
def _attend_run(
    queries: ndarray,
    position: int,
    window: int,
    chunked: bool,
    soft_cap: float,
    sinks: ndarray,
    pool: ndarray,
    pages: ndarray,
    kv_head: int,
) -> Any:
    """queries: [rows, group, dim], for the positions from `position` on.

    Returns the weighted sums of values, [rows * group, lanes], and each one's total weight.
    """
    rows, group, dim = queries.shape
    earliest = _first_visible(position, window, chunked)
    first_page = earliest // PAGE_SIZE
    origin = first_page * PAGE_SIZE  # the position of the first column of scores
    length = position + rows - origin
    count = -(-length // PAGE_SIZE)
    starts = _page_starts(pool, pages[first_page : first_page + count], kv_head)

    scores = aligned(rows * group, -(-length // PANEL) * PANEL)
    _score(as_inputs(queries.reshape(-1, dim), pool), pool, starts, scores)
    totals = np.empty(len(scores), float32)
    for line in range(len(scores)):
        row, member = divmod(line, group)
        if soft_cap:
            _cap(scores[line], float32(soft_cap))
        first = _first_visible(position + row, window, chunked) - origin
        stop = position + row + 1 - origin
        sink = sinks[kv_head * group + member] if len(sinks) else NO_SINK
        totals[line] = softmax(scores[line], first, stop, sink)
    sums = aligned(len(scores), pool.shape[4])
    _mix(scores, as_inputs(scores, pool), pool, starts[count:], earliest - origin, length, sums)
    return sums, totals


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


@kernel(**INNER)
def _first_visible(position: int, window: int, chunked: bool) -> int:
    """`Paged.first_visible`, compiled."""
    if not window:
        return 0
    return position - position % window if chunked else max(position - window + 1, 0)


@kernel(**JIT)
def _page_starts(pool: ndarray, pages: ndarray, kv_head: int) -> ndarray:
    """Flat indices of each page's keys, then of its values, then the last again for prefetches."""
    _, pool_pages, kv_heads, _, lanes = pool.shape
    size = PAGE_SIZE * lanes
    count = len(pages)
    starts = np.empty(2 * count + PAGES_AHEAD, int64)
    for page in range(count):
        starts[page] = (pages[page] * kv_heads + kv_head) * size
        starts[count + page] = starts[page] + pool_pages * kv_heads * size
    starts[2 * count :] = starts[2 * count - 1]
    return starts


@kernel(**INNER)
def _score(queries: ndarray, pool: ndarray, starts: ndarray, scores: ndarray) -> None:
    height, width = scores.shape
    depth = queries.shape[1]
    for column in range(0, width, PANEL):
        keys = _keys(pool, starts, column), _keys(pool, starts, column + PANEL // 2)
        product(height, PANEL, (queries, 0, depth), keys, (scores, column, width), depth, False)


@numba.njit(inline="always")
def _keys(pool: ndarray, starts: ndarray, column: int) -> Any:
    """From `column` on. Past the last page they are junk, which the softmax never sees."""
    page = column // PAGE_SIZE
    ahead = starts[page + PAGES_AHEAD] - starts[page]
    return pool, starts[page] + column % PAGE_SIZE, PAGE_SIZE, ahead, PAGE_SIZE


@kernel(**INNER)
def _cap(scores: ndarray, cap: float32) -> None:
    """cap * tanh(scores / cap), in place."""
    rate = float32(2) / cap
    for i in range(len(scores)):
        growth = exp(scores[i] * rate)
        scores[i] = cap * (growth - float32(1)) / (growth + float32(1))


@kernel(**INNER)
def softmax(scores: ndarray, first: int, stop: int, sink: float32) -> float32:
    """Turn `scores[first:stop]` into weights and the rest into zeros. Returns the total weight."""
    scores[:first] = -np.inf
    scores[stop:] = -np.inf
    top = max(largest(scores), sink)
    total = exp(sink - top)
    for i in range(len(scores)):  # All of them, which are whole vectors.
        scores[i] = exp(scores[i] - top)
        total += scores[i]
    scores[:first] = 0
    scores[stop:] = 0
    return total


@kernel(**INNER)
def _mix(
    weights: ndarray,
    inputs: ndarray,
    pool: ndarray,
    starts: ndarray,
    first: int,
    stop: int,
    sums: ndarray,
) -> None:
    """Over the columns from `first`, which is in the first page, to `stop`.

    `inputs` are the weights from `as_inputs`. Only whole pages take them: in another, one of a
    pair's values may be junk.
    """
    per_page = PAGE_SIZE * inputs.shape[1] // weights.shape[1]
    column = first
    while column < stop:
        page, offset = divmod(column, PAGE_SIZE)
        whole = 0 if offset else min((stop - column) // PAGE_SIZE, _PAGES_AT_ONCE)
        pages = starts[page : page + max(whole, 1) + PAGES_AHEAD]
        add = column > first
        if whole:
            _mix_pages(inputs, page * per_page, pool, pages, offset, per_page, sums, add)
            column += whole * PAGE_SIZE
        else:
            depth = min(PAGE_SIZE - offset, stop - column)
            _mix_pages(weights, column, pool, pages, offset, depth, sums, add)
            column += depth


@kernel(**INNER)
def _mix_pages(
    weights: ndarray,
    column: int,
    pool: ndarray,
    pages: ndarray,
    offset: int,
    depth: int,
    sums: ndarray,
    add: bool,
) -> None:
    height, lanes = sums.shape
    left = weights, column, weights.shape[1]
    for lane in range(0, lanes, PANEL):
        values = pool, offset * lanes + lane, lanes, 0, 0
        product(height, PANEL, left, values, (sums, lane, lanes), depth, add, pages)
