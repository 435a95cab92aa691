"""Numba kernels that work a row at a time: norm, activation and sampling."""

import mmap
from typing import Any

import numba
import numpy as np
from numba.core import types
from numpy import float32, ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel

_SEARCHED = 512
SHARED_ROWS = 48  # fewer are not worth waking the other threads for
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))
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


@kernel(fastmath={"contract"})
def exp(x: Any) -> Any:
    """exp to within two roundings, written out because a call to libm would not vectorise."""
    x = min(max(x, float32(-60)), float32(60))  # far from slow subnormal numbers
    power = np.floor(x * float32(1.442695041) + float32(0.5))
    rest = x - power * float32(0.693359375) + power * float32(2.12194440e-4)  # ln 2, in two parts
    series = float32(1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + float32(term)
    return series * np.int32((np.int32(power) + 127) << 23).view(float32)


@kernel(**INNER)
def norm(x: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    squares = float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = float32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@kernel(**INNER)
def _add_norm_row(x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for i in range(len(x)):
        residual[i] += x[i]
    norm(residual, weight, eps, out)


@kernel(parallel=True, **JIT)
def add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float) -> ndarray:
    out = np.empty_like(x)
    if len(x) < SHARED_ROWS:
        for row in range(len(x)):
            _add_norm_row(x[row], residual[row], weight, eps, out[row])
    else:
        for index in numba.prange(len(x)):
            _add_norm_row(x[index], residual[index], weight, eps, out[index])
    return out


@kernel(**INNER)
def _silu_mul_row(gate_up: ndarray, out: ndarray) -> None:
    gate, up = gate_up[: len(out)], gate_up[len(out) :]
    for i in range(len(out)):
        out[i] = gate[i] * up[i] / (float32(1) + exp(-gate[i]))


@kernel(parallel=True, **JIT)
def silu_mul(gate_up: ndarray) -> ndarray:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), float32)
    if len(out) < SHARED_ROWS:
        for row in range(len(out)):
            _silu_mul_row(gate_up[row], out[row])
    else:
        for index in numba.prange(len(out)):
            _silu_mul_row(gate_up[index], out[index])
    return out


@kernel()
def _mix(value: Any) -> Any:
    x = uint32(value)
    x = uint32((x ^ (x >> uint32(16))) * uint32(0x85EBCA6B))
    x = uint32((x ^ (x >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(x ^ (x >> uint32(16)))


@kernel(**INNER)
def largest(values: ndarray) -> float32:
    """Floats order as their bits do, once the negative ones are flipped; integers vectorise."""
    bits, best = values.view(np.int32), np.int32(-(2**31))
    for i in range(len(values)):
        best = max(best, np.int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    return np.int32(best ^ (best >> 31 & 0x7FFFFFFF)).view(float32)


@kernel()
def _argmax(values: ndarray) -> int:
    best, first = -np.inf, 0
    for start in range(0, len(values), _SEARCHED):
        top = largest(values[start : start + _SEARCHED])
        if top > best:
            best, first = top, start
    return first + int(np.argmax(values[first : first + _SEARCHED]))


@kernel(nogil=True)
def gumbel_argmax(logits: ndarray, streams: ndarray) -> ndarray:
    tokens = np.empty(len(logits), np.int64)
    for row in range(len(logits)):
        key0, key1, position = streams[row]
        tokens[row] = _argmax(logits[row])
        if position < 0:
            continue
        a = _mix(key0 + _mix(position))
        b = _mix(key1 ^ a)
        # The likeliest token scores at least this: no noise is below -2.9.
        best = logits[row, tokens[row]] - 3.0
        for token in range(logits.shape[1]):
            if logits[row, token] + _MAX_NOISE > best:
                uniform = ((_mix(_mix(token ^ a) + b) >> 9) + 0.5) / 2**23
                score = logits[row, token] - np.log(-np.log(uniform))
                if score > best:
                    best, tokens[row] = score, token
    return tokens
