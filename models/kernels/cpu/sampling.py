"""The Numba kernel that samples tokens, with the noise that `Ops.gumbel_argmax` defines."""

from typing import Any

import numpy as np
from numpy import ndarray, uint32

from hocket.models.kernels.cpu.compile import kernel
from hocket.models.kernels.cpu.rows import largest

_SEARCHED = 512  # logits at a time
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))


@kernel()
def _mix(value: Any) -> Any:
    x = uint32(value)
    x = uint32((x ^ (x >> uint32(16))) * uint32(0x85EBCA6B))
    x = uint32((x ^ (x >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(x ^ (x >> uint32(16)))


@kernel()
def _argmax(values: ndarray) -> int:
    best = -np.inf
    first = 0
    for start in range(0, len(values), _SEARCHED):
        top = largest(values[start : start + _SEARCHED])
        if top > best:
            best = top
            first = start
    return first + int(np.argmax(values[first : first + _SEARCHED]))


@kernel(nogil=True)
def gumbel_argmax(logits: ndarray, random_keys: ndarray) -> ndarray:
    tokens = np.empty(len(logits), np.int64)
    for row in range(len(logits)):
        key0, key1, position = random_keys[row]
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
                    best = score
                    tokens[row] = token
    return tokens
