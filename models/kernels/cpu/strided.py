"""Products and sums of plain fp32 tensors, for `batch_invariant`: the libraries' own choose their
order of sums by the shapes. They answer torch's operations, which a graph records as such.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba.core import types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic
from numpy import float32, ndarray
from torch import Tensor

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.lanes import total
from hocket.models.kernels.cpu.progress import mark_progress
from hocket.models.kernels.cpu.threads import for_each
from hocket.models.kernels.cpu.tiles import product

_COLUMNS = 16  # of an item
_ROWS = 256
_SHARED_TERMS = 1 << 17  # fewer are not worth waking the other threads for


def products(x: Tensor, w: Tensor) -> Tensor:
    """`Ops.products`. Each result is summed from its first input to its last."""
    if x.dtype != torch.float32:
        return products(x.float(), w.float()).to(x.dtype)
    count, rows, depth = x.shape
    columns = w.shape[2]
    out = torch.empty(count, rows, columns, dtype=torch.float32)
    if x.stride(2) != 1:
        x = x.contiguous()
    left = [x.data_ptr(), x.stride(0), x.stride(1), 1]
    right = [w.data_ptr(), *w.stride()]
    target = [out.data_ptr(), rows * columns, columns, 1]
    if w.stride(1) == 1 and rows < columns:  # The same sums, with the smaller side to be copied.
        left, right, target = _transposed(right), _transposed(left), _transposed(target)
        rows, columns = columns, rows
    _products(np.array([left, right, target]), count, rows, depth, columns)
    return out


def row_sums(x: Tensor) -> Tensor:
    rows = x.float().numpy()
    out = np.empty(len(rows), float32)
    _row_sums(rows, out)
    return torch.from_numpy(out)


def _transposed(operand: list[int]) -> list[int]:
    address, across, down, along = operand
    return [address, across, along, down]


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    kind = CPointer(types.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64), emit


@kernel(**JIT)
def _corner(operand: ndarray, matrix: int, row: int, column: int) -> ndarray:
    """An operand's floats from this place on. Nothing checks an index, so any length will do."""
    address, across, down, along = operand
    return numba.carray(_pointer(address + 4 * (matrix * across + row * down + column * along)), 1)


@kernel(**INNER)
def _copy(source: Any, target: Any, rows: int, columns: int) -> None:
    """Each is an array and its two strides."""
    given, given_down, given_along = source
    out, down, along = target
    for row in range(rows):
        for column in range(columns):
            out[row * down + column * along] = given[row * given_down + column * given_along]


@kernel(**JIT)
def _product_item(item: int, operands: ndarray, rows: int, depth: int, columns: int) -> None:
    x = operands[0]
    w = operands[1]
    out = operands[2]
    block, panel = divmod(item, -(-columns // _COLUMNS))
    matrix, block = divmod(block, -(-rows // _ROWS))
    row = block * _ROWS
    column = panel * _COLUMNS
    height = min(_ROWS, rows - row)
    width = min(_COLUMNS, columns - column)
    weights = _corner(w, matrix, 0, column)
    stride = w[2]
    if width < _COLUMNS or w[3] != 1:
        packed = np.zeros(depth * _COLUMNS, float32)
        _copy((weights, w[2], w[3]), (packed, _COLUMNS, 1), depth, width)
        weights = packed
        stride = _COLUMNS
    sums = np.empty(height * _COLUMNS, float32)
    left = _corner(x, matrix, row, 0), 0, x[2]
    right = weights, 0, stride, _COLUMNS, stride
    product(height, _COLUMNS, left, right, (sums, 0, _COLUMNS), depth, False)
    _copy((sums, _COLUMNS, 1), (_corner(out, matrix, row, column), out[2], out[3]), height, width)
    mark_progress()


@kernel(parallel=True, **JIT)
def _products(operands: ndarray, count: int, rows: int, depth: int, columns: int) -> None:
    """An address and three strides for `x`, `w` and the result. The last of `x`'s is 1."""
    items = count * -(-rows // _ROWS) * -(-columns // _COLUMNS)
    terms = min(rows, _ROWS) * depth * _COLUMNS  # of an item
    shared_from = 2 + _SHARED_TERMS // max(terms, 1)
    for_each(_product_item, items, shared_from, (operands, rows, depth, columns))


@kernel(**INNER)
def _row_sum(row: int, x: ndarray, out: ndarray) -> None:
    out[row] = total(x[row])


@kernel(parallel=True, **JIT)
def _row_sums(x: ndarray, out: ndarray) -> None:
    for_each(_row_sum, len(x), 2 + _SHARED_TERMS // max(x.shape[1], 1), (x, out))
