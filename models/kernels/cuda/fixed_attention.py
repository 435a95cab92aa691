"""Attention in which a row gets the same bits as a single, and anywhere in any tile.

One compiled kernel serves both: a single is a tile of one row. Blocks of keys begin at multiples of
their size, and segments of blocks are dealt out to a fixed count of splits, so a key's position
alone decides where it enters the sums. A block that a row cannot see changes none of that row's.

A program's rows are (row, head) pairs of one KV head, so that a single's heads share its reading.
runs: a step's singles if `height` is 1, else its tiles;
partials: [runs, height, HEADS, SPLITS, DIM]; lses: [runs, height, HEADS, SPLITS]
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.kernels.cuda.attention import (
    LEAST_TOTAL,
    LOWEST,
    attend_range,
    dealt_range,
    seen_range,
)
from hocket.models.kernels.cuda.cards import rounding
from hocket.models.kernels.cuda.shares import LOG2_E

SPLITS = 8  # One stream's context is shared out, and a prompt's rows pay for each split they reach.
_SEGMENT = 512  # positions
_PARTIAL_BYTES = 128 << 20  # that exist at one time
_MERGED_VALUES = 2048  # of one program


def most_at_once(values: int) -> int:
    """Of rows or tiles with so many partial results. A multiple of 8 keeps slices aligned."""
    return 8 * max(1, _PARTIAL_BYTES // (8 * values * 4))


def attend_fixed(
    queries: Tensor,
    out: Tensor,
    runs: Tensor,
    height: int,
    sinks: Tensor | None,
    arguments: dict[str, Any],
) -> None:
    """Fill the rows of `out` that `runs` has. `arguments` are the rest of `attend_pairs`'s."""
    _, heads, dim = queries.shape
    shape = {name: arguments[name] for name in ("HEADS", "KV_HEADS", "DIM", "LANES")}
    common = rounding(batch_invariant=True) | {"SPLITS": SPLITS}
    kv_heads = shape["KV_HEADS"]
    pairs = height * heads // kv_heads
    merged = _MERGED_VALUES // shape["LANES"]
    at_once = most_at_once(height * heads * SPLITS * dim)
    lses = out.new_empty(min(len(runs), at_once), height, heads, SPLITS, dtype=torch.float32)
    partials = lses.new_empty(*lses.shape, dim)
    for first in range(0, len(runs), at_once):
        ours = runs[first : first + at_once]
        attend_pairs[(len(ours), kv_heads * triton.cdiv(pairs, arguments["ROWS"]), SPLITS)](
            queries, partials, lses, ours, height, SEGMENT=_SEGMENT, **common, **arguments
        )
        merge_pairs[(len(ours), kv_heads * triton.cdiv(pairs, merged))](
            partials, lses, ours, height, sinks, out, ROWS=merged, **common, **shape
        )


@triton.jit
def _pairs(
    runs: tl.tensor,
    height: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The run's first row and length, and for this program's pairs, their rows in it and heads."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    is_tile = height > 1
    runs += tl.program_id(0) * tl.where(is_tile, 2, 1)
    first = tl.load(runs)
    count = tl.where(first < 0, 0, tl.load(runs + 1, is_tile, 1).to(tl.int32))
    pairs = tl.program_id(1) // KV_HEADS * ROWS + tl.arange(0, ROWS)
    heads = tl.program_id(1) % KV_HEADS * GROUP + pairs % GROUP
    return first, count, pairs // GROUP, heads


@triton.jit(do_not_specialize=["height"])
def attend_pairs(
    queries: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """ROWS of a run's pairs, over one split. If that is empty, it writes only lses of -inf."""
    first, count, rows, heads = _pairs(runs, height, HEADS, KV_HEADS, ROWS)
    live = rows < count
    low = tl.min(rows)
    high = tl.minimum(tl.max(rows), count - 1)
    if low > high:
        return
    position = tl.load(positions + first).to(tl.int32)
    start, _ = seen_range(first + low, position + low, firsts, stops, WINDOW, CHUNKED)
    _, stop = seen_range(first + high, position + high, firsts, stops, WINDOW, CHUNKED)
    places = ((tl.program_id(0) * height + rows) * HEADS + heads) * SPLITS + tl.program_id(2)
    begin, end = dealt_range(start, stop, BLOCK, SEGMENT, SPLITS)
    if begin >= end:
        tl.store(lses + places, float("-inf"), live)
        return
    own = position + rows
    lasts = own
    if stops is not None:
        lasts = tl.load(stops + first + rows, live, 0).to(tl.int32) - 1
    head_bias = None if bias is None else bias + (heads * (2 * FAR + 1) + FAR)[:, None]
    starts = queries + first * HEADS * DIM + ((rows * HEADS + heads) * DIM)[:, None]
    pages = table + tl.load(slots + first) * TABLE
    mixed, lse = attend_range(
        starts, live[:, None], own, lasts, head_bias, own[:, None], None, None, start, stop, scale,
        key_pool, value_pool, scales, pages, tl.program_id(1) % KV_HEADS,
        WINDOW, CHUNKED, SOFT_CAP, FAR, PAGE, KV_HEADS, DIM, LANES, BLOCK, DEPTH, SEGMENT, SPLITS,
    )  # fmt: skip
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(partials + (places * DIM)[:, None] + lanes, mixed, live[:, None] & (lanes < DIM))
    tl.store(lses + places, lse, live)


@triton.jit(do_not_specialize=["height"])
def merge_pairs(
    partials: tl.tensor,
    lses: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The splits of ROWS of a run's pairs, one after another. An empty one adds exact zeros."""
    first, count, rows, heads = _pairs(runs, height, HEADS, KV_HEADS, ROWS)
    if tl.min(rows) >= count:
        return
    rows = rows[:, None]
    heads = heads[:, None]
    live = rows < count
    places = ((tl.program_id(0) * height + rows) * HEADS + heads) * SPLITS
    lanes = tl.arange(0, LANES)[None, :]
    top = tl.full([ROWS, 1], LOWEST, tl.float32)
    for split in tl.static_range(SPLITS):
        top = tl.maximum(top, tl.load(lses + places + split, live, float("-inf")))
    total = tl.zeros([ROWS, 1], tl.float32)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - top)
    mixed = tl.zeros([ROWS, LANES], tl.float32)
    for split in range(SPLITS):
        lse = tl.load(lses + places + split, live, float("-inf"))
        is_written = (lse != float("-inf")) & (lanes < DIM)
        weight = tl.exp2(lse - top)
        total += weight
        mixed += weight * tl.load(partials + (places + split) * DIM + lanes, is_written, 0.0)
    target = out + ((first + rows) * HEADS + heads) * DIM + lanes
    tl.store(target, mixed / tl.maximum(total, LEAST_TOTAL), live & (lanes < DIM))
