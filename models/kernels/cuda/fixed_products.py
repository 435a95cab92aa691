"""Products in which no bit of a row's result depends on the other rows, as cuBLAS's would.

Each output is one chain of sums over the inputs, from first to last. No program shares a chain with
another, and every tile uses the same instruction on the same inputs. So a tile's size may follow
the count of rows: it only decides which outputs are computed side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hocket.models.kernels.cuda.cards import lanes_for
from hocket.models.kernels.cuda.product_tiles import Tile, dense_tiles, fitting

_PROGRAMS = 96  # of the largest tile. Fewer would leave much of a GPU idle.
_BAND = tl.constexpr(8)  # tiles of rows that run together, and share the weights in the cache


class FixedProducts:
    def __init__(self) -> None:
        self._compiled: set[tuple[object, ...]] = set()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[heads, rows, inputs] @ [heads, inputs, outputs], both of any strides, plus [outputs]."""
        heads, rows, inputs = x.shape
        outputs = weight.shape[2]
        out = x.new_empty(heads, rows, outputs)
        if not inputs:
            out[:] = 0 if bias is None else bias
        elif inputs == 1 and bias is None:  # Nothing to add, and a rope's outputs follow the rows.
            torch.mul(x, weight, out=out)
        elif out.numel():
            operands = x.contiguous(), weight, bias, out
            tiles = dense_tiles(x.dtype)
            kind = x.dtype, inputs, outputs, weight.stride(), bias is None
            if kind not in self._compiled:  # The first step is a warm-up. No later one should wait.
                self._compiled.add(kind)
                for tile in tiles:
                    _launch(tile, *operands, only_compile=True)
            _launch(_keeping_busy(tiles, out), *operands)
        return out


def _programs(tile: Tile, out: Tensor) -> int:
    heads, rows, outputs = out.shape
    return heads * -(-rows // tile.rows) * -(-outputs // tile.side)


def _keeping_busy(tiles: list[Tile], out: Tensor) -> Tile:
    tile = fitting(tiles, out.shape[1])
    return tiles[-2] if tile is tiles[-1] and _programs(tile, out) < _PROGRAMS else tile


def _launch(
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    only_compile: bool = False,
) -> None:
    _, inputs, outputs = weight.shape
    fixed_product.run(
        x,
        weight,
        bias,
        out,
        x.shape[1],
        *weight.stride(),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=tile.rows,
        SIDE=tile.side,
        DEPTH=min(tile.depth, lanes_for(inputs)),
        grid=(_programs(tile, out),),
        warmup=only_compile,
        **tile.options(),
    )


@triton.jit(do_not_specialize=["rows"])
def fixed_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """SIDE outputs for ROWS rows of one head. The strides are the weight's."""
    tiles = tl.cdiv(rows, ROWS)
    sides = tl.cdiv(OUTPUTS, SIDE)
    head = (tl.program_id(0) // (tiles * sides)).to(tl.int64)
    in_head = tl.program_id(0) % (tiles * sides)
    first_tile = in_head // (_BAND * sides) * _BAND
    in_band = in_head % (_BAND * sides)
    band = tl.minimum(tiles - first_tile, _BAND)
    ours = ((first_tile + in_band % band) * ROWS + tl.arange(0, ROWS))[None, :]
    columns = (in_band // band * SIDE + tl.arange(0, SIDE))[:, None]
    live = ours < rows
    inside = (columns < OUTPUTS) | (OUTPUTS % SIDE == 0)

    depth = tl.arange(0, DEPTH)
    left = weight + head * HEAD_STRIDE + columns.to(tl.int64) * OUTPUT_STRIDE
    left += depth[None, :] * INPUT_STRIDE
    right = x + (head * rows + ours) * INPUTS + depth[:, None]
    total = tl.zeros([SIDE, ROWS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        in_row = (first + depth < INPUTS) | (INPUTS % DEPTH == 0)
        weights = tl.load(left, inside & in_row[None, :], 0.0)
        given = tl.load(right, live & in_row[:, None], 0.0)
        total = tl.dot(weights, given, total, input_precision="ieee")
        left += DEPTH * INPUT_STRIDE
        right += DEPTH
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + (head * rows + ours) * OUTPUTS + columns, total, inside & live)
