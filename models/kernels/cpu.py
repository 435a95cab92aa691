"""`Ops` for the CPU, compiled by Numba on first use and cached on disk. Activations are fp32."""

from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, ndarray, uint32
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hocket.models.batch import Batch
from hocket.models.kernels.cpu_matmul import PackedMatrix
from hocket.models.kernels.ops import Rotation

# Sums may be reordered so that they vectorise; infinities keep their meaning.
_JIT: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32
    tile_rows = range(24, 1 << 30)
    host_reads_are_free = True

    def __init__(self, weights: torch.dtype) -> None:
        self._weights = weights

    def matrix(self, outputs: int, inputs: int) -> PackedMatrix:
        return PackedMatrix(outputs, inputs, self._weights)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.from_numpy(_add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(_silu_mul(gate_up.numpy()))

    def attention(self, qkv: Tensor, rotation: Rotation, batch: Batch, layer: int) -> Tensor:
        kv, table = batch.kv.numpy()[layer], batch.page_table.numpy()
        slots, positions = batch.slots.numpy(), batch.positions.numpy()
        vectors = qkv.numpy().reshape(len(slots), -1, kv.shape[-1])
        if rotation.norms is not None:
            _norm_heads(vectors, kv.shape[2], rotation.norms.numpy(), rotation.eps)
        queries = _rotate_store(vectors, rotation.cos_sin.numpy(), kv, table, slots, positions)
        out = np.empty_like(queries)
        _attend_singles(queries, kv, table, slots, positions, batch.singles.numpy(), out)
        for first, count in batch.tiles.tolist():
            context = _gather(kv, table[slots[first]], positions[first] + count)
            out[first : first + count] = _attend_tile(queries[first : first + count], context)
        return torch.from_numpy(out.reshape(len(out), -1))

    def gumbel_argmax(self, logits: Tensor, streams: Tensor) -> Tensor:
        return torch.from_numpy(_gumbel_argmax(logits.numpy(), streams.numpy()))


def _attend_tile(queries: ndarray, context: ndarray) -> ndarray:
    """queries: [rows, heads, head_dim], the last positions of context [2, kv_heads, n, head_dim]"""
    rows, length = len(queries), context.shape[2]
    keys, values = torch.from_numpy(context).unsqueeze(1)
    mask = None if rows == length else torch.full((rows, length), -np.inf).triu_(length - rows + 1)
    heads_first = torch.from_numpy(queries).transpose(0, 1).unsqueeze(0)
    out = scaled_dot_product_attention(
        heads_first, keys, values, mask, is_causal=mask is None, enable_gqa=True
    )
    return out[0].transpose(0, 1).numpy()


@numba.njit(cache=True, fastmath={"contract"})
def _exp(x: Any) -> Any:
    """exp to within two roundings, written out because a call to libm would not vectorise."""
    x = min(max(x, float32(-60)), float32(60))  # far from slow subnormal numbers
    power = np.floor(x * float32(1.442695041) + float32(0.5))
    rest = x - power * float32(0.693359375) + power * float32(2.12194440e-4)  # ln 2, in two parts
    series = float32(1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + float32(term)
    return series * np.int32((np.int32(power) + 127) << 23).view(float32)


@numba.njit(**_JIT)
def _norm(x: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    squares = float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = float32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@numba.njit(**_JIT)
def _add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float) -> ndarray:
    out = np.empty_like(x)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            residual[row, i] += x[row, i]
        _norm(residual[row], weight, eps, out[row])
    return out


@numba.njit(**_JIT)
def _silu_mul(gate_up: ndarray) -> ndarray:
    width = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), width), float32)
    for row in range(len(out)):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            out[row, i] = gate[i] * up[i] / (float32(1) + _exp(-gate[i]))
    return out


@numba.njit(**_JIT)
def _norm_heads(vectors: ndarray, kv_heads: int, norms: ndarray, eps: float) -> None:
    heads = vectors.shape[1] - 2 * kv_heads
    for row in range(len(vectors)):
        for head in range(heads + kv_heads):
            _norm(vectors[row, head], norms[int(head >= heads)], eps, vectors[row, head])


@numba.njit(**_JIT)
def _rotate(x: ndarray, cos_sin: ndarray, out: ndarray) -> None:
    half = len(x) // 2
    low, high, cos, sin, upper = x[:half], x[half:], cos_sin[:half], cos_sin[half:], out[half:]
    for i in range(half):
        out[i] = low[i] * cos[i] - high[i] * sin[i]
    for i in range(half):
        upper[i] = high[i] * cos[i] + low[i] * sin[i]


@numba.njit(**_JIT)
def _rotate_store(
    vectors: ndarray, cos_sin: ndarray, kv: ndarray, table: ndarray, slots: ndarray, at: ndarray
) -> ndarray:
    _, _, kv_heads, page_size, dim = kv.shape
    heads = vectors.shape[1] - 2 * kv_heads
    queries = np.empty((len(vectors), heads, dim), float32)
    for row in range(len(vectors)):
        page, offset = table[slots[row], at[row] // page_size], at[row] % page_size
        for head in range(heads):
            _rotate(vectors[row, head], cos_sin[at[row]], queries[row, head])
        for head in range(kv_heads):
            _rotate(vectors[row, heads + head], cos_sin[at[row]], kv[0, page, head, offset])
            for i in range(dim):
                kv[1, page, head, offset, i] = vectors[row, heads + kv_heads + head, i]
    return queries


@numba.njit(**_JIT)
def _gather(kv: ndarray, pages: ndarray, length: int) -> ndarray:
    _, _, kv_heads, page_size, dim = kv.shape
    context = np.empty((2, kv_heads, length, dim), float32)
    for kind, head, position in np.ndindex(2, kv_heads, length):
        source = kv[kind, pages[position // page_size], head, position % page_size]
        for i in range(dim):
            context[kind, head, position, i] = source[i]
    return context


@numba.njit(**_JIT)
def _attend_group(
    queries: ndarray, kv: ndarray, head: int, pages: ndarray, length: int, out: ndarray
) -> None:
    """One row's query heads [group, head_dim] that share a KV head."""
    group, dim = queries.shape
    page_size = kv.shape[3]
    scores = np.empty((group, length), float32)
    for start in range(0, length, page_size):
        keys = kv[0, pages[start // page_size], head]
        for member in range(group):
            for offset in range(min(page_size, length - start)):
                dot = float32(0)
                for i in range(dim):
                    dot += queries[member, i] * keys[offset, i]
                scores[member, start + offset] = dot
    for member in range(group):
        weights, top, total = scores[member], scores[member].max(), float32(0)
        for position in range(length):
            weights[position] = _exp((weights[position] - top) * float32(dim**-0.5))
            total += weights[position]
        weights /= total
    out[:] = 0
    for start in range(0, length, page_size):
        values = kv[1, pages[start // page_size], head]
        for member in range(group):
            for offset in range(min(page_size, length - start)):
                weight = scores[member, start + offset]
                for i in range(dim):
                    out[member, i] += weight * values[offset, i]


@numba.njit(parallel=True, **_JIT)
def _attend_singles(
    queries: ndarray,
    kv: ndarray,
    table: ndarray,
    slots: ndarray,
    at: ndarray,
    rows: ndarray,
    out: ndarray,
) -> None:
    kv_heads = kv.shape[2]
    group = queries.shape[1] // kv_heads
    for item in numba.prange(kv_heads * len(rows)):
        head, index = divmod(np.int64(item), len(rows))
        row, first, last = rows[index], head * group, (head + 1) * group
        pages = table[slots[row]]
        _attend_group(queries[row, first:last], kv, head, pages, at[row] + 1, out[row, first:last])


@numba.njit(cache=True)
def _mix(value: Any) -> Any:
    x = uint32(value)
    x = uint32((x ^ (x >> uint32(16))) * uint32(0x85EBCA6B))
    x = uint32((x ^ (x >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(x ^ (x >> uint32(16)))


@numba.njit(cache=True, nogil=True)
def _gumbel_argmax(logits: ndarray, streams: ndarray) -> ndarray:
    tokens = np.empty(len(logits), np.int64)
    for row in range(len(logits)):
        key0, key1, position = streams[row]
        tokens[row] = np.argmax(logits[row])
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
