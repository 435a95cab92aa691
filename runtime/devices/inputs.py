"""The integers that a device's graphs read, in one buffer whose address stays.

Each kind of graph reserves a part. Whatever has been written to any part travels in one upload.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_CAPACITY = 1 << 17  # values: over twice what the largest graphs of two models and a head need


class GraphInputs:
    """The host keeps a copy, so an upload may span values that have not changed.

    Graphs must therefore only read the buffer.
    """

    def __init__(
        self, device: torch.device, upload_into: Callable[[Tensor, np.ndarray], None]
    ) -> None:
        self._buffer = torch.zeros(_CAPACITY, dtype=torch.int64, device=device)
        self._host = np.zeros(_CAPACITY, np.int64)
        self._upload_into = upload_into
        self._reserved = 0
        self._changed_start = _CAPACITY
        self._changed_stop = 0

    def reserve(self, count: int) -> int:
        """Where a part of so many values starts: on a 16-byte boundary, as `Packer` needs."""
        start = self._reserved
        self._reserved += count + count % 2
        assert self._reserved <= _CAPACITY
        return start

    def view(self, start: int, count: int) -> Tensor:
        return self._buffer[start : start + count]

    def write(self, start: int, values: np.ndarray) -> None:
        """The device has them after the next `flush`."""
        stop = start + len(values)
        self._host[start:stop] = values
        self._changed_start = min(self._changed_start, start)
        self._changed_stop = max(self._changed_stop, stop)

    def flush(self) -> None:
        """Before each replay. It does nothing if nothing has been written."""
        if self._changed_stop:
            changed = slice(self._changed_start, self._changed_stop)
            self._upload_into(self._buffer[changed], self._host[changed])
            self._changed_start = _CAPACITY
            self._changed_stop = 0
