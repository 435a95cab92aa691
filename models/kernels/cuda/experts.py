"""The Triton kernel that multiplies rows by their experts' matrices, in one launch."""

import triton
import triton.language as tl


def tiles_for(pairs: int, experts: int, rows: int) -> int:
    """The host cannot know the experts' shares, so it launches as many tiles as any could need."""
    return min(pairs, pairs // rows + experts)


@triton.jit
def find_pairs(
    order: tl.tensor, bounds: tl.tensor, tile: tl.tensor, COUNT: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its pairs [ROWS], and which are real. A spare tile has expert >= COUNT."""
    experts = tl.arange(0, triton.next_power_of_2(COUNT))
    starts = tl.load(bounds + experts, experts < COUNT, 0)
    ends = tl.load(bounds + experts + 1, experts < COUNT, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int64))
    earlier = tl.sum(tl.where(experts < expert, tiles, 0))
    first = tl.load(bounds + expert, expert < COUNT, 0) + (tile - earlier) * ROWS
    places = first + tl.arange(0, ROWS)
    live = places < tl.load(bounds + expert + 1, expert < COUNT, 0)
    return expert, tl.load(order + places, live, 0), live


@triton.jit(do_not_specialize=["fan"])
def grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    fan: tl.tensor,
    COUNT: tl.constexpr,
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
    expert, pairs, live = find_pairs(order, bounds, tile, COUNT, ROWS)
    if expert < COUNT:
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
