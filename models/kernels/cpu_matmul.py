"""The CPU's matrix product: weights stay as stored, and sums are fp32.

Decoding is bound by reading weights, so 16-bit weights are widened in registers rather than in
memory. A matrix is packed in panels of PANEL outputs, each of which is one sequential read.
"""

import numba
import numpy as np
import torch
from numpy import float32, int64, ndarray, uint32
from torch import Tensor

from hocket.models.kernels.cpu_compile import kernel
from hocket.models.kernels.cpu_rows import aligned
from hocket.models.kernels.cpu_threads import claim, stretches
from hocket.models.kernels.cpu_tiles import HAS_AMX, PANEL, amx_product, product

_BLOCK = 96  # rows that stay in the L2 cache while the panels pass
_AMX_ROWS = 12  # it works on 16 at a time
_AHEAD = 2048


class PackedMatrix:
    """`ops.Matrix` for the CPU."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._outputs = outputs
        dtype = torch.float32 if inputs % 2 else dtype
        packing = 2 if dtype == torch.bfloat16 else 1
        self._amx = HAS_AMX and packing == 2 and inputs % 32 == 0
        self._packed = torch.zeros(
            -(-outputs // PANEL), inputs // packing, PANEL, packing, dtype=dtype
        )
        bits = {torch.bfloat16: torch.uint32, torch.float16: torch.int16}.get(dtype, dtype)
        self._array = self._packed.view(bits).squeeze(3).numpy()

    def write(self, first: int, rows: Tensor) -> None:
        index, (_, depth, _, packing) = torch.arange(first, first + len(rows)), self._packed.shape
        stored = rows.to("cpu", self._packed.dtype).reshape(len(rows), depth, packing)
        self._packed[index // PANEL, :, index % PANEL] = stored

    def rows(self, index: Tensor) -> Tensor:
        return self._packed[index // PANEL, :, index % PANEL].flatten(1).float()

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        if self._amx and len(rows) >= _AMX_ROWS:
            out = _amx_matmul(rows, self._array)
        else:
            out = _matmul(rows, self._array, torch.get_num_threads())
        if out.shape[1] != self._outputs:
            out = np.ascontiguousarray(out[:, : self._outputs])
        return torch.from_numpy(out) if bias is None else torch.from_numpy(out).add_(bias)


class PackedStack:
    """`ops.Stack` for the CPU, whose host may read the bounds, and so skips idle experts."""

    def __init__(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._outputs = outputs
        self._matrices = [PackedMatrix(outputs, inputs, dtype) for _ in range(count)]

    def write(self, expert: int, first: int, rows: Tensor) -> None:
        self._matrices[expert].write(first, rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        rows, pairs, edges = x.numpy(), order.numpy(), bounds.numpy()
        out = np.zeros((len(pairs), self._outputs), float32)
        for expert in np.flatnonzero(np.diff(edges)):
            ours = pairs[edges[expert] : edges[expert + 1]]
            given = torch.from_numpy(rows[ours // (len(pairs) // len(rows))])
            out[ours] = self._matrices[expert].multiply(given).numpy()
        return torch.from_numpy(out)


@kernel(parallel=True, nogil=True)
def _matmul(x: ndarray, packed: ndarray, threads: int) -> ndarray:
    (rows, inputs), (panels, depth, _) = x.shape, packed.shape
    width = panels * PANEL
    out = aligned(rows, width)
    cursors = stretches(-(-rows // _BLOCK) * panels, threads)
    for thread in numba.prange(threads):
        item = claim(cursors, thread)
        while item >= 0:
            first, panel = item // panels * _BLOCK, item % panels * PANEL
            left, right = (x, first * inputs, inputs), (packed, panel * depth, PANEL, _AHEAD)
            target = out, first * width + panel, width
            product(min(_BLOCK, rows - first), PANEL, left, right, target, depth, False)
            item = claim(cursors, thread)
    return out


@kernel(parallel=True, nogil=True)
def _amx_matmul(x: ndarray, packed: ndarray) -> ndarray:
    """The tile unit takes only bf16. As the sum of two, an activation keeps 16 bits of 24."""
    (rows, inputs), (panels, depth, _) = x.shape, packed.shape
    blocks, steps, width = -(-rows // 32), inputs // 32, panels * PANEL
    parts = aligned(blocks * steps, 1024).view(np.uint16).reshape(blocks, steps, 4, 16, 32)
    for index in numba.prange(16 if rows <= 16 else blocks * 32):
        row = int64(index)
        block, part = row // 32, row % 32 // 16 * 2
        for step in range(steps):
            for i in range(32):
                value = x[min(row, rows - 1), step * 32 + i]
                high = uint32((float32(value).view(uint32) + 0x8000) & 0xFFFF0000)
                low = float32(value - uint32(high).view(float32)).view(uint32) + 0x8000
                parts[block, step, part, row % 16, i] = high >> 16
                parts[block, step, part + 1, row % 16, i] = low >> 16
    out = aligned(blocks * 32, width)
    at_once = max(1, 256 // steps)  # blocks in a megabyte
    for first in range(0, blocks, at_once):
        for index in numba.prange(panels):
            panel = int64(index) * PANEL
            left, right = (
                (parts, first * steps * 2048, 2048),
                (packed, panel * depth, PANEL, _AHEAD),
            )
            target = out, first * 32 * width + panel, width
            if rows <= 16:
                amx_product(1, left, right, target, 1, steps)
            else:
                amx_product(2, left, right, target, min(at_once, blocks - first), steps)
    return out[:rows]
