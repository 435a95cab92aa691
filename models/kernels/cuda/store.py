"""Triton kernels that put keys and values in their pages.

key_pool, value_pool: [pages, KV_HEADS, PAGE, DIM]; table: [slots, TABLE];
scales: [2, KV_HEADS, DIM], or None. LANES is DIM rounded up to a power of two.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cuda.cards import lanes_for


def paging(batch: Batch, cache: int, scales: Tensor | None) -> dict[str, Any]:
    """The arguments by which a kernel finds each row's keys and values."""
    held = batch.caches[cache]
    key_pool, value_pool = held.pool.unbind()
    _, kv_heads, _, dim = key_pool.shape
    return {
        "key_pool": key_pool,
        "value_pool": value_pool,
        "scales": scales,
        "table": held.table,
        "slots": batch.slots,
        "positions": batch.positions,
        "TABLE": held.table.shape[1],
        "PAGE": PAGE_SIZE,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "LANES": lanes_for(dim),
    }


def vector_paging(batch: Batch, cache: int) -> dict[str, Any]:
    """The same for a pool of one part."""
    held = batch.caches[cache]
    return {
        "pool": held.pool[0],
        "table": held.table,
        "slots": batch.slots,
        "positions": batch.positions,
        "TABLE": held.table.shape[1],
        "PAGE": PAGE_SIZE,
        "DIM": held.pool.shape[4],
    }


@triton.jit
def token_starts(
    pages: tl.tensor,
    positions: tl.tensor,
    stored: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Where in a pool one head of these positions begins. `pages` is a slot's row of the table."""
    page = tl.load(pages + positions // PAGE, stored, 0).to(tl.int64)
    return ((page * heads + head) * PAGE + positions % PAGE) * DIM


@triton.jit
def store_saturated(target: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """An fp8 has no room for outliers, which must not become infinities."""
    if target.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32), -448.0, 448.0)
    elif target.dtype.element_ty == tl.float8e5:
        x = tl.clamp(x.to(tl.float32), -57344.0, 57344.0)
    tl.store(target, x.to(target.dtype.element_ty), mask)


@triton.jit
def _store_head(
    key: tl.tensor,
    value: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """key, value: [1, LANES] in fp32; pages: the sequence's row of the table."""
    lanes = tl.arange(0, key.shape[1])[None, :]
    inside = lanes < DIM
    if scales is not None:
        key /= tl.load(scales + kv_head * DIM + lanes, inside, 1.0)
        value /= tl.load(scales + (KV_HEADS + kv_head) * DIM + lanes, inside, 1.0)
    offsets = token_starts(pages, position, True, kv_head, KV_HEADS, PAGE, DIM) + lanes
    store_saturated(key_pool + offsets, key, inside)
    store_saturated(value_pool + offsets, value, inside)


@triton.jit
def store(
    keys: tl.tensor,
    values: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One head of one row. keys, values: [rows, KV_HEADS, DIM]"""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    lanes = tl.arange(0, LANES)[None, :]
    offsets = (row * KV_HEADS + kv_head) * DIM + lanes
    key = tl.load(keys + offsets, lanes < DIM, 0.0).to(tl.float32)
    value = tl.load(values + offsets, lanes < DIM, 0.0).to(tl.float32)
    pages = table + tl.load(slots + row) * TABLE
    position = tl.load(positions + row)
    _store_head(
        key, value, key_pool, value_pool, scales, pages, position, kv_head, PAGE, KV_HEADS, DIM
    )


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
    inside = lanes < DIM
    partners = (lanes + DIM // 2) % DIM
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
    rope_positions: tl.tensor,
    queries: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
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
    """One row's key, value and queries for one KV head, the queries TEAM at a time.

    qkv: [rows, HEADS + 2 * KV_HEADS, DIM]; queries: [rows, HEADS, DIM]
    """
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    source = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
    angles = cos_sin + tl.load(rope_positions + row) * DIM
    lanes = tl.arange(0, LANES)[None, :]
    inside = lanes < DIM

    one = tl.arange(0, 1)[:, None]
    key_start = source + (HEADS + kv_head + one) * DIM
    key = _rotated(key_start, one == 0, angles, norms, eps, 1, DIM, LANES)
    value = tl.load(key_start + KV_HEADS * DIM + lanes, inside, 0.0).to(tl.float32)

    for first in range(0, HEADS // KV_HEADS, TEAM):
        members = first + tl.arange(0, TEAM)[:, None]
        heads = kv_head * (HEADS // KV_HEADS) + members
        live = members < HEADS // KV_HEADS
        rotated = _rotated(source + heads * DIM, live, angles, norms, eps, 0, DIM, LANES)
        tl.store(queries + (row * HEADS + heads) * DIM + lanes, rotated, live & inside)

    pages = table + tl.load(slots + row) * TABLE
    position = tl.load(positions + row)
    _store_head(
        key, value, key_pool, value_pool, scales, pages, position, kv_head, PAGE, KV_HEADS, DIM
    )


@triton.jit
def store_vectors(
    vectors: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One head of one row, in a pool of one part: a latent, or a label."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    lanes = tl.arange(0, LANES)
    inside = lanes < DIM
    position = tl.load(positions + row)
    pages = table + tl.load(slots + row) * TABLE
    target = pool + token_starts(pages, position, True, head, heads, PAGE, DIM) + lanes
    store_saturated(target, tl.load(vectors + (row * heads + head) * DIM + lanes, inside), inside)
