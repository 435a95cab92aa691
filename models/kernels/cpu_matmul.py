"""The CPU's matrix product: weights stay as stored, arithmetic is fp32.

Decoding is bound by reading weights, so 16-bit weights are widened in registers rather than in
memory. A matrix is packed as `[panels, inputs, PANEL]`: one panel is one sequential read, and
yields PANEL output columns for a tile of rows whose sums all stay in registers.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

# Two vectors a row, and as many rows as leave a few registers over.
PANEL, TILE = (32, 12) if binding.get_host_cpu_features().get("avx512f") else (16, 6)
_BLOCK = 8 * TILE  # rows that stay in the L2 cache while the panels pass
_AHEAD = 4096  # bytes to prefetch: the hardware's prefetcher stops at each page's end

_I32, _F32 = ir.IntType(32), ir.FloatType()
_SUMS, _LANES = ir.VectorType(_F32, PANEL), ir.VectorType(_I32, PANEL)
_PAIRS = ir.VectorType(_I32, PANEL // 2)


def _widen(builder: Any, address: Any, dtype: Any) -> Any:
    """Load PANEL weights as fp32. NumPy has no bf16: it comes as uint16, and fp16 as int16."""
    if dtype != types.uint16:
        element = _F32 if dtype == types.float32 else ir.HalfType()
        stored = builder.load(address, typ=ir.VectorType(element, PANEL), align=2)
        return builder.fpext(stored, _SUMS)
    # A bf16 is the top half of an fp32: a shift gives the even columns, and a mask the odd ones.
    pairs = builder.load(address, typ=_PAIRS, align=2)
    even = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    odd = builder.and_(pairs, _PAIRS([-1 << 16] * _PAIRS.count))
    return builder.bitcast(builder.shuffle_vector(even, odd, _LANES(list(range(PANEL)))), _SUMS)


def _in_column_order(builder: Any, sums: Any, dtype: Any) -> Any:
    if dtype != types.uint16:
        return sums
    lanes = [column // 2 + column % 2 * _PAIRS.count for column in range(PANEL)]
    return builder.shuffle_vector(sums, sums, _LANES(lanes))


@intrinsic(prefer_literal=True)
def _tile(_: Any, height: Any, x: Any, packed: Any, out: Any, row: Any, panel: Any) -> Any:
    """Write `height` rows, from `row` on, of one panel's output columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def address(argument: int, *index: Any) -> Any:
            kind = signature.args[argument]
            array = context.make_array(kind)(context, builder, args[argument])
            return cgutils.get_item_pointer(context, builder, kind, array, index)

        def declare(name: str, result: Any, *parameters: Any) -> Any:
            kind = ir.FunctionType(result, parameters)
            return cgutils.get_or_insert_function(builder.module, kind, name)

        intp, panel = cgutils.intp_t, args[5]
        multiply_add = declare(f"llvm.fmuladd.v{PANEL}f32", _SUMS, _SUMS, _SUMS, _SUMS)
        prefetch = declare("llvm.prefetch.p0", ir.VoidType(), cgutils.voidptr_t, _I32, _I32, _I32)
        rows = [builder.add(args[4], intp(i)) for i in range(height.literal_value)]
        sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in rows]
        inputs = builder.extract_value(context.make_array(x)(context, builder, args[1]).shape, 1)
        with cgutils.for_range(builder, inputs) as loop:
            source = builder.bitcast(address(2, panel, loop.index, intp(0)), cgutils.voidptr_t)
            builder.call(prefetch, [builder.gep(source, [intp(_AHEAD)]), _I32(0), _I32(2), _I32(1)])
            weights = _widen(builder, source, packed.dtype)
            for row, total in zip(rows, sums, strict=True):
                value = builder.load(address(1, row, loop.index))
                first = builder.insert_element(_SUMS(None), value, _I32(0))
                spread = builder.shuffle_vector(first, first, _LANES(None))
                builder.store(
                    builder.call(multiply_add, [spread, weights, builder.load(total)]), total
                )
        for row, total in zip(rows, sums, strict=True):
            target = address(3, row, builder.mul(panel, intp(PANEL)))
            result = _in_column_order(builder, builder.load(total), packed.dtype)
            builder.store(result, builder.bitcast(target, _SUMS.as_pointer()), align=4)

    return types.void(height, x, packed, out, types.intp, types.intp), emit


@numba.njit(parallel=True, nogil=True, cache=True)
def _matmul(x: np.ndarray, packed: np.ndarray, out: np.ndarray) -> None:
    """x: [rows, inputs]; out: [rows, panels * PANEL]. A row's result is the same in any batch."""
    for block in range(0, len(x), _BLOCK):
        end = min(block + _BLOCK, len(x))
        for panel in numba.prange(len(packed)):
            row = block
            while end - row >= TILE:
                _tile(TILE, x, packed, out, row, panel)
                row += TILE
            while end - row >= 4:
                _tile(4, x, packed, out, row, panel)
                row += 4
            if end - row >= 2:
                _tile(2, x, packed, out, row, panel)
                row += 2
            if row < end:
                _tile(1, x, packed, out, row, panel)


class PackedMatrix:
    """`ops.Matrix` for the CPU."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self._outputs = outputs
        self._packed = torch.zeros(-(-outputs // PANEL), inputs, PANEL, dtype=dtype)
        bits = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}.get(dtype, dtype)
        self._array = self._packed.view(bits).numpy()

    def write(self, first: int, rows: Tensor) -> None:
        index = torch.arange(first, first + len(rows))
        self._packed[index // PANEL, :, index % PANEL] = rows.to("cpu", self._packed.dtype)

    def rows(self, index: Tensor) -> Tensor:
        return self._packed[index // PANEL, :, index % PANEL].float()

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = np.empty((x.shape[0], len(self._array) * PANEL), np.float32)
        _matmul(x.numpy(), self._array, out)
        product = torch.from_numpy(np.ascontiguousarray(out[:, : self._outputs]))
        return product if bias is None else product.add_(bias)
