"""Triton kernels that read a packed matrix: its product with a few rows, and its rows."""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.experts import find_pairs
from hocket.models.kernels.cuda.unpack import unpack


@triton.jit
def _join_splits(
    total: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program is the last of its tile's to finish, and if so, the sum of their totals.

    It adds them in a fixed order, so the result does not depend on which one is last.
    """
    splits = tl.num_programs(2)
    tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    SIDE: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    partials += tile * splits * ROWS * SIDE
    partials += tl.arange(0, ROWS)[None, :] * SIDE + tl.arange(0, SIDE)[:, None]
    tl.store(partials + tl.program_id(2) * ROWS * SIDE, total, live)
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(arrivals + tile, 0)  # for the next launch
        total = tl.zeros_like(total)
        for split in tl.static_range(MAX_SPLITS):
            theirs = partials + split * ROWS * SIDE
            total += tl.load(theirs, live & (split < splits), 0.0, cache_modifier=".cg")
    return is_last, total


@triton.jit
def packed_sums(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    outputs: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows] in fp32, over the split of the inputs that the grid's last axis gives.

    `starts` point to the rows. A tensor core takes its left operand, the weights, from registers.
    """
    INPUTS: tl.constexpr = LAYOUT.inputs
    DTYPE: tl.constexpr = starts.dtype.element_ty
    depth = tl.arange(0, DEPTH)[:, None]
    right = starts[None, :] + depth
    steps = tl.cdiv(INPUTS, DEPTH)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    total = tl.zeros([outputs.shape[0], starts.shape[0]], tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        weights = unpack(
            codes, scales, zero_points, row_scales, outputs, step, LAYOUT, DEPTH, DTYPE
        )
        in_row = (step * DEPTH + depth < INPUTS) | (INPUTS % DEPTH == 0)
        given = tl.load(right + step * DEPTH, live[None, :] & in_row, 0.0)
        total = tl.dot(weights, given, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows", "fan"])
def packed_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    fan: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    LAYOUT: tl.constexpr,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """SIDE outputs for ROWS rows, over one split of the inputs.

    With an `order`, the rows are pairs of one of COUNT experts.
    The weights are the left operand, which a tensor core takes from registers and wants tall.
    """
    INPUTS: tl.constexpr = LAYOUT.inputs
    DTYPE: tl.constexpr = out.dtype.element_ty
    if order is None:
        expert = 0
        pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live = pairs < rows
        sources = pairs
    else:
        expert, pairs, live = find_pairs(order, bounds, tl.program_id(0), COUNT, ROWS)
        sources = pairs // fan
    if expert < COUNT:
        columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
        outputs = expert * (LAYOUT.held // COUNT) + columns
        depth = tl.arange(0, DEPTH)[:, None]
        right = x + sources[None, :] * INPUTS + depth
        steps = tl.cdiv(INPUTS, DEPTH)
        split = tl.program_id(2)
        splits = tl.num_programs(2)
        total = tl.zeros([SIDE, ROWS], tl.float32)
        for step in range(steps * split // splits, steps * (split + 1) // splits):
            weights = unpack(
                codes, scales, zero_points, row_scales, outputs, step, LAYOUT, DEPTH, DTYPE
            )
            in_row = (step * DEPTH + depth < INPUTS) | (INPUTS % DEPTH == 0)
            given = tl.load(right + step * DEPTH, live[None, :] & in_row, 0.0)
            total = tl.dot(weights, given, total, input_precision="ieee")
        is_whole = splits == 1
        if splits > 1:
            is_whole, total = _join_splits(total, live[None, :], partials, arrivals, MAX_SPLITS)
        columns = columns[:, None]
        inside = columns < OUTPUTS
        if bias is not None:
            total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
        tl.store(out + pairs[None, :] * OUTPUTS + columns, total, is_whole & inside & live[None, :])


@triton.jit(do_not_specialize=["rows"])
def packed_rows(
    index: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    LAYOUT: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """DEPTH weights of SIDE rows. index: [rows]; out: [rows, INPUTS]"""
    INPUTS: tl.constexpr = LAYOUT.inputs
    DTYPE: tl.constexpr = out.dtype.element_ty
    places = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    live = places < rows
    outputs = tl.load(index + places, live, 0)
    step = tl.program_id(1)
    weights = unpack(codes, scales, zero_points, row_scales, outputs, step, LAYOUT, DEPTH, DTYPE)
    inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + places[:, None] * INPUTS + inputs, weights, live[:, None] & (inputs < INPUTS))
