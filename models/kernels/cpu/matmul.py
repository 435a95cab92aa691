"""The CPU's matrix product: weights stay as stored, and sums are fp32.

Decoding is bound by reading weights, so 16-bit weights are never widened in memory. Where the
processor multiplies bf16, the inputs of bf16 weights are rounded to bf16, however few rows there
are. A matrix is packed in panels of PANEL outputs, each of which is one sequential read.
"""

import math

import numba
import numpy as np
import torch
from numpy import float32, int64, ndarray, uint32
from torch import Tensor

from hocket.models.kernels.cpu.arrays import as_array, as_tensor
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.progress import mark_progress
from hocket.models.kernels.cpu.rows import SHARED_ROWS, aligned
from hocket.models.kernels.cpu.threads import claim, for_each, stretches
from hocket.models.kernels.cpu.tiles import HAS_AMX, HAS_BF16, PANEL, TILE, amx_product, product
from hocket.models.kernels.quantised import Quantised

_BLOCK = 96  # rows that stay in the L2 cache while the panels pass
_AMX_ROWS = 5  # For fewer, the vector unit keeps up with the memory, and needs no setting up.
_AMX_INPUTS = 32  # in one step
_AHEAD = 2048  # elements by which prefetches lead


class PackedMatrix:
    """`ops.Matrix` for the CPU."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._outputs = outputs
        dtype = torch.float32 if inputs % 2 else dtype
        packing = 2 if dtype == torch.bfloat16 else 1
        self._rounds = HAS_BF16 and dtype == torch.bfloat16
        self._amx = HAS_AMX and self._rounds and inputs % _AMX_INPUTS == 0
        shape = torch.Size([-(-outputs // PANEL), inputs // packing, PANEL, packing])
        words = aligned(1, max(1, shape.numel() * dtype.itemsize // 4))
        values = torch.from_numpy(words[0]).view(dtype)
        self._packed = values[: shape.numel()].view(shape).zero_()
        bits = {torch.bfloat16: torch.uint32, torch.float16: torch.int16}.get(dtype, dtype)
        self._array = self._packed.view(bits).squeeze(3).numpy()

    def write(self, first: int, rows: Tensor | Quantised) -> None:
        if isinstance(rows, Quantised):
            rows = rows.dequantise()
        index = torch.arange(first, first + len(rows))
        _, depth, _, packing = self._packed.shape
        stored = rows.to("cpu", self._packed.dtype).reshape(len(rows), depth, packing)
        self._packed[index // PANEL, :, index % PANEL] = stored

    def rows(self, index: Tensor) -> Tensor:
        return self._packed[index // PANEL, :, index % PANEL].flatten(1).float()

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        inputs = as_array(x)
        if inputs.ndim == 2:
            out = as_tensor(self.multiply_array(inputs))
        else:
            *leading, width = inputs.shape
            rows = self.multiply_array(inputs.reshape(math.prod(leading), width))
            out = as_tensor(rows.reshape(*leading, self._outputs))
        return out if bias is None else out.add_(bias)

    def multiply_array(self, inputs: ndarray) -> ndarray:
        """`inputs` must be contiguous."""
        rows = len(inputs)
        if self._rounds:
            inputs = _rounded(inputs)
        if self._amx and rows >= _AMX_ROWS:
            out = _amx_matmul(inputs, rows, self._array)
        else:
            out = _matmul(inputs, rows, self._array, torch.get_num_threads())
        if out.shape[1] != self._outputs:
            out = np.ascontiguousarray(out[:, : self._outputs])
        return out


class PackedStack:
    """`ops.Stack` for the CPU, whose host may read the bounds, and so skips idle experts."""

    def __init__(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._outputs = outputs
        self._matrices = [PackedMatrix(outputs, inputs, dtype) for _ in range(count)]

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        self._matrices[expert].write(first, rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        rows = as_array(x)
        pairs = as_array(order)
        edges = as_array(bounds)
        out = np.zeros((len(pairs), self._outputs), float32)
        for expert in np.flatnonzero(np.diff(edges)):
            ours = pairs[edges[expert] : edges[expert + 1]]
            given = rows[ours // (len(pairs) // len(rows))]
            out[ours] = self._matrices[expert].multiply_array(given)
        return as_tensor(out)


@kernel(**INNER)
def _round_row(row: int, rows: ndarray, halves: ndarray) -> None:
    """To the nearest bf16, and to the even one at a tie."""
    x = rows[row]
    out = halves[row]
    bits = x.view(uint32)
    for i in range(len(x)):
        nearest = uint32(bits[i] + uint32(0x7FFF) + (bits[i] >> uint32(16) & uint32(1)))
        out[i] = nearest >> uint32(16) if x[i] == x[i] else uint32(0x7FC0)


@kernel(parallel=True, **JIT)
def _rounded(x: ndarray) -> ndarray:
    """[rows, inputs] as pairs of bf16, in whole blocks of 32 rows. The spare ones are junk.

    A row has an odd number of cache lines, or a tile's rows would all compete for one set.
    """
    rows, inputs = x.shape
    lines = -(-inputs // 32) | 1
    pairs = aligned(-(-rows // 32) * 32, lines * 16).view(uint32)
    for_each(_round_row, rows, SHARED_ROWS, (x, pairs.view(np.uint16)))
    return pairs


@kernel(**INNER)
def _times_panel(x: ndarray, packed: ndarray, panel: int, out: ndarray) -> None:
    """A block of rows, in tiles of even height.

    The first tile alone would wait for the memory, and the others leave it idle. So each of
    several tiles fetches its share of the next panel.
    """
    rows, width = out.shape
    depth = packed.shape[1]
    stride = x.shape[1]
    tiles = -(-rows // TILE)
    share = -(-PANEL // tiles)
    for tile in range(tiles):
        first = tile * rows // tiles
        height = (tile + 1) * rows // tiles - first
        ahead = (PANEL + tile * share) * depth if tiles > 1 else _AHEAD
        left = x, first * stride, stride
        right = packed, panel * PANEL * depth, PANEL, ahead, share
        target = out, first * width + panel * PANEL, width
        product(height, PANEL, left, right, target, depth, False)


@kernel(parallel=True, **JIT)
def _matmul(x: ndarray, rows: int, packed: ndarray, threads: int) -> ndarray:
    panels = len(packed)
    out = aligned(rows, panels * PANEL)
    blocks = -(-rows // _BLOCK)
    height = -(-rows // (max(blocks, 1) * TILE)) * TILE
    cursors = stretches(blocks * panels, threads)
    for thread in numba.prange(threads):
        item = claim(cursors, thread)
        while item >= 0:
            block, panel = divmod(item, panels)
            first = block * height
            _times_panel(x[first:], packed, panel, out[first : first + height])
            item = claim(cursors, thread)
    return out


@kernel(parallel=True, **JIT)
def _amx_matmul(pairs: ndarray, rows: int, packed: ndarray) -> ndarray:
    panels, depth, _ = packed.shape
    stride = pairs.shape[1]
    blocks = len(pairs) // 32
    steps = 2 * depth // _AMX_INPUTS
    width = panels * PANEL
    out = aligned(len(pairs), width)
    at_once = max(1, 512 // steps)  # blocks in a megabyte
    for first in range(0, blocks, at_once):
        for index in numba.prange(panels):
            mark_progress()
            column = int64(index) * PANEL
            left = pairs, first * 32 * stride, stride
            right = packed, column * depth, PANEL, _AHEAD, PANEL
            target = out, first * 32 * width + column, width
            if rows <= 16:
                amx_product(1, left, right, target, 1, steps)
            else:
                amx_product(2, left, right, target, min(at_once, blocks - first), steps)
    return out[:rows]
