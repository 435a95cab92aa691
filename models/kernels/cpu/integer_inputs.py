"""Rounds a product's inputs to integers, a run at a time, each run with a scale of its own."""

from typing import Any

import numba
import numpy as np
from numpy import float32, int32, ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.integer_tiles import NOTES, SCALE, START, SUM
from hocket.models.kernels.cpu.threads import for_each

_SHARED_ROWS = 12
_LEAST_BITS = int(float32(1e-30).view(int32))  # of a run's largest input, which is divided by


@numba.njit(inline="always")
def _round_run(
    x: ndarray, top: int, centre: int, unit: float, integers: Any, notes: ndarray
) -> None:
    """To integers from -`top` to `top`. A NaN has the largest bits, and so spoils the scale."""
    bits = x.view(int32)
    largest = int32(_LEAST_BITS)
    for i in range(len(x)):
        largest = max(largest, int32(bits[i] & 0x7FFFFFFF))
    scale = int32(largest).view(float32) / float32(top)
    inverse = float32(1) / scale
    total = int32(0)
    upper = int32(0)  # of the inputs that meet in the upper 16 bits of a lane
    for i in range(len(x)):
        integer = int32(np.rint(x[i] * inverse))
        integers[i] = integer
        total = int32(total + integer)
        upper = int32(upper + (integer if i & 2 else 0))
    notes[SCALE] = scale * float32(unit)
    notes[SUM] = notes[SCALE] * float32(total)
    notes.view(uint32)[START] = -centre * upper << 16 | -centre * (total - upper) & 0xFFFF


@kernel(**INNER)
def _round_row(
    row: int, x: ndarray, run: int, bits: int, centre: int, unit: float, records: ndarray
) -> None:
    words = run * bits // 32
    for index in range(x.shape[1] // run):
        inputs = x[row, index * run : (index + 1) * run]
        record = records[row, index * (words + NOTES) : (index + 1) * (words + NOTES)]
        if bits == 8:
            _round_run(inputs, 2**7 - 1, centre, unit, record.view(np.int8), record[words:])
        else:
            _round_run(inputs, 2**15 - 1, centre, unit, record.view(np.int16), record[words:])


@kernel(parallel=True, **JIT)
def round_inputs(
    x: ndarray, run: int, bits: int, centre: int, unit: float, records: ndarray
) -> None:
    """[rows, inputs] -> rows of the records that `integer_tiles` describes."""
    for_each(_round_row, len(x), _SHARED_ROWS, (x, run, bits, centre, unit, records))
