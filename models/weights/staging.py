"""Where a shard keeps its slices of a trainer's tensors, from their check until their write."""

import itertools
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from hocket.models.weights.flat import map_file, pack, views_like, write_file
from hocket.models.weights.scratch import Scratch, naming_the_disk

# Given views of a bucket, returns tensors with their values that outlast it.
Keep = Callable[[list[Tensor]], list[Tensor]]

_SPARE = 0.05  # of a GPU's memory, left to the steps and to whoever shares the card


def device_room(device: torch.device) -> int:
    """Bytes that staging may take now. A CPU's staging is in files, which the system can evict."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return free - int(total * _SPARE)


def finish(device: torch.device) -> None:
    """Waits for what this thread has launched there."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Staging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._scratch: Scratch | None = None
        self._numbers = itertools.count()
        self.used_device = False

    def has_room(self, size: int) -> bool:
        return size <= device_room(self._device)

    def on_device(self, slices: list[Tensor]) -> list[Tensor]:
        """Or on disk: another process may have taken the room since it was last asked for."""
        self.used_device = True
        with suppress(torch.OutOfMemoryError):
            if self.has_room(sum(each.nbytes for each in slices)):
                return views_like(pack(slices, self._device), slices)
        return self.on_disk(slices)

    def on_disk(self, slices: list[Tensor]) -> list[Tensor]:
        with naming_the_disk():
            self._scratch = self._scratch or Scratch()
        path = self._scratch.path / str(next(self._numbers))
        write_file(path, slices)
        return views_like(map_file(path), slices)

    def close(self) -> None:
        """Once no tensor that it returned is left."""
        if self._scratch:
            self._scratch.close()
        if self.used_device:
            torch.cuda.empty_cache()  # A trainer on the same card needs that memory next.
