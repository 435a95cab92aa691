"""Widens the scales and zero points of the pair of panels that a thread is to multiply next."""

from typing import Any

import numba
import numpy as np
from numpy import float32, ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, kernel
from hocket.models.kernels.cpu.tiles import LANES, PAIR, widen

SCALE_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu")
_SMALLEST_E8M0 = uint32(1 << 22)  # 2 ** -127, which is subnormal in fp32


@kernel(**INNER)
def widen_scales(
    pair: int,
    out: ndarray,
    stored: ndarray,
    scale_type: int,
    row_scales: ndarray,
    zero_points: ndarray,
    step: float,
    offset: float,
) -> None:
    """`out` gets the pair's scales, [groups * PAIR], and then as many zero points.

    The other arrays have a row for each pair, and `stored` holds the bytes of the scales.
    A zero point becomes `step` times itself, plus `offset`.
    """
    size = len(out) // 2
    given = stored[pair]
    factors = row_scales[pair]
    if scale_type == 0:
        _widen_all(given.view(float32), out)
    elif scale_type == 1:
        _widen_all(given.view(np.int16), out)
    elif scale_type == 2:
        _widen_all(given.view(np.uint16), out)
    elif scale_type == 3:
        _widen_all(given, out)
    else:
        bits = out.view(uint32)
        for i in range(size):
            bits[i] = max(uint32(uint32(given[i]) << uint32(23)), _SMALLEST_E8M0)
    if len(factors):
        for first in range(0, size, PAIR):
            group = out[first:]
            for i in range(PAIR):
                group[i] *= factors[i]

    zeros = out[size:]
    if zero_points.shape[1]:
        for i in range(size):
            zeros[i] = float32(zero_points[pair, i]) * float32(step) + float32(offset)
    else:
        zeros[:] = float32(offset)


@kernel(**INNER)
def stored_operands(pair: int, groups: int, *scaling: Any) -> Any:
    """The pair's stored scales and zero points, to prefetch. Each group is a row."""
    stored, _, _, zero_points, _, _ = scaling
    return _by_group(stored, pair, groups), _by_group(zero_points, pair, groups)


@numba.njit(inline="always")
def _by_group(stored: ndarray, pair: int, groups: int) -> Any:
    size = stored.shape[1]
    return stored, pair * size, 0, 0, size // max(groups, 1)


@numba.njit(inline="always")
def _widen_all(scales: Any, out: ndarray) -> None:
    for first in range(0, len(scales), LANES):
        widen((scales, first, 0), (out, first, 0))
