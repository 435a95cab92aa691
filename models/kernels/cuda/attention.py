"""Triton kernels for attention over a pool, which is laid out as `store` describes.

queries, out: [rows, HEADS, DIM]; sinks: [HEADS], or None. Lengths come from `positions`, on the
device. Scores are in bits, for `exp2`, and a softmax's log-sum-exp (`lse`) is in bits too.
A single of -1 and a tile of no rows are padding: their programs return at once.
"""

import triton
import triton.language as tl

from hocket.models.kernels import ops
from hocket.models.kernels.cuda.shares import LOG2_E, shared_range, shared_row
from hocket.models.kernels.cuda.store import token_starts

EVERY_TOKEN = tl.constexpr(ops.EVERY_TOKEN)
LOWEST = tl.constexpr(-1e30)  # a softmax's first maximum: with -inf, a masked block would give NaN
LEAST_TOTAL = tl.constexpr(1e-30)  # so that an empty range divides to zero


@triton.jit
def first_visible(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """`Paged.first_visible`, compiled."""
    if WINDOW == 0:
        first = 0
    elif CHUNKED:
        first = position - position % WINDOW
    else:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def seen_range(
    row: tl.tensor,
    position: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> tl.tensor:
    """The first position and the stop of what a row sees. `firsts` and `stops` may be None."""
    start = first_visible(position, WINDOW, CHUNKED)
    if firsts is not None:
        start = tl.maximum(start, tl.load(firsts + row).to(tl.int32))
    stop = position + 1
    if stops is not None:
        stop = tl.load(stops + row).to(tl.int32)
    return start, stop


@triton.jit
def _load_queries(
    starts: tl.tensor, live: tl.tensor, lanes: tl.tensor, key_scales: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """These `lanes` of the queries at `starts` [n, 1], scaled to meet what the pool holds."""
    query = tl.load(starts + lanes, live & (lanes < DIM), 0.0)
    if key_scales is not None:
        query = (query * tl.load(key_scales + lanes, lanes < DIM, 0.0)).to(query.dtype)
    return query


@triton.jit
def scores_in_pieces(
    queries: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    stored: tl.tensor,
    key_scales: tl.tensor,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[n, m], of the queries that start at `queries` [n, 1] and the keys at `keys` [m, 1]."""
    scores = tl.zeros([queries.shape[0], keys.shape[0]], tl.float32)
    for first in tl.range(0, DIM, DEPTH, loop_unroll_factor=1):
        lanes = first + tl.arange(0, DEPTH)[None, :]
        query = _load_queries(queries, live, lanes, key_scales, DIM)
        key = tl.load(keys + lanes, stored & (lanes < DIM), 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """An online softmax takes in `scores` [n, m].

    Returns their weights, what earlier sums are to be multiplied by, and the new top and total.
    """
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    decay = tl.exp2(top - new_top)
    return weights, decay[:, None], new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def _dealt_before(position: tl.tensor, SEGMENT: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    in_ours = position % (SEGMENT * SPLITS) - tl.program_id(2) * SEGMENT
    return position // (SEGMENT * SPLITS) * SEGMENT + tl.minimum(tl.maximum(in_ours, 0), SEGMENT)


@triton.jit
def dealt_range(
    start: tl.tensor,
    stop: tl.tensor,
    BLOCK: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """This program's share where the splits take segments in turn, counted in its own positions."""
    begin = _dealt_before(start - start % BLOCK, SEGMENT, SPLITS)
    return begin, _dealt_before(stop, SEGMENT, SPLITS)


@triton.jit
def listed_range(
    chosen: tl.tensor, start: tl.tensor, stop: tl.tensor, CHOSEN: tl.constexpr
) -> tl.tensor:
    """Whether a row's tokens are those listed at `chosen`; then the range to go through."""
    listed = tl.load(chosen) != EVERY_TOKEN
    return listed, tl.where(listed, 0, start), tl.where(listed, CHOSEN, stop)


@triton.jit
def attend_range(
    queries: tl.tensor,
    live: tl.tensor,
    own: tl.tensor,
    lasts: tl.tensor,
    bias: tl.tensor,
    bias_from: tl.tensor,
    chosen: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FAR: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr = 0,
    SPLITS: tl.constexpr = 1,
) -> tl.tensor:
    """The queries at `queries` [n, 1] attend to the positions from `start` to `stop`.

    With their `own` positions [n], each sees only from its window's start to its entry in `lasts`.
    `bias` points at their bias for a distance of 0, which is counted `bias_from` their positions.
    If they are `listed`, the range is one of entries at `chosen`. With a SEGMENT, only the
    program's `dealt_range` of it is read. Returns the weighted mean of the values, and the lse:
    very small for an empty range.
    """
    lanes = tl.arange(0, LANES)[None, :]
    if scales is not None:
        scales += kv_head * DIM
    query = _load_queries(queries, live, lanes, scales, DIM)
    top = tl.full([query.shape[0]], LOWEST, tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    begin = start
    end = stop
    if SEGMENT:
        begin, end = dealt_range(start, stop, BLOCK, SEGMENT, SPLITS)
    for turn in range(begin, end, BLOCK):
        first = turn
        if SEGMENT:
            first = (turn // SEGMENT * SPLITS + tl.program_id(2)) * SEGMENT + turn % SEGMENT
        seen = first + tl.arange(0, BLOCK)
        inside = seen < stop
        if SEGMENT:
            inside &= seen >= start
        at = seen if chosen is None else tl.load(chosen + seen, listed & inside, seen)
        starts = token_starts(pages, at, inside, kv_head, KV_HEADS, PAGE, DIM)[:, None]
        stored = inside[:, None]
        if DEPTH:
            scores = scores_in_pieces(queries, live, key_pool + starts, stored, scales, DIM, DEPTH)
        else:
            key = tl.load(key_pool + starts + lanes, stored & (lanes < DIM), 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key))
        if SOFT_CAP != 0:  # tanh(x) = 2 * sigmoid(2 * x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if bias is not None:
            distances = tl.minimum(tl.maximum(seen[None, :] - bias_from, -FAR), FAR)
            scores += tl.load(bias + distances, live, 0.0) * LOG2_E
        if own is None:
            visible = inside[None, :]
        else:  # Columns are constants, so they take fewer registers than positions would.
            columns = tl.arange(0, BLOCK)[None, :]
            visible = columns <= (lasts - first)[:, None]
            if WINDOW:
                visible &= columns >= (first_visible(own, WINDOW, CHUNKED) - first)[:, None]
            if SEGMENT:
                visible &= columns >= start - first
        scores = tl.where(visible, scores, float("-inf"))
        weights, decay, top, total = softmax_step(scores, top, total)
        value = tl.load(value_pool + starts + lanes, stored & (lanes < DIM), 0.0).to(query.dtype)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay, input_precision="ieee")
    total = tl.maximum(total, LEAST_TOTAL)
    if scales is not None:
        mixed *= tl.load(scales + KV_HEADS * DIM + lanes, lanes < DIM, 0.0)
    return mixed / total[:, None], top + tl.log2(total)


@triton.jit
def attend_tiles(
    queries: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    bias: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FAR: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One head of ROWS of a tile's rows. The grid's last axis cuts up taller tiles."""
    # A prompt's last tiles have the longest contexts, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    skipped = tl.program_id(2) * ROWS
    count = tl.minimum(tl.load(tiles + 2 * tile + 1).to(tl.int32) - skipped, ROWS)
    if count <= 0:
        return
    first = tl.load(tiles + 2 * tile) + skipped
    position = tl.load(positions + first).to(tl.int32)
    rows = tl.arange(0, ROWS)
    live = (rows < count)[:, None]
    starts = (((first + rows) * HEADS + head) * DIM)[:, None]
    own = position + rows
    start, _ = seen_range(first, position, firsts, stops, WINDOW, CHUNKED)
    _, stop = seen_range(first + count - 1, position + count - 1, firsts, stops, WINDOW, CHUNKED)
    lasts = own
    if stops is not None:
        lasts = tl.load(stops + first + rows, rows < count, 0).to(tl.int32) - 1
    if bias is not None:
        bias += head * (2 * FAR + 1) + FAR
    pages = table + tl.load(slots + first) * TABLE
    mixed, lse = attend_range(
        queries + starts, live, own, lasts, bias, own[:, None], None, None, start, stop, scale,
        key_pool, value_pool, scales, pages, head // (HEADS // KV_HEADS),
        WINDOW, CHUNKED, SOFT_CAP, FAR, PAGE, KV_HEADS, DIM, LANES, BLOCK, DEPTH,
    )  # fmt: skip
    if sinks is not None:
        mixed /= 1 + tl.exp2(tl.load(sinks + head) * LOG2_E - lse)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(out + starts + lanes, mixed, live & (lanes < DIM))


@triton.jit
def attend_singles(
    queries: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    scale: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    bias: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FAR: tl.constexpr,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TEAM: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Up to TEAM of one row's heads that share a KV head, over one share of the row's window.

    partials: [shares, HEADS, DIM]; lses: [shares, HEADS];
    chosen: [singles, KV_HEADS, CHOSEN], or None
    """
    row, single = shared_row(shares)
    if row < 0:
        return
    kv_head = tl.program_id(1) % KV_HEADS
    members = tl.program_id(1) // KV_HEADS * TEAM + tl.arange(0, TEAM)
    heads = kv_head * (HEADS // KV_HEADS) + members
    live = members < HEADS // KV_HEADS
    position = tl.load(positions + row).to(tl.int32)
    start, stop = seen_range(row, position, firsts, stops, WINDOW, CHUNKED)
    head_bias = None if bias is None else bias + (heads * (2 * FAR + 1) + FAR)[:, None]
    listed = None
    if chosen is not None:
        chosen += (single * KV_HEADS + kv_head) * CHOSEN
        listed, start, stop = listed_range(chosen, start, stop, CHOSEN)
    start, stop = shared_range(shares, start, stop, BLOCK)
    starts = ((row * HEADS + heads) * DIM)[:, None]
    pages = table + tl.load(slots + row) * TABLE
    mixed, lse = attend_range(
        queries + starts, live[:, None], None, None, head_bias, position, chosen, listed,
        start, stop, scale, key_pool, value_pool, scales, pages, kv_head,
        WINDOW, CHUNKED, SOFT_CAP, FAR, PAGE, KV_HEADS, DIM, LANES, BLOCK, DEPTH,
    )  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * HEADS + heads
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(partials + (places * DIM)[:, None] + lanes, mixed, live[:, None] & (lanes < DIM))
    tl.store(lses + places, lse, live)
