"""Triton kernels that read a packed matrix: its product with a few rows, and its rows."""

import triton
import triton.language as tl

from hocket.models.kernels.cuda.arrivals import join_splits
from hocket.models.kernels.cuda.unpack import unpack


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


@triton.jit(do_not_specialize=["rows"])
def packed_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """SIDE outputs for ROWS rows, over one split of the inputs."""
    ours = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = ours < rows
    outputs = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    starts = x + ours * LAYOUT.inputs
    total = packed_sums(
        codes, scales, zero_points, row_scales, outputs, starts, live, LAYOUT, DEPTH
    )
    is_whole = tl.num_programs(2) == 1
    if MAX_SPLITS > 1 and tl.num_programs(2) > 1:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        is_whole, total = join_splits(total, live[None, :], partials, arrivals, tile, MAX_SPLITS)
    columns = outputs[:, None]
    inside = columns < OUTPUTS
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + ours[None, :] * OUTPUTS + columns, total, is_whole & inside & live[None, :])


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
