"""Where a device's matrices get their memory."""

from typing import Protocol

import torch
from torch import Tensor


class Storage(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Contiguous, from the start of a cache line."""


class TorchStorage:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, device=self._device, dtype=dtype)
