"""A CPU's regions: anonymous mappings in huge pages, which are saved to a file."""

import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from hocket.models.weights.scratch import naming_the_disk
from hocket.runtime.devices.cgroups import available_memory
from hocket.runtime.devices.regions import require

_HUGE_PAGE = 2 << 20


class CpuBackend:
    def __init__(self, neighbours: int) -> None:
        self._neighbours = neighbours

    def block(self, least: int) -> "_Mapping":
        return _Mapping(least)

    def save(self, runs: Sequence[Tensor]) -> "_File":
        with naming_the_disk():
            return _File(runs)

    def check_room(self, nbytes: int) -> None:
        """A host hands out memory that it lacks, and kills the process when that is used."""
        require(nbytes * self._neighbours, available_memory(), "the host")

    def settle(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)


class _Mapping(mmap.mmap):
    nbytes: int

    def __new__(cls, least: int) -> "_Mapping":
        # Whole huge pages, with a little to spare for a vector load that ends past a tensor.
        length = (least + mmap.PAGESIZE + _HUGE_PAGE - 1) // _HUGE_PAGE * _HUGE_PAGE
        self = super().__new__(cls, -1, length, mmap.MAP_PRIVATE)
        self.nbytes = length - mmap.PAGESIZE
        with suppress(OSError):  # A kernel may be built without them.
            self.madvise(mmap.MADV_HUGEPAGE)
        return self

    def bytes(self, start: int, count: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(self, np.uint8, count, start))

    def release(self) -> None:
        self.madvise(mmap.MADV_DONTNEED)

    def take(self) -> None:
        """Pages come back as they are touched."""


class _File:
    """It has no name, so not even a killed process leaves it behind."""

    def __init__(self, runs: Sequence[Tensor]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._close = weakref.finalize(self, _close, self._file)
        try:
            for run in runs:
                self._file.write(run.numpy().data)
            self._file.flush()
        except BaseException:
            self.close()
            raise

    def restore(self, runs: Sequence[Tensor]) -> None:
        self._file.seek(0)
        for run in runs:
            if self._file.readinto(run.numpy().data) != len(run):
                raise EOFError("the file of saved weights has been cut short")

    def close(self) -> None:
        self._close()


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # On a full disk it cannot flush, but is closed all the same.
        file.close()
