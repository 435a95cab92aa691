"""Memory that a device can have back for a while, though its tensors keep their addresses.

So graphs and NumPy's views outlast a sleep. A region's tensors must not be touched while it is
released: on a GPU that is a fault.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_SHARED_BLOCK = 64 << 20  # bytes, for tensors of under a quarter of this
_ALIGN = 256  # bytes, as CUDA's own allocations have


class Block(Protocol):
    """A range of addresses, with zeros at first. It is freed with the last of its tensors."""

    nbytes: int

    def bytes(self, start: int, count: int) -> Tensor: ...

    def release(self) -> None:
        """Give its memory back, if it has any."""

    def take(self) -> None:
        """Have zeros again, if it was released. Raises `MemoryError`."""


class Copy(Protocol):
    """Of some runs of bytes, away from their device."""

    def restore(self, runs: Sequence[Tensor]) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    """What sleeping asks of a device."""

    def block(self, least: int) -> Block: ...

    def save(self, runs: Sequence[Tensor]) -> Copy:
        """Raises `MemoryError` or `OSError` if there is no room."""

    def check_room(self, nbytes: int) -> None:
        """Raises `MemoryError` unless so much can be taken."""

    def settle(self) -> None:
        """Wait for the device's work, and give back what its allocator has only cached."""


@dataclass
class _Filling:
    block: weakref.ref[Block]
    room: int
    used: int = 0


class Region:
    """A `Storage` that is saved, released, taken and restored as one, in that order.

    Each of these may be repeated. `restore` undoes a `save`, and `release` a `take`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._fillings: list[_Filling] = []
        self._copy: Copy | None = None
        self._saved_runs: list[Tensor] = []  # They keep their blocks, so the copy still fits.
        self._emptied = False  # since it was last restored
        self.released = False

    @property
    def nbytes(self) -> int:
        return sum(used for _, used in self._blocks())

    @property
    def is_spare(self) -> bool:
        """Whether `release` would lose nothing."""
        return self._emptied or self._copy is not None or not self.nbytes

    @property
    def awaits_restore(self) -> bool:
        return self._emptied and not self.released

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        size = max(-(-nbytes // _ALIGN), 1) * _ALIGN
        for filling in self._fillings:
            if filling.room >= size and (block := filling.block()):
                break
        else:
            block = self._backend.block(size if size >= _SHARED_BLOCK // 4 else _SHARED_BLOCK)
            filling = _Filling(weakref.ref(block), block.nbytes)
            self._fillings.append(filling)
        memory = block.bytes(filling.used, size)
        filling.used += size
        filling.room -= size
        return memory[:nbytes].view(dtype).view(shape)

    def save(self) -> None:
        if not self._emptied and self._copy is None and (runs := self._runs()):
            self._copy = self._backend.save(runs)
            self._saved_runs = runs

    def release(self) -> None:
        self.released = True
        self._emptied = True
        for block, _ in self._blocks():
            block.release()

    def take(self) -> None:
        for block, _ in self._blocks():
            block.take()
        self.released = False

    def restore(self) -> None:
        """What was not saved is zero."""
        if self.released:
            return
        if self._copy and self._emptied:
            self._copy.restore(self._saved_runs)
        self._emptied = False
        self.forget()

    def forget(self) -> None:
        """Drop what was saved."""
        if self._copy:
            self._copy.close()
        self._copy = None
        self._saved_runs = []

    def _blocks(self) -> list[tuple[Block, int]]:
        return [(block, each.used) for each in self._fillings if (block := each.block())]

    def _runs(self) -> list[Tensor]:
        return [block.bytes(0, used) for block, used in self._blocks()]


def require(needed: int, free: int, place: str) -> None:
    if needed > free:
        raise MemoryError(f"{needed:,} bytes are needed on {place}, where only {free:,} are free")
