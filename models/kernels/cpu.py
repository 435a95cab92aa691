"""`Ops` for the CPU, compiled by Numba on first use and cached on disk. Activations are fp32."""

from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, int64, ndarray, uint32, uint64
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.cpu_matmul import PackedMatrix
from hocket.models.kernels.cpu_tiles import product
from hocket.models.kernels.ops import Rotation
from hocket.models.spec import PAGE_SIZE

# Sums may be reordered so that they vectorise; infinities keep their meaning.
_JIT: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
_NO_NORMS = np.zeros((2, 0), float32)
_SHARED_ROWS = 16  # fewer are not worth waking the other threads for
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32
    tile_rows = range(2, 17)
    host_reads_are_free = True

    def __init__(self, weights: torch.dtype) -> None:
        self._weights = weights

    def matrix(self, outputs: int, inputs: int) -> PackedMatrix:
        return PackedMatrix(outputs, inputs, self._weights)

    def kv_pool(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        lanes = -(-head_dim // PAGE_SIZE) * PAGE_SIZE
        return torch.empty(layers, 2, pages, kv_heads, PAGE_SIZE, lanes)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.from_numpy(_add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(_silu_mul(gate_up.numpy()))

    def attention(self, qkv: Tensor, rotation: Rotation, batch: Batch, layer: int) -> Tensor:
        if not batch.memo:  # Views and the list of work are made once for all layers.
            tiles, singles = batch.tiles.numpy(), batch.singles.numpy()
            runs = np.concatenate([tiles, np.stack([singles, np.ones_like(singles)], axis=1)])
            tensors = batch.kv, batch.page_table, batch.slots, batch.positions
            batch.memo.extend([*(tensor.numpy() for tensor in tensors), runs])
        kv, *paging = batch.memo
        norms = _NO_NORMS if rotation.norms is None else rotation.norms.numpy()
        rotating = rotation.cos_sin.numpy(), norms, rotation.eps
        return torch.from_numpy(_attention(qkv.numpy(), *rotating, kv[layer], *paging))

    def gumbel_argmax(self, logits: Tensor, streams: Tensor) -> Tensor:
        return torch.from_numpy(_gumbel_argmax(logits.numpy(), streams.numpy()))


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
def _add_norm_row(x: ndarray, residual: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    for i in range(len(x)):
        residual[i] += x[i]
    _norm(residual, weight, eps, out)


@numba.njit(parallel=True, **_JIT)
def _add_norm(x: ndarray, residual: ndarray, weight: ndarray, eps: float) -> ndarray:
    out = np.empty_like(x)
    if len(x) < _SHARED_ROWS:
        for row in range(len(x)):
            _add_norm_row(x[row], residual[row], weight, eps, out[row])
    else:
        for index in numba.prange(len(x)):
            _add_norm_row(x[index], residual[index], weight, eps, out[index])
    return out


@numba.njit(**_JIT)
def _silu_mul_row(gate_up: ndarray, out: ndarray) -> None:
    gate, up = gate_up[: len(out)], gate_up[len(out) :]
    for i in range(len(out)):
        out[i] = gate[i] * up[i] / (float32(1) + _exp(-gate[i]))


@numba.njit(parallel=True, **_JIT)
def _silu_mul(gate_up: ndarray) -> ndarray:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), float32)
    if len(out) < _SHARED_ROWS:
        for row in range(len(out)):
            _silu_mul_row(gate_up[row], out[row])
    else:
        for index in numba.prange(len(out)):
            _silu_mul_row(gate_up[index], out[index])
    return out


@numba.njit(**_JIT)
def _rotate(x: ndarray, at: int, cos_sin: ndarray, norm: ndarray, eps: float, out: ndarray) -> None:
    """Rotate the head that starts at `x[at]`, after its norm if `norm` has weights."""
    half = len(cos_sin) // 2
    if len(norm):
        _norm(x[at : at + 2 * half], norm, eps, x[at : at + 2 * half])
    for i in range(half):
        low, high = x[uint64(at + i)], x[uint64(at + half + i)]
        cos, sin = cos_sin[i], cos_sin[uint64(half + i)]
        out[i], out[uint64(half + i)] = low * cos - high * sin, high * cos + low * sin


@numba.njit(**_JIT)
def _attend(
    queries: ndarray, kv: ndarray, head: int, pages: ndarray, start: int, out: ndarray
) -> None:
    """Rows from position `start` on. queries, out: [rows, group, dim] for one KV head."""
    (rows, group, dim), (_, pool, kv_heads, _, lanes) = queries.shape, kv.shape
    length, height, size = start + rows, rows * group, PAGE_SIZE * lanes
    width = -(-length // PAGE_SIZE) * PAGE_SIZE
    scores, mixed = np.empty((height, width), float32), np.empty((height, lanes), float32)
    count = width // PAGE_SIZE
    # Where each page's keys start, then its values, then nothing to prefetch after the last.
    starts = np.empty(2 * count + 1, int64)
    for page in range(count):
        starts[page] = (pages[page] * kv_heads + head) * size
        starts[count + page] = starts[-1] = starts[page] + pool * kv_heads * size
    for page in range(count):
        keys = kv, starts[page], PAGE_SIZE, starts[page + 1] - starts[page]
        target = scores, page * PAGE_SIZE, width
        product(height, PAGE_SIZE, (queries, 0, dim), keys, target, dim, False)
    totals = np.empty(height, float32)
    for row in range(height):
        totals[row] = _softmax(scores[row], start + row // group + 1, float32(dim**-0.5))
    for page in range(count):
        here, at = starts[count + page], page * PAGE_SIZE
        weights, depth = (scores, at, width), min(PAGE_SIZE, length - at)
        for lane in range(0, lanes, PAGE_SIZE):
            values = kv, here + lane, lanes, starts[count + page + 1] - here
            product(height, PAGE_SIZE, weights, values, (mixed, lane, lanes), depth, page > 0)
    for row in range(height):
        for i in range(dim):
            out[row // group, row % group, i] = mixed[row, i] / totals[row]


@numba.njit(**_JIT)
def _softmax(scores: ndarray, visible: int, scale: float) -> float32:
    """Turn scores into weights in place, and return their sum."""
    scores[visible:] = -np.inf
    # Floats order as their bits do, once the negative ones are flipped; integers vectorise.
    bits, best = scores.view(np.int32), np.int32(-(2**31))
    for i in range(len(scores)):
        best = max(best, np.int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    top, total = np.int32(best ^ (best >> 31 & 0x7FFFFFFF)).view(float32), float32(0)
    for i in range(len(scores)):
        scores[i] = _exp((scores[i] - top) * scale)
        total += scores[i]
    scores[visible:] = 0
    return total


@numba.njit(parallel=True, **_JIT)
def _attention(
    qkv: ndarray,
    cos_sin: ndarray,
    norms: ndarray,
    eps: float,
    kv: ndarray,
    table: ndarray,
    slots: ndarray,
    positions: ndarray,
    runs: ndarray,
) -> ndarray:
    """Keys lie transposed in their page, so that its positions are the lanes of one vector."""
    rows, dim, (_, pool, kv_heads, _, lanes) = len(qkv), cos_sin.shape[1], kv.shape
    group = qkv.shape[1] // dim // kv_heads - 2
    keys = kv.reshape(2, pool, kv_heads, lanes, PAGE_SIZE)[0]
    queries = np.empty((kv_heads, rows, group, dim), float32)
    for item in numba.prange(rows * kv_heads):
        row, head = divmod(int64(item), kv_heads)
        source, angles, key = qkv[row], cos_sin[positions[row]], np.empty(dim, float32)
        for member in range(group):
            at = (head * group + member) * dim
            _rotate(source, at, angles, norms[0], eps, queries[head, row, member])
        at = (kv_heads * group + head) * dim
        _rotate(source, at, angles, norms[1], eps, key)
        page, offset = table[slots[row], positions[row] // PAGE_SIZE], positions[row] % PAGE_SIZE
        for i in range(dim):
            keys[page, head, i, offset] = key[i]
            kv[1, page, head, offset, i] = source[at + kv_heads * dim + i]
    out = np.empty((rows, kv_heads, group, dim), float32)
    for item in numba.prange(len(runs) * kv_heads):
        head, turn = divmod(int64(item), len(runs))
        # A thread takes neighbouring items. From both ends in turn, they cost alike.
        run = len(runs) - 1 - turn // 2 if turn % 2 else turn // 2
        first, last = runs[run, 0], runs[run, 0] + runs[run, 1]
        pages = table[slots[first]]
        _attend(queries[head, first:last], kv, head, pages, positions[first], out[first:last, head])
    return out.reshape(rows, -1)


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
