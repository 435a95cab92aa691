"""Numba kernels over rows of logits: penalties, cuts, the likeliest tokens, and Gumbel-max.

A sort of the vocabulary, or a logarithm for each token, costs as much as a small model does.
So vectorised passes find the few tokens that matter, and only those get such work.
"""

from typing import Any

import numpy as np
from numpy import float32, ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.lanes import total_from
from hocket.models.kernels.cpu.rows import exp, largest
from hocket.models.kernels.cpu.threads import for_each
from hocket.models.kernels.sampling import SlotSettings

_SHARED_ROWS = 2
_BLOCK = 256  # logits that are passed over together if their largest rules them out
_SORTED = 64  # a search ends by sorting about so many logits
_MAX_PASSES = 32  # of a search, which cannot part logits that are tied
_LOWEST = float32(np.finfo(float32).min)
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))
_MIN_NOISE = -3.0
_PENALTIES = SlotSettings._fields.index("presence")  # where they begin in a row


@kernel(**INNER)
def _weigh(logits: ndarray, weights: ndarray, floor: float32) -> tuple[float32, np.int32]:
    """The weight and the count of the tokens that reach `floor`."""
    count = np.int32(0)
    for token in range(len(logits)):
        count = np.int32(count + (logits[token] >= floor))
    return total_from(weights, logits, floor), count


@kernel(**JIT)
def _between(logits: ndarray, low: float32, high: float32) -> ndarray:
    """The tokens from `low` up to but without `high`, likeliest first."""
    tokens = np.empty(len(logits), np.int64)
    count = 0
    for start in range(0, len(logits), _BLOCK):
        block = logits[start : start + _BLOCK]
        if largest(block) >= low:
            for i in range(len(block)):
                tokens[count] = start + i
                count += (block[i] >= low) & (block[i] < high)
    found = tokens[:count]
    return found[np.argsort(-logits[found], kind="mergesort")]


@kernel(**JIT)
def _floor(logits: ndarray, top: float32, weights: ndarray, wanted: float) -> float32:
    """The highest floor that tokens of the `wanted` weight reach. `top` is the largest logit.

    It lies between `low` and `high`, which close in: by growing strides from the top, and then by
    bisection.
    """
    low = _LOWEST
    low_count = len(logits)
    high = float32(np.inf)
    high_count = 0
    high_weight = float32(0)
    stride = float32(4)
    for _ in range(_MAX_PASSES):
        if low_count - high_count <= _SORTED:
            break
        middle = float32(max((low + min(high, top)) / 2, top - stride))
        stride *= float32(2)
        weight, count = _weigh(logits, weights, middle)
        if weight >= wanted:
            low = middle
            low_count = count
        else:
            high = middle
            high_count = count
            high_weight = weight
    for token in _between(logits, low, high):
        high_weight += weights[token]
        if high_weight >= wanted:
            return logits[token]
    return low  # Too few tokens are possible, or the sum has rounded otherwise.


@kernel(**JIT)
def _kth_largest(logits: ndarray, top: float32, k: int) -> float32:
    return _floor(logits, top, np.ones(len(logits), float32), float(k))


@kernel(**JIT)
def _cut(logits: ndarray, top_k: int, top_p: float32, log_min_p: float32) -> None:
    top = largest(logits)
    floor = _LOWEST
    if 0 < top_k < len(logits):
        floor = _kth_largest(logits, top, top_k)
    if top_p < 1:
        chances = np.empty_like(logits)
        for token in range(len(logits)):
            chances[token] = exp(logits[token] - top)
        total = total_from(chances, logits, floor)
        floor = max(floor, _floor(logits, top, chances, float(top_p) * total))
    floor = max(floor, top + log_min_p)
    for token in range(len(logits)):
        logits[token] = float32(-np.inf) if logits[token] < floor else logits[token]


@kernel(**JIT)
def _likeliest_row(row: int, all_logits: ndarray, tokens: ndarray) -> None:
    logits = all_logits[row]
    floor = _kth_largest(logits, largest(logits), tokens.shape[1])
    found = _between(logits, floor, float32(np.inf))
    for place in range(tokens.shape[1]):
        tokens[row, place] = found[place] if place < len(found) else np.argmin(logits)


@kernel(parallel=True, **JIT)
def likeliest(logits: ndarray, count: int) -> ndarray:
    tokens = np.empty((len(logits), count), np.int64)
    for_each(_likeliest_row, len(logits), _SHARED_ROWS, (logits, tokens))
    return tokens


@kernel(**INNER)
def _mix(x: uint32) -> uint32:
    x = uint32((x ^ (x >> uint32(16))) * uint32(0x85EBCA6B))
    x = uint32((x ^ (x >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(x ^ (x >> uint32(16)))


@kernel(**INNER)
def _draw(token: Any, a: uint32, b: uint32) -> uint32:
    """A token's 23 random bits. Its noise rises with them."""
    return uint32(_mix(uint32(_mix(uint32(token ^ a)) + b)) >> uint32(9))


@kernel(**INNER)
def _noise(draw: uint32) -> float:
    return -np.log(-np.log((draw + 0.5) / 2**23))


@kernel(**INNER)
def _noise_bound(draw: uint32) -> float32:
    """Above the noise, with no logarithm: -log(-log(u)) < -log(1 - u).

    A float's bits, read as an integer, are a lower bound of its binary logarithm.
    """
    rest = (float32(2**23 - 0.5) - float32(np.int32(draw))) * float32(2**-23)  # 1 - u
    log2 = float32(float32(rest).view(np.int32)) * float32(2**-23) - float32(127)
    return float32(0.01) - log2 * float32(np.log(2))


@kernel(**JIT)
def _gumbel_argmax(logits: ndarray, noisy: bool, key0: int, key1: int, position: int) -> int:
    tops = np.empty(-(-len(logits) // _BLOCK), float32)
    for block in range(len(tops)):
        tops[block] = largest(logits[block * _BLOCK : (block + 1) * _BLOCK])
    first = int(np.argmax(tops)) * _BLOCK
    token = first + int(np.argmax(logits[first : first + _BLOCK]))
    if not noisy:
        return token
    a = _mix(uint32(key0 + _mix(uint32(position))))
    b = _mix(uint32(key1 ^ a))
    best = logits[token] + _MIN_NOISE
    bounds = np.empty(_BLOCK, float32)
    for block in range(len(tops)):
        if tops[block] + _MAX_NOISE <= best:
            continue
        first = block * _BLOCK
        values = logits[first : first + _BLOCK]
        for i in range(len(values)):
            bounds[i] = values[i] + _noise_bound(_draw(first + i, a, b))
        if largest(bounds[: len(values)]) < float32(best):
            continue
        for i in range(len(values)):
            if bounds[i] >= float32(best):
                score = values[i] + _noise(_draw(first + i, a, b))
                if score > best:
                    best = score
                    token = first + i
    return token


@kernel(**JIT)
def _sample_row(
    row: int,
    all_logits: ndarray,
    slots: ndarray,
    positions: ndarray,
    settings: ndarray,
    vocab: int,
    tokens: ndarray,
) -> None:
    logits = all_logits[row, :vocab]
    key0, key1, noisy, temperature, top_k, top_p, log_min_p = settings[slots[row], :_PENALTIES]
    if temperature != 1:
        for token in range(vocab):
            logits[token] /= float32(temperature)
    if top_k > 0 or top_p < 1 or log_min_p > -np.inf:
        _cut(logits, int(top_k), float32(top_p), float32(log_min_p))
    tokens[row] = _gumbel_argmax(logits, noisy != 0, int(key0), int(key1), positions[row])


@kernel(parallel=True, **JIT)
def sample(
    logits: ndarray, slots: ndarray, positions: ndarray, settings: ndarray, vocab: int
) -> ndarray:
    tokens = np.empty(len(logits), np.int64)
    operands = logits, slots, positions, settings, vocab, tokens
    for_each(_sample_row, len(logits), _SHARED_ROWS, operands)
    return tokens


@kernel(**JIT)
def penalise(
    all_logits: ndarray,
    slots: ndarray,
    positions: ndarray,
    settings: ndarray,
    vocab: int,
    tokens: ndarray,
) -> None:
    """A counter is one more than its token's count in the reply, until its logit has changed."""
    counters = np.zeros(vocab, np.int32)
    for row, slot in enumerate(slots):
        presence, frequency, repetition, own_start, prompt_len = settings[slot, _PENALTIES:]
        if presence == 0 and frequency == 0 and repetition == 1:
            continue
        seen = tokens[slot, int(own_start) : positions[row]]
        for place, token in enumerate(seen):
            if 0 <= token < vocab:
                counters[token] = max(counters[token], 1) + (own_start + place >= prompt_len)
        logits = all_logits[row]
        for token in seen:
            if 0 <= token < vocab and counters[token]:
                count = float32(counters[token] - 1)
                counters[token] = 0
                logit = logits[token]
                logit = logit / float32(repetition) if logit > 0 else logit * float32(repetition)
                logits[token] = logit - float32(frequency) * count - float32(presence * (count > 0))
