"""Numba kernels for paged attention. A pool is fp32, or fp8 as `cpu_tiles` spells it."""

from typing import Any

import numba
import numpy as np
from numpy import float32, int64, ndarray, uint64

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.progress import mark_progress
from hocket.models.kernels.cpu.rows import aligned, exp, largest, norm
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import PANEL, product

# Of an fp8: bits of mantissa, the exponent's bias, the largest value, and what a minus adds.
Format = tuple[int, int, float, int]
_AHEAD = 2  # pages


@numba.njit(inline="always")
def _stored(value: Any, kv: ndarray, fp8: Format) -> Any:
    """What the pool holds for `value`: itself, or the bits of the nearest fp8."""
    if kv.itemsize > 1:
        return value
    mantissa, bias, largest, minus = fp8
    size = float32(abs(value) if abs(value) < largest else largest)
    exponent = max(int(float32(size).view(np.int32) >> 23) - 127, 1 - bias)
    steps = np.rint(size * np.int32((127 + mantissa - exponent) << 23).view(float32))
    return float32(((exponent + bias - 1) << mantissa) + steps + (minus if value < 0 else 0))


@kernel(**INNER)
def _rotate(x: ndarray, at: int, cos_sin: ndarray, gain: ndarray, eps: float, out: ndarray) -> None:
    """Rotate the head that starts at `x[at]`, after its norm if `gain` has weights."""
    half = len(cos_sin) // 2
    if len(gain):
        norm(x[at : at + 2 * half], gain, eps, x[at : at + 2 * half])
    for i in range(half):
        low, high = x[uint64(at + i)], x[uint64(at + half + i)]
        cos, sin = cos_sin[i], cos_sin[uint64(half + i)]
        out[i], out[uint64(half + i)] = low * cos - high * sin, high * cos + low * sin


@kernel(**INNER)
def _scale(heads: ndarray, scales: ndarray) -> None:
    """Multiply each of `heads` [n, dim] in place."""
    for head in range(len(heads)):
        for i in range(len(scales)):
            heads[head, i] *= scales[i]


@kernel(**JIT)
def _attend(
    queries: ndarray, kv: ndarray, head: int, pages: ndarray, start: int, out: ndarray
) -> None:
    """Rows from position `start` on. queries, out: [rows, group, dim] for one KV head."""
    (rows, group, dim), (_, pool, kv_heads, _, lanes) = queries.shape, kv.shape
    length, height, size = start + rows, rows * group, PAGE_SIZE * lanes
    count = -(-length // PAGE_SIZE)
    scores, mixed = aligned(height, -(-length // PANEL) * PANEL), aligned(height, lanes)
    # Where each page's keys start, then its values, then the last again for the prefetches.
    starts = np.empty(2 * count + _AHEAD, int64)
    for page in range(count):
        starts[page] = (pages[page] * kv_heads + head) * size
        starts[count + page] = starts[page] + pool * kv_heads * size
    starts[2 * count :] = starts[2 * count - 1]
    _score(queries, kv, starts, dim, scores)
    totals = np.empty(height, float32)
    for row in range(height):
        totals[row] = _softmax(scores[row], start + row // group + 1, float32(dim**-0.5))
    _mix(scores, kv, starts[count:], length, mixed)
    for row in range(height):
        source, target, scale = mixed[row], out[row // group, row % group], 1 / totals[row]
        for i in range(dim):
            target[i] = source[i] * float32(scale)


@kernel(**INNER)
def _score(queries: ndarray, kv: ndarray, starts: ndarray, dim: int, scores: ndarray) -> None:
    height, width = scores.shape
    for at in range(0, width, PANEL):
        keys = _keys(kv, starts, at), _keys(kv, starts, at + PANEL // 2)
        product(height, PANEL, (queries, 0, dim), keys, (scores, at, width), dim, False)


@numba.njit(inline="always")
def _keys(kv: ndarray, starts: ndarray, at: int) -> Any:
    """From position `at` on. Past the last page they are junk, which the softmax never sees."""
    page = at // PAGE_SIZE
    return kv, starts[page] + at % PAGE_SIZE, PAGE_SIZE, starts[page + _AHEAD] - starts[page]


@kernel(**INNER)
def _mix(scores: ndarray, kv: ndarray, starts: ndarray, length: int, mixed: ndarray) -> None:
    (height, width), lanes = scores.shape, mixed.shape[1]
    for page in range(len(starts) - _AHEAD):
        here, at = starts[page], page * PAGE_SIZE
        weights, depth = (scores, at, width), min(PAGE_SIZE, length - at)
        for lane in range(0, lanes, PANEL):
            values = kv, here + lane, lanes, starts[page + _AHEAD] - here
            product(height, PANEL, weights, values, (mixed, lane, lanes), depth, page > 0)


@kernel(**INNER)
def _softmax(scores: ndarray, visible: int, scale: float) -> float32:
    """Turn scores into weights in place, and return their sum."""
    scores[visible:] = -np.inf
    top, total = largest(scores), float32(0)
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - top) * scale)
        total += scores[i]
    scores[visible:] = 0
    return total


@kernel(parallel=True, **JIT)
def attention(
    qkv: ndarray,
    cos_sin: ndarray,
    norms: ndarray,
    eps: float,
    fp8: Format,
    scales: ndarray,
    kv: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    runs: ndarray,
    threads: int,
) -> ndarray:
    """Keys lie transposed in their page, so that its positions are the lanes of one vector."""
    rows, dim, (_, pool, kv_heads, _, lanes) = len(qkv), cos_sin.shape[1], kv.shape
    group = qkv.shape[1] // dim // kv_heads - 2
    keys = kv.reshape(2, pool, kv_heads, lanes, PAGE_SIZE)[0]
    queries = np.empty((kv_heads, rows, group, dim), float32)
    for item in numba.prange(rows * kv_heads):
        row, head = divmod(int64(item), kv_heads)
        source, angles, key = qkv[row], cos_sin[positions[row]], np.empty(dim, float32)
        for member in range(group):
            at = (head * group + member) * dim
            _rotate(source, at, angles, norms[0], eps, queries[head, row, member])
        at = (kv_heads * group + head) * dim
        _rotate(source, at, angles, norms[1], eps, key)
        value = source[at + kv_heads * dim :]
        if len(scales):
            _scale(queries[head, row], scales[0, head])
            for i in range(dim):
                key[i] /= scales[0, head, i]
                value[i] /= scales[1, head, i]
        page, offset = table[slots[row], positions[row] // PAGE_SIZE], positions[row] % PAGE_SIZE
        for i in range(dim):
            keys[page, head, i, offset] = _stored(key[i], kv, fp8)
            kv[1, page, head, offset, i] = _stored(value[i], kv, fp8)
    out = np.empty((rows, kv_heads, group, dim), float32)
    cursors = stretches(len(runs) * kv_heads, threads)
    for thread in numba.prange(threads):
        taken = claim(cursors, thread)
        while taken >= 0:
            run, head = divmod(taken, kv_heads)
            first, last = runs[run, 0], runs[run, 0] + runs[run, 1]
            pages, start = table[slots[first]], positions[first]
            _attend(queries[head, first:last], kv, head, pages, start, out[first:last, head])
            if len(scales):
                for done in range(first, last):
                    _scale(out[done, head], scales[1, head])
            taken = claim(cursors, thread)
    return out.reshape(rows, -1)


@kernel(parallel=True, **JIT)
def latent_attention(
    queries: ndarray,
    latents: ndarray,
    rank: int,
    scale: float,
    fp8: Format,
    kv: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
) -> ndarray:
    """Latents lie as values do, so for the scores it is the heads that are a vector's lanes."""
    (rows, heads, dim), lanes = queries.shape, kv.shape[4]
    for row in range(rows):
        page, offset = table[slots[row], positions[row] // PAGE_SIZE], positions[row] % PAGE_SIZE
        for i in range(lanes):
            kv[0, page, 0, offset, i] = _stored(latents[row, min(i, dim - 1)], kv, fp8)
    out, teams = np.empty((rows, heads, rank), float32), -(-heads // PAGE_SIZE)
    for item in numba.prange(rows * teams):
        team, row = divmod(int64(item), rows)
        ours = slice(team * PAGE_SIZE, (team + 1) * PAGE_SIZE)
        pages, length = table[slots[row]], positions[row] + 1
        _attend_latents(queries[row, ours], kv, pages, length, float32(scale), out[row, ours])
        mark_progress()
    return out


@kernel(**JIT)
def _attend_latents(
    queries: ndarray, kv: ndarray, pages: ndarray, length: int, scale: float, out: ndarray
) -> None:
    """queries: [heads, dim], with at most PAGE_SIZE heads; out: [heads, rank]."""
    (heads, dim), lanes = queries.shape, kv.shape[4]
    columns, context = np.zeros((dim, PAGE_SIZE), float32), np.empty((length, lanes), float32)
    columns[:, :heads] = queries.T
    one = np.ones(1, float32)
    for at in range(length):  # A product with 1 widens an fp8.
        start = (pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE) * lanes
        for lane in range(0, lanes, PAGE_SIZE):
            source, target = (kv, start + lane, 0, lanes), (context, at * lanes + lane, 0)
            product(1, PAGE_SIZE, (one, 0, 0), source, target, 1, False)
    by_position = np.empty((length, PAGE_SIZE), float32)
    target = by_position, 0, PAGE_SIZE
    product(length, PAGE_SIZE, (context, 0, lanes), (columns, 0, PAGE_SIZE, 0), target, dim, False)
    scores, mixed = by_position.T.copy(), np.empty((heads, lanes), float32)
    totals = [_softmax(scores[head], length, scale) for head in range(heads)]
    for lane in range(0, out.shape[1], PAGE_SIZE):
        values = context, lane, lanes, 0
        product(heads, PAGE_SIZE, (scores, 0, length), values, (mixed, lane, lanes), length, False)
    for head in range(heads):
        out[head] = mixed[head, : out.shape[1]] / totals[head]
