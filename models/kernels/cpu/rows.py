"""Numba kernels that work a row at a time: norms, the activation, and pieces for the others."""

import mmap
from typing import Any

import numpy as np
from numba.core import types
from numpy import float32, ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.lanes import dot, fused
from hocket.models.kernels.cpu.threads import for_each

SHARED_ROWS = 48  # fewer are not worth waking the other threads for
_HUGE_BYTES = 4 << 20
_PAGE_BYTES = mmap.PAGESIZE
_MADV_HUGEPAGE = 14

_madvise: Any = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@kernel()
def aligned(rows: int, columns: int) -> ndarray:
    """Floats that start on a cache line, as vectors must to load at full speed.

    Large arrays ask for huge pages, which spare weights their TLB misses and a long prompt's
    activations their page faults.
    """
    spare = np.empty(rows * columns + 16, float32)
    address = np.int64(spare.ctypes.data)
    if spare.nbytes >= _HUGE_BYTES:
        _madvise(address - address % _PAGE_BYTES, spare.nbytes, _MADV_HUGEPAGE)
    start = -address % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


@kernel()
def exp(x: Any) -> Any:
    """exp to within two roundings, written out because a call to libm would not vectorise."""
    x = min(max(x, float32(-60)), float32(60))  # far from slow subnormal numbers
    power = np.floor(fused(x, 1.442695041, 0.5))
    rest = fused(power, 2.12194440e-4, fused(power, -0.693359375, x))  # ln 2, in two parts
    series = float32(1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fused(series, rest, term)
    return series * np.int32((np.int32(power) + 127) << 23).view(float32)


@kernel(**INNER)
def nearest_bf16(x: float32) -> uint32:
    """Its bits. A tie goes to the even one."""
    bits = float32(x).view(uint32)
    nearest = uint32(bits + uint32(0x7FFF) + (bits >> uint32(16) & uint32(1)))
    return uint32(nearest >> uint32(16) if x == x else uint32(0x7FC0))


@kernel(**INNER)
def ordered(bits: np.int32) -> np.int32:
    """Floats order as their bits do, once the negative ones are flipped. Twice undoes it."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@kernel(**INNER)
def largest(values: ndarray) -> float32:
    """By their bits, since integers vectorise."""
    bits = values.view(np.int32)
    best = np.int32(-(2**31))
    for i in range(len(values)):
        best = max(best, ordered(bits[i]))
    return np.int32(ordered(best)).view(float32)


@kernel(**INNER)
def norm(x: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    scale = float32(1 / np.sqrt(dot(x, x) / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@kernel(**INNER)
def _rms_norm_row(row: int, x: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    norm(x[row], weight, eps, out[row])


@kernel(parallel=True, **JIT)
def rms_norm(x: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for_each(_rms_norm_row, len(x), SHARED_ROWS, (x, weight, eps, out))


@kernel(**INNER)
def _add_norm_row(
    row: int, x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray
) -> None:
    for i in range(x.shape[1]):
        residual[row, i] += x[row, i]
    norm(residual[row], weight, eps, out[row])


@kernel(parallel=True, **JIT)
def add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for_each(_add_norm_row, len(x), SHARED_ROWS, (x, residual, weight, eps, out))


@kernel(inline="always", **INNER)
def _activated(x: float32, linear: float, cubic: float) -> float32:
    return x / (float32(1) + exp(-x * (float32(linear) + float32(cubic) * x * x)))


@kernel(**INNER)
def _activate_row(row: int, x: ndarray, linear: float, cubic: float, out: ndarray) -> None:
    for i in range(x.shape[1]):
        out[row, i] = _activated(x[row, i], linear, cubic)


@kernel(parallel=True, **JIT)
def activate(x: ndarray, linear: float, cubic: float, out: ndarray) -> None:
    for_each(_activate_row, len(x), SHARED_ROWS, (x, linear, cubic, out))


@kernel(**INNER)
def _gate_row(row: int, gate_up: ndarray, linear: float, cubic: float, out: ndarray) -> None:
    width = out.shape[1]
    gates = gate_up[row, :width]
    up = gate_up[row, width:]
    for i in range(width):
        out[row, i] = _activated(gates[i], linear, cubic) * up[i]


@kernel(parallel=True, **JIT)
def gate(gate_up: ndarray, linear: float, cubic: float, out: ndarray) -> None:
    for_each(_gate_row, len(out), SHARED_ROWS, (gate_up, linear, cubic, out))


@kernel(**INNER)
def _scale_row(row: int, x: ndarray, scales: ndarray, out: ndarray) -> None:
    for i in range(len(scales)):
        out[row, i] = x[row, i] * scales[i]


@kernel(parallel=True, **JIT)
def scale_columns(x: ndarray, scales: ndarray, out: ndarray) -> None:
    for_each(_scale_row, len(x), SHARED_ROWS, (x, scales, out))


@kernel(**INNER)
def _rotate_row(row: int, x: ndarray, cos: ndarray, sin: ndarray, out: ndarray) -> None:
    half = cos.shape[1] // 2
    for head in range(x.shape[1]):
        given = x[row, head]
        turned = out[row, head]
        for i in range(half):
            j = half + i
            turned[i] = given[i] * cos[row, i] - given[j] * sin[row, i]
            turned[j] = given[j] * cos[row, j] + given[i] * sin[row, j]
        for i in range(2 * half, len(given)):
            turned[i] = given[i]


@kernel(parallel=True, **JIT)
def rotate(x: ndarray, cos: ndarray, sin: ndarray, out: ndarray) -> None:
    for_each(_rotate_row, len(x), SHARED_ROWS, (x, cos, sin, out))
