"""Numba kernels that put keys and values in their pages.

pool: [2, pages, kv_heads, PAGE_SIZE, lanes], in any float type, as `arrays` spells it. A page's
keys lie transposed, as [lanes, PAGE_SIZE], so that its positions are the lanes of one vector.
A `sparse` cache's lie in rows, as values do.
scales: [2, kv_heads, dim], or empty.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import overload
from numpy import float32, ndarray, uint64

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.rows import nearest_bf16, norm
from hocket.models.kernels.cpu.threads import for_each

_SHARED_HEADS = 8  # Each waits for the memory, so few are worth sharing among threads.
# Bits of mantissa, the exponent's bias, the largest value, what a minus adds, and a NaN's bits.
_SATURATING = {
    types.int16: (10, 15, 65504.0, -32768, 0x7E00),
    types.uint8: (3, 7, 448.0, 128, 0x7F),
    types.int8: (2, 15, 57344.0, -128, 0x7E),
}


def encoded(value: Any, dtype: Any) -> Any:
    """What a pool of `dtype` holds for `value`: itself, or the bits of the nearest it has."""
    raise NotImplementedError("for compiled code only")


@overload(encoded, strict=False, jit_options=JIT)
def _encoder(value: Any, dtype: Any) -> Any:
    if dtype.dtype == types.uint16:
        return lambda value, dtype: nearest_bf16(value)
    if dtype.dtype not in _SATURATING:
        return lambda value, dtype: value
    mantissa, bias, largest, minus, nan = _SATURATING[dtype.dtype]

    def nearest(value: Any, dtype: Any) -> Any:
        size = float32(abs(value) if abs(value) < largest else largest)
        exponent = max(int(float32(size).view(np.int32) >> 23) - 127, 1 - bias)
        steps = np.rint(size * np.int32((127 + mantissa - exponent) << 23).view(float32))
        bits = ((exponent + bias - 1) << mantissa) + steps + (minus if value < 0 else 0)
        return float32(bits if value == value else nan)

    return nearest


@kernel(**INNER)
def _store_head(
    key: ndarray,
    value: ndarray,
    scales: ndarray,
    pool: ndarray,
    pages: ndarray,
    position: int,
    head: int,
    sparse: bool,
) -> None:
    """key, value: [dim]; pages: the sequence's row of the table."""
    page = pages[position // PAGE_SIZE]
    offset = position % PAGE_SIZE
    stride = 1 if sparse else PAGE_SIZE
    keys = pool[0, page, head].reshape(-1)[offset * pool.shape[4] if sparse else offset :]
    line = pool[1, page, head, offset]
    _encode(key, scales, 0, head, line)  # A vector at a time, where the value will lie.
    for i in range(len(key)):
        keys[uint64(i * stride)] = line[i]
    if len(key) % 2:  # Products may take a key's channels in pairs.
        keys[len(key) * stride] = 0
    _encode(value, scales, 1, head, line)


@numba.njit(inline="always")
def _encode(x: ndarray, scales: ndarray, part: int, head: int, out: ndarray) -> None:
    if len(scales):
        for i in range(len(x)):
            out[i] = encoded(x[i] / scales[part, head, i], out.dtype)
    else:
        for i in range(len(x)):
            out[i] = encoded(x[i], out.dtype)


@kernel(**INNER)
def _store_item(
    item: int,
    keys: ndarray,
    values: ndarray,
    scales: ndarray,
    sparse: bool,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
) -> None:
    row, head = divmod(item, keys.shape[1])
    pages = table[slots[row]]
    position = positions[row]
    _store_head(keys[row, head], values[row, head], scales, pool, pages, position, head, sparse)


@kernel(parallel=True, **JIT)
def store(
    keys: ndarray,
    values: ndarray,
    scales: ndarray,
    sparse: bool,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
) -> None:
    """keys, values: [rows, kv_heads, dim]"""
    rows, kv_heads, _ = keys.shape
    operands = keys, values, scales, sparse, pool, table, slots, positions
    for_each(_store_item, rows * kv_heads, _SHARED_HEADS, operands)


@kernel(**INNER)
def _rotate(x: ndarray, cos_sin: ndarray, gain: ndarray, eps: float, out: ndarray) -> None:
    """Rotate one head, after its norm in place if `gain` has weights."""
    half = len(x) // 2
    if len(gain):
        norm(x, gain, eps, x)
    for low in range(half):
        high = uint64(half + low)  # A signed index may wrap, and would not vectorise.
        cos = cos_sin[low]
        sin = cos_sin[high]
        rotated_low = x[low] * cos - x[high] * sin
        out[high] = x[high] * cos + x[low] * sin
        out[low] = rotated_low


@kernel(**INNER)
def _rotate_store_item(
    item: int,
    qkv: ndarray,
    cos_sin: ndarray,
    norms: ndarray,
    eps: float,
    rope_positions: ndarray,
    scales: ndarray,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    queries: ndarray,
) -> None:
    """One row's key, value and queries for one KV head. qkv: [rows, heads + 2 * kv_heads, dim]"""
    heads = queries.shape[1]
    kv_heads = pool.shape[2]
    group = heads // kv_heads
    row, kv_head = divmod(item, kv_heads)
    angles = cos_sin[rope_positions[row]]
    for head in range(kv_head * group, (kv_head + 1) * group):
        _rotate(qkv[row, head], angles, norms[0], eps, queries[row, head])
    key = qkv[row, kv_head * group]  # This query is spent. In place, the loop would not vectorise.
    value = qkv[row, heads + kv_heads + kv_head]
    _rotate(qkv[row, heads + kv_head], angles, norms[1], eps, key)
    _store_head(key, value, scales, pool, table[slots[row]], positions[row], kv_head, False)


@kernel(parallel=True, **JIT)
def rotate_store(
    qkv: ndarray,
    cos_sin: ndarray,
    norms: ndarray,
    eps: float,
    rope_positions: ndarray,
    scales: ndarray,
    pool: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    queries: ndarray,
) -> None:
    """[rows, (heads + 2 * kv_heads) * dim] -> [rows, heads, dim]. norms: [2, dim], or [2, 0]."""
    rows, heads, dim = queries.shape
    kv_heads = pool.shape[2]
    operands = (
        qkv.reshape(rows, heads + 2 * kv_heads, dim),
        cos_sin,
        norms,
        eps,
        rope_positions,
        scales,
        pool,
        table,
        slots,
        positions,
        queries,
    )
    for_each(_rotate_store_item, rows * kv_heads, _SHARED_HEADS, operands)
