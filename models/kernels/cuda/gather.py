"""Copies keys and values, or latents, out of their pages and into rows, for torch's attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.batch import Cache
from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cuda.cards import lanes_for
from hocket.models.kernels.cuda.flash_plan import COPY_TOKENS, Call
from hocket.models.kernels.cuda.store import token_starts

_COPIED_VALUES = 4096  # by one program at a time


def gather(held: Cache, scales: Tensor | None, dtype: torch.dtype, call: Call) -> list[Tensor]:
    """Each part of the pool, [call.keys, heads, dim], as it was before it was stored."""
    pools = held.pool.unbind()
    _, heads, _, dim = pools[0].shape
    parts = [pool.new_empty(call.keys, heads, dim, dtype=dtype) for pool in pools]
    has_values = len(pools) > 1
    gather_pages[(len(call.copies), heads)](
        call.copies,
        keys=parts[0],
        values=parts[1] if has_values else None,
        key_pool=pools[0],
        value_pool=pools[1] if has_values else None,
        scales=scales,
        table=held.table,
        TABLE=held.table.shape[1],
        PAGE=PAGE_SIZE,
        KV_HEADS=heads,
        DIM=dim,
        LANES=lanes_for(dim),
        BLOCK=min(_COPIED_VALUES // lanes_for(dim), COPY_TOKENS),
    )
    return parts


@triton.jit
def gather_pages(
    copies: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    TABLE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head of one of `Call.copies`, from pools as `store` has them. `values` may be None."""
    copies += 4 * tl.program_id(0)
    kv_head = tl.program_id(1)
    pages = table + tl.load(copies).to(tl.int64) * TABLE
    position = tl.load(copies + 1)
    count = tl.load(copies + 2)
    place = tl.load(copies + 3).to(tl.int64)
    lanes = tl.arange(0, LANES)[None, :]
    for first in range(0, count, BLOCK):
        tokens = first + tl.arange(0, BLOCK)[:, None]
        stored = tokens < count
        at = position + tokens
        source = token_starts(pages, at, stored, kv_head, KV_HEADS, PAGE, DIM) + lanes
        target = ((place + tokens) * KV_HEADS + kv_head) * DIM + lanes
        inside = stored & (lanes < DIM)
        _copy(key_pool + source, keys + target, inside, scales, kv_head, lanes, DIM)
        if values is not None:
            row = KV_HEADS + kv_head
            _copy(value_pool + source, values + target, inside, scales, row, lanes, DIM)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    lanes: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Times that `row` of `scales`, if there are any."""
    x = tl.load(source, inside, 0.0).to(tl.float32)
    if scales is not None:
        x *= tl.load(scales + row * DIM + lanes, lanes < DIM, 0.0)
    tl.store(target, x, inside)
