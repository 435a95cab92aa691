"""Triton kernels for paged attention over a mixed batch.

keys, values: [pages, KV_HEADS, PAGE, DIM]; table: [slots, TABLE]; queries, out: [rows, HEADS, DIM].
scales: [2, KV_HEADS, DIM], or None.
LANES is DIM rounded up to a power of two. Lengths come from `positions`, on the device.
"""

import triton
import triton.language as tl


@triton.jit
def store_kv(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """An fp8 has no room for outliers, which must not become infinities."""
    if at.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32), -448.0, 448.0)
    elif at.dtype.element_ty == tl.float8e5:
        x = tl.clamp(x.to(tl.float32), -57344.0, 57344.0)
    tl.store(at, x.to(at.dtype.element_ty), mask)


@triton.jit
def _rotated(
    starts: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    norms: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Load the heads at `starts` [n, 1], apply row NORM of `norms` if any, and rotate."""
    lanes = tl.arange(0, LANES)[None, :]
    inside, partners = lanes < DIM, (lanes + DIM // 2) % DIM
    own = tl.load(starts + lanes, live & inside, 0.0).to(tl.float32)
    other = tl.load(starts + partners, live & inside, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own *= scale * tl.load(norms + NORM * DIM + lanes, inside, 0.0).to(tl.float32)
        other *= scale * tl.load(norms + NORM * DIM + partners).to(tl.float32)
    cos = tl.load(angles + lanes % (DIM // 2))
    sin = tl.load(angles + lanes % (DIM // 2) + DIM // 2)
    return own * cos + other * tl.where(lanes < DIM // 2, -sin, sin)


@triton.jit
def rotate_store(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    norms: tl.tensor,
    eps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TEAM: tl.constexpr,
) -> None:
    """One row's key, value and queries for one KV head, the queries TEAM at a time."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    source, angles = qkv + row * (HEADS + 2 * KV_HEADS) * DIM, cos_sin + position * DIM
    lanes = tl.arange(0, LANES)[None, :]
    inside = lanes < DIM

    one = tl.arange(0, 1)[:, None]
    key_start = source + (HEADS + kv_head + one) * DIM
    key = _rotated(key_start, one == 0, angles, norms, eps, 1, DIM, LANES)
    value = tl.load(key_start + KV_HEADS * DIM + lanes, inside, 0.0).to(tl.float32)
    if scales is not None:
        key_scale = tl.load(scales + kv_head * DIM + lanes, inside, 1.0)
        key /= key_scale
        value /= tl.load(scales + (KV_HEADS + kv_head) * DIM + lanes, inside, 1.0)

    for first in range(0, HEADS // KV_HEADS, TEAM):
        members = first + tl.arange(0, TEAM)[:, None]
        heads, live = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
        rotated = _rotated(source + heads * DIM, live, angles, norms, eps, 0, DIM, LANES)
        if scales is not None:
            rotated *= key_scale
        tl.store(queries + (row * HEADS + heads) * DIM + lanes, rotated, live & inside)

    page = tl.load(table + tl.load(slots + row) * TABLE + position // PAGE).to(tl.int64)
    at = ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM + lanes
    store_kv(keys + at, key, inside)
    store_kv(values + at, value, inside)


@triton.jit
def scores_in_pieces(
    queries: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    stored: tl.tensor,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[n, m], of the queries that start at `queries` [n, 1] and the keys at `keys` [m, 1]."""
    scores = tl.zeros([queries.shape[0], keys.shape[0]], tl.float32)
    for first in tl.range(0, DIM, DEPTH, loop_unroll_factor=1):
        lanes = first + tl.arange(0, DEPTH)[None, :]
        query = tl.load(queries + lanes, live & (lanes < DIM), 0.0)
        key = tl.load(keys + lanes, stored & (lanes < DIM), 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit
def _attend(
    queries: tl.tensor,
    live: tl.tensor,
    limits: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Online softmax of the queries at `queries` [n, 1] over start..end, each row to its limit.

    Returns the weighted values, and log2 of the weights' sum: very small for an empty range.
    """
    lanes = tl.arange(0, LANES)[None, :]
    query = tl.load(queries + lanes, live & (lanes < DIM), 0.0)
    top = tl.full([query.shape[0]], -1e30, tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        page = tl.load(pages + at // PAGE, at < end, 0).to(tl.int64)
        starts = (((page * KV_HEADS + kv_head) * PAGE + at % PAGE) * DIM)[:, None]
        stored = (at < end)[:, None] & (lanes < DIM)
        if DEPTH:
            scores = scores_in_pieces(queries, live, keys + starts, (at < end)[:, None], DIM, DEPTH)
        else:
            key = tl.load(keys + starts + lanes, stored, 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key))
        scores *= 1.442695041 / DIM**0.5
        scores = tl.where(at[None, :] <= limits[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        value = tl.load(values + starts + lanes, stored, 0.0).to(query.dtype)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee"
        )
        top, total = new_top, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)
    if scales is not None:
        mixed *= tl.load(scales + (KV_HEADS + kv_head) * DIM + lanes, lanes < DIM, 0.0)
    return mixed / total[:, None], top + tl.log2(total)


@triton.jit
def attend_tiles(
    queries: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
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
    """One head of up to ROWS consecutive rows of one sequence."""
    # A prompt's last tiles have the longest contexts, so they start first.
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    position = tl.load(positions + first).to(tl.int32)
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
    at = (((first + rows) * HEADS + head) * DIM)[:, None]
    live = (rows < count)[:, None]
    mixed, _ = _attend(
        queries + at, live, position + rows, 0, position + count,
        keys, values, scales, table + tl.load(slots + first) * TABLE, head // (HEADS // KV_HEADS),
        PAGE, KV_HEADS, DIM, LANES, BLOCK, DEPTH,
    )  # fmt: skip
    tl.store(out + at + lanes, mixed, live & (lanes < DIM))


@triton.jit
def attend_singles(
    queries: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    singles: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TEAM: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Up to TEAM of one row's heads that share a KV head, over one split of the row's context."""
    single, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    kv_head = tl.program_id(1) % KV_HEADS
    row, splits = tl.load(singles + single), tl.num_programs(2)
    length = tl.load(positions + row).to(tl.int32) + 1
    span = tl.cdiv(length, splits * BLOCK) * BLOCK
    end = tl.minimum((split + 1) * span, length)
    members = tl.program_id(1) // KV_HEADS * TEAM + tl.arange(0, TEAM)
    lanes = tl.arange(0, LANES)[None, :]
    heads, live = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
    inside = live[:, None] & (lanes < DIM)
    starts = queries + ((row * HEADS + heads) * DIM)[:, None]
    mixed, mass = _attend(
        starts, live[:, None], tl.zeros([TEAM], tl.int32) + end - 1, split * span, end,
        keys, values, scales, table + tl.load(slots + row) * TABLE, kv_head,
        PAGE, KV_HEADS, DIM, LANES, BLOCK, DEPTH,
    )  # fmt: skip
    at = (single * HEADS + heads) * splits + split
    tl.store(partials + (at * DIM)[:, None] + lanes, mixed, inside)
    tl.store(masses + at, mass, live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials: tl.tensor,
    masses: tl.tensor,
    singles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    single, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    each, lanes = tl.arange(0, MAX_SPLITS), tl.arange(0, LANES)
    at, used = (single * heads + head) * splits + each, each < splits
    mass = tl.load(masses + at, used, float("-inf"))
    weights = tl.exp2(mass - tl.max(mass))
    parts = tl.load(partials + (at * DIM)[:, None] + lanes, used[:, None] & (lanes < DIM), 0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (tl.load(singles + single) * heads + head) * DIM + lanes, mixed, lanes < DIM)
