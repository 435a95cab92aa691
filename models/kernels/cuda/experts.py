"""The Triton kernel that multiplies rows by their experts' matrices, in one launch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["fan"])
def grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    fan: tl.tensor,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """SIDE outputs for up to ROWS of one expert's pairs. `weight` is [COUNT, OUTPUTS, INPUTS]."""
    sides = tl.cdiv(OUTPUTS, SIDE)
    tile = tl.program_id(0) // sides
    columns = tl.program_id(0) % sides * SIDE + tl.arange(0, SIDE)
    experts = tl.arange(0, LANES)
    starts = tl.load(bounds + experts, experts < COUNT, 0)
    ends = tl.load(bounds + experts + 1, experts < COUNT, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int64))
    if expert < COUNT:
        earlier = tl.sum(tl.where(experts < expert, tiles, 0))
        places = tl.load(bounds + expert) + (tile - earlier) * ROWS + tl.arange(0, ROWS)
        live = places < tl.load(bounds + expert + 1)
        pairs = tl.load(order + places, live, 0)
        depth = tl.arange(0, DEPTH)
        left = x + (pairs // fan * INPUTS)[:, None] + depth[None, :]
        right = weight + ((expert * OUTPUTS + columns % OUTPUTS) * INPUTS)[None, :] + depth[:, None]
        total = tl.zeros([ROWS, SIDE], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            inside = first + depth < INPUTS
            rows = tl.load(left + first, live[:, None] & inside[None, :], 0.0)
            weights = tl.load(right + first, inside[:, None], 0.0)
            total = tl.dot(rows, weights, total, input_precision="ieee")
        target = out + (pairs * OUTPUTS)[:, None] + columns[None, :]
        tl.store(target, total, live[:, None] & (columns < OUTPUTS)[None, :])
