"""The Triton kernel for latent attention. pool: [pages, PAGE, DIM]; queries: [rows, HEADS, DIM].

All heads read the same latents, so a row's heads fill the tile that its neighbours would elsewhere.
"""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.attention import (
    LEAST_TOTAL,
    LOWEST,
    listed_range,
    scores_in_pieces,
    softmax_step,
)
from hocket.models.kernels.cuda.shares import LOG2_E, shared_range, shared_row
from hocket.models.kernels.cuda.store import token_starts


@triton.jit
def attend_latents(
    queries: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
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
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """TEAM heads of one row, over one share of its context. LANES covers RANK, TAIL the rest.

    partials: [shares, HEADS, RANK]; lses: [shares, HEADS]; chosen: [rows, 1, CHOSEN], or None
    """
    row, _ = shared_row(shares)
    if row < 0:
        return
    heads = tl.program_id(1) * TEAM + tl.arange(0, TEAM)
    live = (heads < HEADS)[:, None]
    start = 0
    stop = tl.load(positions + row).to(tl.int32) + 1
    if chosen is not None:
        chosen += row * CHOSEN
        listed, start, stop = listed_range(chosen, start, stop, CHOSEN)
    start, stop = shared_range(shares, start, stop, BLOCK)
    pages = table + tl.load(slots + row) * TABLE
    lanes = tl.arange(0, LANES)[None, :]
    tail = RANK + tl.arange(0, TAIL)[None, :]
    source = queries + ((row * HEADS + heads) * DIM)[:, None]
    query = tl.load(source + lanes, live & (lanes < RANK), 0.0)
    rotated = tl.load(source + tail, live & (tail < DIM), 0.0)
    top = tl.full([TEAM], LOWEST, tl.float32)
    total = tl.zeros([TEAM], tl.float32)
    mixed = tl.zeros([TEAM, LANES], tl.float32)
    for first in range(start, stop, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        at = seen if chosen is None else tl.load(chosen + seen, listed & (seen < stop), seen)
        latents = pool + token_starts(pages, at, seen < stop, 0, 1, PAGE, DIM)[:, None]
        stored = (seen < stop)[:, None]
        value = tl.load(latents + lanes, stored & (lanes < RANK), 0.0).to(query.dtype)
        if DEPTH:
            scores = scores_in_pieces(source, live, latents, stored, None, DIM, DEPTH)
        else:
            key = tl.load(latents + tail, stored & (tail < DIM), 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(value), tl.dot(rotated, tl.trans(key)))
        scores = tl.where((seen < stop)[None, :], scores * (scale * LOG2_E), float("-inf"))
        weights, decay, top, total = softmax_step(scores, top, total)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay, input_precision="ieee")
    total = tl.maximum(total, LEAST_TOTAL)
    places = tl.program_id(0).to(tl.int64) * HEADS + heads
    target = partials + (places * RANK)[:, None] + lanes
    tl.store(target, mixed / total[:, None], live & (lanes < RANK))
    tl.store(lses + places, top + tl.log2(total), heads < HEADS)
