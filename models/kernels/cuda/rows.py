"""Triton kernels that work a row at a time: norm, activation and rope.

Sizes in capitals are fixed for a model, so each kernel compiles once.
"""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of one row of `x`; or of its sum with `residual`, which then holds that sum."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
        # A stage, or a span of layers, passes on only the rounded sum. Its norm must be the same.
        rounded = total.to(residual.dtype.element_ty)
        tl.store(residual + offsets, rounded, inside)
        total = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    gain = tl.load(weight + columns, inside).to(tl.float32)
    tl.store(out + offsets, total * scale * gain, inside)


@triton.jit
def gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    activated = x * tl.sigmoid(x * (LINEAR + CUBIC * x * x))
    tl.store(out + row * WIDTH + columns, activated * up, inside)


@triton.jit
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head of one row."""
    row = tl.program_id(0).to(tl.int64)
    head = (row * tl.num_programs(1) + tl.program_id(1)) * DIM
    channels = tl.arange(0, BLOCK)
    turns = channels < WIDTH
    low = channels < WIDTH // 2
    partners = tl.where(low, channels + WIDTH // 2, channels - WIDTH // 2)
    own = tl.load(x + head + channels, channels < DIM, 0.0).to(tl.float32)
    other = tl.load(x + head + partners, turns, 0.0).to(tl.float32)
    own *= tl.load(cos + row * WIDTH + channels, turns, 1.0).to(tl.float32)
    other *= tl.load(sin + row * WIDTH + channels, turns, 0.0).to(tl.float32)
    tl.store(out + head + channels, tl.where(low, own - other, own + other), channels < DIM)
