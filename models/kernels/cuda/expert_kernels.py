"""Triton kernels for the experts' products, with their activation and their weighted sum.

Either of those can end a product or run by itself, through one function and from the same rounded
values, so the bits are the same. Nothing is written for a pair whose expert is not held.
"""

import math

import triton
import triton.language as tl

from hocket.models.kernels.cuda.arrivals import is_last_to_arrive, join_splits
from hocket.models.kernels.cuda.packed_kernels import packed_sums

_UNLIMITED = tl.constexpr(math.inf)


@triton.jit
def _sorted_pairs(
    order: tl.tensor, bounds: tl.tensor, tile: tl.tensor, COUNT: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its pairs [ROWS], and which are real. A spare tile has expert >= COUNT."""
    experts = tl.arange(0, triton.next_power_of_2(COUNT))
    starts = tl.load(bounds + experts, experts < COUNT, 0).to(tl.int32)
    ends = tl.load(bounds + experts + 1, experts < COUNT, 0).to(tl.int32)
    tiles = tl.cdiv(ends - starts, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    earlier = tl.sum(tl.where(is_earlier, tiles, 0))
    first = tl.load(bounds + expert, expert < COUNT, 0).to(tl.int32) + (tile - earlier) * ROWS
    places = first + tl.arange(0, ROWS)
    live = places < tl.load(bounds + expert + 1, expert < COUNT, 0).to(tl.int32)
    return expert.to(tl.int64), tl.load(order + places, live, 0).to(tl.int32), live


@triton.jit
def _dense_sums(
    weight: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """As `packed_sums`, over all the inputs in one chain."""
    depth = tl.arange(0, DEPTH)
    left = weight + (outputs * INPUTS)[:, None] + depth[None, :]
    right = starts[None, :] + depth[:, None]
    total = tl.zeros([outputs.shape[0], starts.shape[0]], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        in_row = (first + depth < INPUTS) | (INPUTS % DEPTH == 0)
        weights = tl.load(left + first, in_row[None, :], 0.0)
        given = tl.load(right + first, live[None, :] & in_row[:, None], 0.0)
        total = tl.dot(weights, given, total, input_precision="ieee")
    return total


@triton.jit
def _gates_and_ups(places: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The outputs that lie at these `places`, once each gate is followed by its up."""
    return places if ACTIVATION.interleaved else places // 2 + places % 2 * WIDTH


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit < _UNLIMITED:  # A NaN stays one.
        gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
        up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, up)
        up = tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up)
    slope = ACTIVATION.linear + ACTIVATION.cubic * gate * gate
    return gate * tl.sigmoid(gate * slope) * (up + ACTIVATION.offset)


@triton.jit
def _squared_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def _add_pairs(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """These `columns` of one row's weighted sum, in the order of its pairs."""
    inside = columns < OUTPUTS
    total = tl.zeros(columns.shape, tl.float32)
    for turn in tl.static_range(TOP_K):
        pair = row * TOP_K + turn
        expert = tl.load(chosen + pair) - first
        is_held = (expert >= 0) & (expert < COUNT)
        share = tl.where(is_held, tl.load(shares + pair).to(tl.float32), 0.0)
        source = results + pair * OUTPUTS + columns
        total += share * tl.load(source, inside & is_held, 0.0, cache_modifier=".cg").to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, total, inside)


@triton.jit(do_not_specialize=["fan", "first"], do_not_specialize_on_alignment=["bounds"])
def grouped_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor,
    mixed: tl.tensor,
    partials: tl.tensor,
    fan: tl.tensor,
    first: tl.tensor,
    split_arrivals: tl.tensor,
    pair_arrivals: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    LAYOUT: tl.constexpr,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """SIDE outputs for up to ROWS pairs of one of COUNT experts, over one split of the inputs.

    `weight` is [COUNT, OUTPUTS, INPUTS], or codes in a LAYOUT. Its experts begin at the `first`.
    With no `order` a tile is one pair, and `shares` have a row's last program fill `mixed`.
    A tile's sides are neighbours in the grid, so they find its rows in the cache.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    SIDES: tl.constexpr = (OUTPUTS + SIDE - 1) // SIDE
    tile = tl.program_id(0) // SIDES
    side = tl.program_id(0) % SIDES
    if order is None:
        expert = tl.load(chosen + tile) - first
        pairs = tl.zeros([ROWS], tl.int32) + tile
        live = tl.arange(0, ROWS) == 0
    else:
        expert, pairs, live = _sorted_pairs(order, bounds, tile, COUNT, ROWS)
    places = side * SIDE + tl.arange(0, SIDE)
    is_whole = tl.program_id(2) == 0
    if (expert >= 0) & (expert < COUNT):
        columns = places if OUTPUTS % SIDE == 0 else places % OUTPUTS
        if ACTIVATION is not None and ACTIVATION.gated:
            columns = _gates_and_ups(columns, ACTIVATION, OUTPUTS // 2)
        starts = x + (pairs // fan).to(tl.int64) * INPUTS
        if LAYOUT is None:
            total = _dense_sums(weight, expert * OUTPUTS + columns, starts, live, INPUTS, DEPTH)
        else:
            outputs = expert * (LAYOUT.held // COUNT) + columns
            total = packed_sums(
                weight, scales, zero_points, row_scales, outputs, starts, live, LAYOUT, DEPTH
            )
        if MAX_SPLITS > 1 and tl.num_programs(2) > 1:
            is_whole, total = join_splits(
                total, live[None, :], partials, split_arrivals, tl.program_id(0), MAX_SPLITS
            )
        if bias is not None:
            total += tl.load(bias + (first + expert) * OUTPUTS + columns).to(tl.float32)[:, None]
        _store(total.to(DTYPE), out, pairs, live & is_whole, side, ACTIVATION, OUTPUTS)
    if shares is not None:  # noqa: SIM102
        if is_whole:
            row = tile // TOP_K
            if is_last_to_arrive(pair_arrivals + row * SIDES + side, TOP_K):
                _add_pairs(out, chosen, shares, mixed, first, row, places, COUNT, OUTPUTS, TOP_K)


@triton.jit
def _store(
    values: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    side: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A tile's [SIDE, ROWS], activated."""
    IS_GATED: tl.constexpr = False if ACTIVATION is None else ACTIVATION.gated
    WIDTH: tl.constexpr = OUTPUTS // 2 if IS_GATED else OUTPUTS
    if IS_GATED:
        by_two = values.reshape(values.shape[0] // 2, 2, values.shape[1])
        gate, up = by_two.permute(0, 2, 1).split()
        result = _gated(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    elif ACTIVATION is not None:
        result = _squared_relu(values.to(tl.float32))
    else:
        result = values
    columns = (side * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    inside = (columns < WIDTH) & live[None, :]
    tl.store(out + pairs.to(tl.int64)[None, :] * WIDTH + columns, result, inside)


@triton.jit
def activate_pairs(
    x: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """BLOCK of one pair's WIDTH results."""
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if ACTIVATION.gated:
        gates = x + pair * 2 * WIDTH + (2 * columns if ACTIVATION.interleaved else columns)
        gate = tl.load(gates, inside, 0.0).to(tl.float32)
        up = tl.load(gates + (1 if ACTIVATION.interleaved else WIDTH), inside, 0.0).to(tl.float32)
        result = _gated(gate, up, ACTIVATION)
    else:
        result = _squared_relu(tl.load(x + pair * WIDTH + columns, inside, 0.0).to(tl.float32))
    tl.store(out + pair * WIDTH + columns, result, inside)


@triton.jit(do_not_specialize=["first"])
def combine_pairs(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _add_pairs(results, chosen, shares, out, first, row, columns, COUNT, OUTPUTS, TOP_K)
