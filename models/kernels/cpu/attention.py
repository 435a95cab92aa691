"""The Numba kernel for attention over a pool, which is laid out as `store` describes."""

from typing import Any

import numba
import numpy as np
from numpy import float32, ndarray

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.lanes import total
from hocket.models.kernels.cpu.pages import (
    as_inputs,
    mix,
    mix_pages,
    page_starts,
    score,
    score_tokens,
)
from hocket.models.kernels.cpu.rows import aligned, exp, largest
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import PAGES_AHEAD, PANEL
from hocket.models.kernels.cpu.tokens import token_starts
from hocket.models.kernels.ops import EVERY_TOKEN

NO_SINK = float32(-np.inf)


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
        score_tokens(inputs, pool, token_starts(pool, pages, kv_head, seen), 0, scores)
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
    mix(as_inputs(scores, pool), pool, starts[count:], earliest - origin, length, sums)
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
    score_tokens(as_inputs(queries, pool), pool, starts, values, scores)
    totals = np.empty(group, float32)
    for member in range(group):
        if soft_cap:
            _cap(scores[member], float32(soft_cap))
        sink = sinks[kv_head * group + member] if len(sinks) else NO_SINK
        totals[member] = softmax(scores[member], 0, count, sink)
    sums = aligned(group, pool.shape[4])
    as_pages = starts[: count + PAGES_AHEAD] + values  # of one position each
    mix_pages(scores, 0, pool, as_pages, 0, pool.shape[4], 1, sums, False)
    return sums, totals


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
    for i in range(len(scores)):  # All of them, which are whole vectors.
        scores[i] = exp(scores[i] - top)
    scores[:first] = 0
    scores[stop:] = 0
    return total(scores) + exp(sink - top)
