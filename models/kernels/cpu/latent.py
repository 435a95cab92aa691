"""The Numba kernel for latent attention. pool: [1, pages, 1, PAGE_SIZE, lanes].

Latents lie as values do, so for the scores it is the heads that are a vector's lanes.
"""

import numba
import numpy as np
from numpy import float32, int64, ndarray

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.attention import NO_SINK, softmax
from hocket.models.kernels.cpu.compile import JIT, kernel
from hocket.models.kernels.cpu.progress import mark_progress
from hocket.models.kernels.cpu.store import encoded
from hocket.models.kernels.cpu.tiles import product
from hocket.models.kernels.ops import EVERY_TOKEN

_VECTOR = 16  # lanes of each product here, and so the heads that share one reading of a context


@kernel(parallel=True, **JIT)
def latent_attention(
    queries: ndarray,
    latents: ndarray,
    scale: float,
    chosen: ndarray,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    out: ndarray,
) -> None:
    """[rows, heads, dim] and [rows, dim] -> [rows, heads, rank]. `chosen` may be empty."""
    rows, heads, dim = queries.shape
    for row in range(rows):
        page = table[slots[row], positions[row] // PAGE_SIZE]
        stored = pool[0, page, 0, positions[row] % PAGE_SIZE]
        for i in range(len(stored)):  # Spare lanes are multiplied too, and junk there may be slow.
            stored[i] = encoded(latents[row, min(i, dim - 1)], pool.dtype)
    teams = -(-heads // _VECTOR)
    for item in numba.prange(rows * teams):
        team, row = divmod(int64(item), rows)
        ours = slice(team * _VECTOR, (team + 1) * _VECTOR)
        if len(chosen) and chosen[row, 0, 0] != EVERY_TOKEN:
            seen = chosen[row, 0].astype(int64)
        else:
            seen = np.arange(positions[row] + 1)
        context = _gather(pool, table[slots[row]], seen)
        _attend(queries[row, ours], context, float32(scale), out[row, ours])
        mark_progress()


@kernel(**JIT)
def _gather(pool: ndarray, pages: ndarray, seen: ndarray) -> ndarray:
    """A sequence's latents at these positions, [len(seen), lanes]. A product with 1 widens them."""
    lanes = pool.shape[4]
    context = np.empty((len(seen), lanes), float32)
    one = np.ones(1, float32), 0, 0
    for index, position in enumerate(seen):
        start = (pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE) * lanes
        for lane in range(0, lanes, _VECTOR):
            source = pool, start + lane, 0, lanes, 0
            target = context, index * lanes + lane, 0
            product(1, _VECTOR, one, source, target, 1, False)
    return context


@kernel(**JIT)
def _attend(queries: ndarray, context: ndarray, scale: float, out: ndarray) -> None:
    """queries: [heads, dim], with at most _VECTOR heads; out: [heads, rank]."""
    heads, dim = queries.shape
    length, lanes = context.shape
    rank = out.shape[1]
    columns = np.zeros((dim, _VECTOR), float32)
    for head in range(heads):
        for i in range(dim):
            columns[i, head] = queries[head, i] * scale
    by_position = np.empty((length, _VECTOR), float32)
    right = columns, 0, _VECTOR, 0, _VECTOR
    product(length, _VECTOR, (context, 0, lanes), right, (by_position, 0, _VECTOR), dim, False)
    scores = by_position.T.copy()
    totals = [softmax(scores[head], 0, length, NO_SINK) for head in range(heads)]
    sums = np.empty((heads, lanes), float32)
    for lane in range(0, rank, _VECTOR):
        values = context, lane, lanes, 0, lanes
        product(heads, _VECTOR, (scores, 0, length), values, (sums, lane, lanes), length, False)
    for head in range(heads):
        for i in range(rank):
            out[head, i] = sums[head, i] / totals[head]
