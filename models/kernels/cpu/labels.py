"""Numba kernels that store labels, score a context on them, and choose its best tokens.

pool: [1, pages, heads, PAGE_SIZE, lanes]. A page's labels lie transposed, as keys usually do.
"""

import numba
import numpy as np
from numpy import float32, int32, int64, ndarray

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.attention import first_visible
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.pages import as_inputs, page_starts, score
from hocket.models.kernels.cpu.rows import aligned, ordered
from hocket.models.kernels.cpu.store import encoded
from hocket.models.kernels.cpu.threads import claim, stretches
from hocket.models.kernels.cpu.tiles import PANEL
from hocket.models.kernels.ops import EVERY_TOKEN

_BEST = 2**31 - 1
_WORST = -_BEST  # One below it is left for the tied tokens that lose.


@kernel(**INNER)
def store_labels(
    labels: ndarray, pool: ndarray, table: ndarray, slots: ndarray, positions: ndarray
) -> None:
    rows, heads, dim = labels.shape
    for row in range(rows):
        page, offset = divmod(positions[row], PAGE_SIZE)
        for head in range(heads):
            stored = pool[0, table[slots[row], page], head].reshape(-1)
            for i in range(pool.shape[4]):
                label = labels[row, head, i] if i < dim else float32(0)
                stored[i * PAGE_SIZE + offset] = encoded(label, pool.dtype)


@kernel(parallel=True, **JIT)
def choose(
    queries: ndarray,
    gates: ndarray,
    rows: ndarray,
    prompt_lengths: ndarray,
    first: int,
    last: int,
    window: int,
    chunked: bool,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    threads: int,
    out: ndarray,
) -> None:
    """`Ops.choose` for these `rows`. `gates` and `prompt_lengths` may be empty."""
    _, heads, count = out.shape
    group = queries.shape[1] // heads
    cursors = stretches(len(rows) * heads, threads)
    for thread in numba.prange(threads):
        item = claim(cursors, thread)
        while item >= 0:
            index, head = divmod(item, heads)
            row = rows[index]
            start = first_visible(positions[row], window, chunked)
            stop = positions[row] + 1
            in_prompt = len(prompt_lengths) > 0 and stop <= prompt_lengths[slots[row]]
            if in_prompt or stop - start <= count:
                out[index, head, 0] = EVERY_TOKEN
            else:
                ours = slice(head * group, (head + 1) * group)
                products = _products(queries[row, ours], pool, table[slots[row]], head, start, stop)
                scores = _gated(products, gates[row, ours]) if len(gates) else _best(products)
                keys = _keys(scores[start % PAGE_SIZE :][: stop - start], first, last)
                _take(keys, _threshold(keys, count), start, out[index, head])
            item = claim(cursors, thread)


@kernel(**JIT)
def _products(
    queries: ndarray, pool: ndarray, pages: ndarray, head: int, start: int, stop: int
) -> ndarray:
    """[group, dim] -> [group, positions], from the beginning of the page that has `start`."""
    first_page = start // PAGE_SIZE
    length = stop - first_page * PAGE_SIZE
    starts = page_starts(pool, pages[first_page : -(-stop // PAGE_SIZE)], head)
    products = aligned(len(queries), -(-length // PANEL) * PANEL)
    score(as_inputs(queries.copy(), pool), pool, starts, products)
    return products


@kernel(**JIT)
def _best(products: ndarray) -> ndarray:
    """Into the first row."""
    scores = products[0]
    for member in range(1, len(products)):
        others = products[member]
        for i in range(len(scores)):
            scores[i] = scores[i] if scores[i] > others[i] else others[i]
    return scores


@kernel(**JIT)
def _gated(products: ndarray, gates: ndarray) -> ndarray:
    scores = np.zeros(products.shape[1], float32)
    for member in range(len(products)):
        ours = products[member]
        for i in range(len(scores)):
            scores[i] += gates[member] * (ours[i] if ours[i] > 0 else float32(0))
    return scores


@kernel(**JIT)
def _keys(scores: ndarray, first: int, last: int) -> ndarray:
    """Integers in their place that order as they do, with the `first` and the `last` on top."""
    keys = scores.view(int32)
    for i in range(len(keys)):
        keys[i] = max(ordered(keys[i]), int32(_WORST))
    keys[:first] = _BEST
    keys[len(keys) - last :] = _BEST
    return keys


@kernel(**INNER)
def _count_from(keys: ndarray, least: int32) -> int:
    count = int32(0)
    for i in range(len(keys)):
        count = int32(count + int32(keys[i] >= least))
    return int(count)


@kernel(**INNER)
def _threshold(keys: ndarray, count: int) -> int32:
    """What exactly `count` keys reach, by bisection. Ties that are too many are lowered."""
    low = int64(_WORST)
    high = int64(_BEST)
    reaching = len(keys)
    while reaching > count and low < high:
        middle = (low + high + 1) >> 1
        found = _count_from(keys, int32(middle))
        if found >= count:
            low = middle
            reaching = found
        else:
            high = middle - 1
    place = len(keys)
    while reaching > count:
        place -= 1
        if keys[place] == low:
            keys[place] -= 1
            reaching -= 1
    return int32(low)


@kernel(**INNER)
def _take(keys: ndarray, least: int32, start: int, out: ndarray) -> None:
    """The positions of the keys that reach `least`. A branch on each would be mispredicted."""
    taken = np.uint64(0)
    place = np.uint64(0)
    while taken < np.uint64(len(out)):
        out[taken] = start + int64(place)
        taken += np.uint64(keys[place] >= least)
        place += np.uint64(1)
