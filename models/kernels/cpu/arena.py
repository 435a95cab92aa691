"""Memory that steps use again and again: weights in huge pages, and spare buffers.

A small model's matrices are each less than a huge page. In ordinary pages they read a third slower.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from hocket.models.kernels.cpu.rows import aligned

_CHUNK = 16 << 20  # floats. Only those that are handed out are ever touched.
_LINE = 16  # floats in a cache line
_LENT = range(1 << 20, 1 << 26)  # floats. Larger arrays are too rare to be worth keeping.


class Arena:
    """A chunk is freed with the last of the arrays that lie in it."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.float32)

    def floats(self, count: int) -> np.ndarray:
        """Uninitialised, from the start of a cache line."""
        size = (count // _LINE + 1) * _LINE
        if size > _CHUNK // 4:
            return aligned(1, count)[0]
        if size > len(self._free):
            self._free = aligned(1, _CHUNK)[0]
        taken = self._free[:count]
        self._free = self._free[size:]
        return taken

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        memory = torch.from_numpy(self.floats(count * dtype.itemsize // 4 + 1))
        return memory.view(dtype)[:count].view(shape).zero_()


class Spares:
    """Lends large arrays, and takes each back when its last view is gone.

    malloc would return such memory to the system, and every page of the next array would fault.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[np.ndarray]] = defaultdict(list)

    def floats(self, count: int) -> np.ndarray:
        """Uninitialised, from the start of a cache line."""
        if count not in _LENT:
            return aligned(1, count)[0]
        size = power_of_two(count)
        spares = self._by_size[size]
        memory = spares.pop() if spares else aligned(1, size)[0]
        lent = np.frombuffer(memory.data, np.float32, count)  # Views hold this, and not `memory`.
        weakref.finalize(lent, spares.append, memory)
        return lent


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
