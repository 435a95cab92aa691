"""The CPU's product with unquantised weights: they stay as stored, and sums are fp32.

Decoding is bound by reading weights, so 16-bit weights are never widened in memory. Where the
processor multiplies bf16, the inputs of bf16 weights are rounded to bf16, however few rows there
are.
"""

import numba
import numpy as np
import torch
from numpy import int64, ndarray, uint32
from torch import Tensor

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.progress import mark_progress
from hocket.models.kernels.cpu.recording import buffer, launch
from hocket.models.kernels.cpu.rows import SHARED_ROWS, nearest_bf16
from hocket.models.kernels.cpu.strips import (
    STRIPS,
    for_each_block,
    pair_operands,
    pairs_for,
    panel_operands,
    read_outputs,
    tile_rows,
    write_outputs,
)
from hocket.models.kernels.cpu.threads import for_each
from hocket.models.kernels.cpu.tiles import (
    FEW_ROWS,
    HAS_AMX,
    HAS_BF16,
    LANES,
    PAIR,
    PANEL,
    TILE,
    amx_product,
    fetch_to_write,
    product,
)
from hocket.models.kernels.storage import Storage

_AMX_ROWS = 5  # For fewer, the vector unit keeps up with the memory, and needs no setting up.
_AMX_BLOCK = 32  # rows
_AMX_INPUTS = 32  # in one step


class DensePanels:
    """`Panels` whose strips hold one input's weights in each row, or two inputs' in bf16."""

    def __init__(
        self,
        storage: Storage,
        count: int,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        batch_invariant: bool,
    ) -> None:
        self.outputs = outputs
        self.width = pairs_for(outputs) * PAIR
        self._dtype = torch.float32 if inputs % 2 else dtype
        self._rounds = HAS_BF16 and self._dtype == torch.bfloat16
        self._amx = HAS_AMX and self._rounds and inputs % _AMX_INPUTS == 0
        self._amx_rows = 1 if batch_invariant else _AMX_ROWS * count  # AMX rounds in its own way.
        unit = {torch.bfloat16: torch.int32, torch.float16: torch.int16}.get(
            self._dtype, self._dtype
        )
        depth = inputs * self._dtype.itemsize // unit.itemsize
        self._strips = storage.zeros((STRIPS, count * pairs_for(outputs), depth, LANES), unit)
        self._array = self._strips.numpy()
        if unit == torch.int32:
            self._array = self._array.view(uint32)

    def write(self, first: int, rows: Tensor) -> None:
        if rows.numel():
            units = rows.to("cpu", self._dtype).contiguous().view(self._strips.dtype)
            write_outputs(self._strips, first, units)

    def rows(self, index: Tensor) -> Tensor:
        return read_outputs(self._strips, index).view(self._dtype).float()

    def multiply(self, x: ndarray, bounds: ndarray) -> ndarray:
        rows = len(x)
        uses_amx = self._amx and rows >= self._amx_rows
        spare = _AMX_BLOCK if uses_amx else 0
        out = buffer(rows + spare, self.width)
        if self._rounds:
            # An odd number of cache lines, or a tile's rows would all compete for one set.
            lines = -(-x.shape[1] // 32) | 1
            rounded = buffer(rows + spare, lines * 16).view(uint32)
            launch(_round, x, bounds, rounded.view(np.uint16))
            x = rounded
        if uses_amx:
            launch(_amx_matmul, x, bounds, self._array, out)
        else:
            launch(_matmul, x, bounds, self._array, out, torch.get_num_threads())
        return out[:rows]


@kernel(**INNER)
def _round_row(row: int, x: ndarray, halves: ndarray) -> None:
    for i in range(x.shape[1]):
        halves[row, i] = nearest_bf16(x[row, i])


@kernel(parallel=True, **JIT)
def _round(x: ndarray, bounds: ndarray, halves: ndarray) -> None:
    first = bounds[0]
    for_each(_round_row, bounds[-1] - first, SHARED_ROWS, (x[first:], halves[first:]))


@kernel(**INNER)
def _times_pair(
    x: ndarray, pair: int, out: ndarray, column: int, _: ndarray, strips: ndarray
) -> None:
    rows, width = out.shape
    depth = strips.shape[2]
    stride = x.shape[1]
    if rows <= FEW_ROWS:
        both = pair_operands(strips, pair, 0)
        product(rows, PAIR, (x, 0, stride), both, (out, column, width), depth, False)
        return
    tiles = -(-rows // TILE)
    for side in range(2):
        for tile in range(tiles):
            first, height = tile_rows(tile, tiles, rows)
            left = x, first * stride, stride
            right = panel_operands(strips, pair, side, tile, tiles, rows)
            target = out, first * width + column + side * PANEL, width
            fetch_to_write(height, target)
            product(height, PANEL, left, right, target, depth, False)


@kernel(parallel=True, **JIT)
def _matmul(x: ndarray, bounds: ndarray, strips: ndarray, out: ndarray, threads: int) -> None:
    for_each_block(_times_pair, x, bounds, out, 0, threads, (strips,))


@kernel(parallel=True, **JIT)
def _amx_matmul(x: ndarray, bounds: ndarray, strips: ndarray, out: ndarray) -> None:
    """Whole blocks are written. The junk after one matrix's rows gives way to the next one's."""
    depth = strips.shape[2]
    stride = x.shape[1]
    width = out.shape[1]
    panels = width // PANEL
    steps = 2 * depth // _AMX_INPUTS
    at_once = max(1, 512 // steps) * _AMX_BLOCK  # rows in a megabyte
    for matrix in range(len(bounds) - 1):
        for first in range(bounds[matrix], bounds[matrix + 1], at_once):
            rows = min(at_once, bounds[matrix + 1] - first)
            for index in numba.prange(panels):
                mark_progress()
                panel = int64(index)
                pair, side = divmod(matrix * panels + panel, 2)
                left = x, first * stride, stride
                right = panel_operands(strips, pair, side, 0, 1, _AMX_BLOCK)
                target = out, first * width + panel * PANEL, width
                if rows <= _AMX_BLOCK // 2:
                    amx_product(1, left, right, target, 1, steps)
                else:
                    amx_product(2, left, right, target, -(-rows // _AMX_BLOCK), steps)
