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
from hocket.models.kernels.cpu.tokens import AT_ONCE, read_keys, token_starts
from hocket.models.kernels.ops import EVERY_TOKEN

NO_SINK = float32(-np.inf)
_PAGES_AT_ONCE = 8  # of values, which stay in the L1 cache while the tiles pass


@kernel(parallel=True, **JIT)
def attend(
    queries: ndarray,
    scale: float,
    window: int,
    chunked: bool,
    firsts: ndarray,
    stops: ndarray,
    soft_cap: float,
    sinks: ndarray,
    bias: ndarray,
    scales: ndarray,
    chosen: ndarray | None,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    runs: ndarray,
    threads: int,
    out: ndarray,
) -> None:
    """[rows, heads, dim] -> the same. runs: [n, 2], first row and length.

    `firsts`, `stops`, `sinks` and `bias` may be empty. `chosen` is for the last runs. It is None
    for a dense cache, whose kernel is then compiled without the code for single tokens.
    """
    kv_heads = pool.shape[2]
    cursors = stretches(len(runs) * kv_heads, threads)
    for thread in numba.prange(threads):
        item = claim(cursors, thread)
        while item >= 0:
            run, kv_head = divmod(item, kv_heads)
            if len(stops):  # All runs of a span read the same keys, which then stay in the cache.
                kv_head, run = divmod(item, len(runs))
            first = runs[run, 0]
            stop = first + runs[run, 1]
            grouped = _gather_queries(queries[first:stop], kv_head, kv_heads, scale, scales)
            pages = table[slots[first]]
            position = positions[first]
            left = len(runs) - run
            mixed = _attend_run(
                grouped,
                position,
                (window, chunked, firsts[first:stop], stops[first:stop]),
                soft_cap,
                sinks,
                bias,
                chosen,
                left,
                pool,
                pages,
                kv_head,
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
    sight: Any,
    soft_cap: float,
    sinks: ndarray,
    bias: ndarray,
    chosen: ndarray | None,
    runs_left: int,
    pool: ndarray,
    pages: ndarray,
    kv_head: int,
) -> Any:
    """queries: [rows, group, dim], for the positions from `position` on.

    Returns the weighted sums of values, [rows * group, lanes], and each one's total weight.
    """
    if chosen is not None:
        single = len(chosen) - runs_left
        if single >= 0 and chosen[single, kv_head, 0] != EVERY_TOKEN:
            tokens = chosen[single, kv_head]
            return _attend_chosen(queries[0], soft_cap, sinks, tokens, pool, pages, kv_head)
    rows, group, dim = queries.shape
    earliest, _ = _seen(0, position, sight)
    _, latest = _seen(rows - 1, position, sight)
    if latest <= earliest:
        nothing = aligned(rows * group, pool.shape[4])
        nothing[:] = 0
        return nothing, np.ones(rows * group, float32)
    first_page = earliest // PAGE_SIZE
    origin = first_page * PAGE_SIZE  # the position of the first column of scores
    length = latest - origin
    count = -(-length // PAGE_SIZE)
    starts = page_starts(pool, pages[first_page : first_page + count], kv_head)

    scores = aligned(rows * group, -(-length // PANEL) * PANEL)
    inputs = as_inputs(queries.reshape(-1, dim), pool)
    if chosen is not None:
        seen = np.arange(origin, origin + length)
        _score_tokens(inputs, pool, token_starts(pool, pages, kv_head, seen), 0, scores)
    else:
        score(inputs, pool, starts, scores)
    totals = np.empty(len(scores), float32)
    for line in range(len(scores)):
        row, member = divmod(line, group)
        if soft_cap:
            _cap(scores[line], float32(soft_cap))
        head = kv_head * group + member
        if len(bias):
            _add_bias(scores[line], bias[head], position + row - origin)
        first, stop = _seen(row, position, sight)
        sink = sinks[head] if len(sinks) else NO_SINK
        totals[line] = softmax(scores[line], first - origin, stop - origin, sink)
    sums = aligned(len(scores), pool.shape[4])
    _mix(scores, as_inputs(scores, pool), pool, starts[count:], earliest - origin, length, sums)
    return sums, totals


@kernel(**JIT)
def _attend_chosen(
    queries: ndarray,
    soft_cap: float,
    sinks: ndarray,
    tokens: ndarray,
    pool: ndarray,
    pages: ndarray,
    kv_head: int,
) -> Any:
    """One row's queries, [group, dim], over these positions. It returns as `_attend_run`."""
    group = len(queries)
    count = len(tokens)
    starts = token_starts(pool, pages, kv_head, tokens)
    values = pool.size // 2
    scores = aligned(group, -(-count // PANEL) * PANEL)
    _score_tokens(as_inputs(queries, pool), pool, starts, values, scores)
    totals = np.empty(group, float32)
    for member in range(group):
        if soft_cap:
            _cap(scores[member], float32(soft_cap))
        sink = sinks[kv_head * group + member] if len(sinks) else NO_SINK
        totals[member] = softmax(scores[member], 0, count, sink)
    sums = aligned(group, pool.shape[4])
    as_pages = starts[: count + PAGES_AHEAD] + values  # of one position each
    _mix_pages(scores, 0, pool, as_pages, 0, 1, sums, False)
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
def first_visible(position: int, window: int, chunked: bool) -> int:
    """`Paged.first_visible`, compiled."""
    if not window:
        return 0
    return position - position % window if chunked else max(position - window + 1, 0)


@kernel(**INNER)
def _seen(row: int, position: int, sight: Any) -> tuple[int, int]:
    """The first position and the stop of what a row sees, in a run that begins at `position`."""
    window, chunked, firsts, stops = sight
    first = first_visible(position + row, window, chunked)
    if len(firsts):
        first = max(first, firsts[row])
    return first, stops[row] if len(stops) else position + row + 1


@kernel(**INNER)
def _add_bias(scores: ndarray, bias: ndarray, own: int) -> None:
    """The query lies at column `own`."""
    far = len(bias) // 2
    near = max(own - far, 0)
    beyond = min(own + far, len(scores))
    before = scores[:near]
    for i in range(len(before)):
        before[i] += bias[0]
    between = scores[near:beyond]
    amounts = bias[near - own + far :]
    for i in range(len(between)):
        between[i] += amounts[i]
    after = scores[beyond:]
    for i in range(len(after)):
        after[i] += bias[-1]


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
def _score_tokens(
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
