"""Writes a matrix's rows into its strips at the speed of a plain copy, as an update's pause needs.

A strip is the transpose of LANES rows. Squares of them are turned in registers, and stored past
the cache, so memory is read once and written once.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from hocket.models.kernels.cpu.compile import JIT, kernel
from hocket.models.kernels.cpu.tiles import LANES, PAIR, Operand, call

_STRIPS = PAIR // LANES
_WORD = 4  # bytes
_I32 = ir.IntType(32)
_VECTOR = ir.VectorType(_I32, LANES)


def write_pairs(strips: Tensor, first: int, rows: Tensor) -> None:
    """[pairs * PAIR, depth] -> the pairs from `first` on."""
    if _are_words(strips, rows):
        if rows.shape[1] != strips.shape[2] or first + len(rows) // PAIR > strips.shape[1]:
            raise ValueError(f"rows of shape {tuple(rows.shape)} do not fit their matrix")
        words = rows.detach().contiguous().view(torch.int32).numpy()
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        _pack(words, strips.view(torch.int32).numpy(), first)
    else:
        by_output = strips.permute(1, 0, 3, 2)
        by_output[first : first + len(rows) // PAIR] = rows.unflatten(0, (-1, _STRIPS, LANES))


def _are_words(strips: Tensor, rows: Tensor) -> bool:
    """Whether they have 32 bits each, and every vector of the strips is aligned."""
    is_aligned = strips.is_contiguous() and strips.data_ptr() % (LANES * _WORD) == 0
    return is_aligned and rows.dtype == strips.dtype and rows.itemsize == _WORD and rows.numel() > 0


@intrinsic
def _turn(_: Any, source: Any, target: Any) -> Any:
    """Transposes a square of LANES. Both are operands, as in `tiles`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = Operand(context, builder, signature.args[0], args[0])
        strip = Operand(context, builder, signature.args[1], args[1])
        ahead = builder.mul(rows.stride, rows.stride.type(LANES))
        vectors = []
        for row in range(LANES):
            vectors.append(builder.load(rows.at(row), typ=_VECTOR, align=1))
            call(builder, "llvm.prefetch.p0", rows.at(row, ahead), _I32(0), _I32(2), _I32(1))
        half = LANES // 2
        low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        masks = _VECTOR(low), _VECTOR([lane + half for lane in low])
        for _ in range(half.bit_length()):  # Each round interleaves the two halves' rows.
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        past_the_cache = builder.module.add_metadata([_I32(1)])
        for row, vector in enumerate(vectors):
            address = builder.bitcast(strip.at(row), _VECTOR.as_pointer())
            store = builder.store(vector, address, align=LANES * _WORD)
            store.set_metadata("nontemporal", past_the_cache)

    return types.void(source, target), emit


@intrinsic
def _fence(_: Any) -> Any:
    """Stores that pass the cache have no order without it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@kernel(parallel=True, **JIT)
def _pack(rows: ndarray, strips: ndarray, first: int) -> None:
    depth = rows.shape[1]
    squares = depth // LANES * LANES
    for index in numba.prange(len(rows) // LANES):
        number = np.int64(index)
        strip = strips[number % _STRIPS, first + number // _STRIPS]
        for column in range(0, squares, LANES):
            _turn((rows, number * LANES * depth + column, depth), (strip, column * LANES, LANES))
        for column in range(squares, depth):
            for lane in range(LANES):
                strip[column, lane] = rows[number * LANES + lane, column]
        _fence()
