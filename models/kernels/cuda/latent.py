"""Triton kernels for latent attention. pool: [pages, PAGE, DIM]; queries: [rows, HEADS, DIM].

All heads read the same latents, so a row's heads fill the tile that its neighbours would elsewhere.
"""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.attention import scores_in_pieces, store_kv


@triton.jit
def store_latents(
    latents: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    position, inside = tl.load(positions + row), lanes < DIM
    page = tl.load(table + tl.load(slots + row) * TABLE + position // PAGE).to(tl.int64)
    target = pool + (page * PAGE + position % PAGE) * DIM + lanes
    store_kv(target, tl.load(latents + row * DIM + lanes, inside), inside)


@triton.jit
def attend_latents(
    queries: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    scale: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    TAIL: tl.constexpr,
    TEAM: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """TEAM heads of one row, over one split of its context. LANES covers RANK, TAIL the rest."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    length = tl.load(positions + row).to(tl.int32) + 1
    span = tl.cdiv(length, splits * BLOCK) * BLOCK
    end, pages = tl.minimum((split + 1) * span, length), table + tl.load(slots + row) * TABLE
    heads = tl.program_id(1) * TEAM + tl.arange(0, TEAM)
    lanes, tail = tl.arange(0, LANES)[None, :], RANK + tl.arange(0, TAIL)[None, :]
    source, live = queries + ((row * HEADS + heads) * DIM)[:, None], (heads < HEADS)[:, None]
    query = tl.load(source + lanes, live & (lanes < RANK), 0.0)
    rotated = tl.load(source + tail, live & (tail < DIM), 0.0)
    top, total = tl.full([TEAM], -1e30, tl.float32), tl.zeros([TEAM], tl.float32)
    mixed = tl.zeros([TEAM, LANES], tl.float32)
    for first in range(split * span, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        page = tl.load(pages + at // PAGE, at < end, 0).to(tl.int64)
        where, stored = pool + ((page * PAGE + at % PAGE) * DIM)[:, None], (at < end)[:, None]
        value = tl.load(where + lanes, stored & (lanes < RANK), 0.0).to(query.dtype)
        if DEPTH:
            scores = scores_in_pieces(source, live, where, stored, DIM, DEPTH)
        else:
            key = tl.load(where + tail, stored & (tail < DIM), 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(value), tl.dot(rotated, tl.trans(key)))
        scores = tl.where((at < end)[None, :], scores * scale * 1.442695041, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee"
        )
        top, total = new_top, total * decay + tl.sum(weights, 1)
    total, place = tl.maximum(total, 1e-30), (row * HEADS + heads) * splits + split
    target = partials + (place * RANK)[:, None] + lanes
    tl.store(target, mixed / total[:, None], live & (lanes < RANK))
    tl.store(masses + place, top + tl.log2(total), heads < HEADS)
