"""A CPU's regions: anonymous mappings in huge pages, which are saved to files."""

import ctypes
import io
import mmap
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from hocket.models.weights.scratch import naming_the_disk
from hocket.runtime.devices.cgroups import available_memory
from hocket.runtime.devices.regions import require

_HUGE_PAGE = 2 << 20
_MOST_FILES = 8


class CpuBackend:
    def __init__(self, neighbours: int) -> None:
        self._neighbours = neighbours

    def block(self, least: int) -> "_Mapping":
        return _Mapping(least)

    def save(self, runs: Sequence[Tensor]) -> "_Files":
        with naming_the_disk():
            return _Files(runs)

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


class _Files:
    """One for each thread, since writes to one file take turns.

    They have no names, so not even a killed process leaves them behind.
    """

    def __init__(self, runs: Sequence[Tensor]) -> None:
        self._files: list[io.BufferedRandom] = []
        self._close = weakref.finalize(self, _close, self._files)
        try:
            for _ in range(min(torch.get_num_threads(), len(runs), _MOST_FILES)):
                self._files.append(tempfile.TemporaryFile())  # noqa: SIM115
            self._side_by_side(_write, runs)
        except BaseException:
            self.close()
            raise

    def restore(self, runs: Sequence[Tensor]) -> None:
        self._side_by_side(_read, runs)

    def close(self) -> None:
        self._close()

    def _side_by_side(self, work: Callable[..., None], runs: Sequence[Tensor]) -> None:
        count = len(self._files)
        largest_first = sorted(runs, key=len, reverse=True)
        shares = [largest_first[first::count] for first in range(count)]
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(work, self._files, shares))


def _write(file: io.BufferedRandom, runs: list[Tensor]) -> None:
    for run in runs:
        file.write(run.numpy().data)
    file.flush()


def _read(file: io.BufferedRandom, runs: list[Tensor]) -> None:
    file.seek(0)
    for run in runs:
        if file.readinto(run.numpy().data) != len(run):
            raise EOFError("a file of saved weights has been cut short")


def _close(files: list[io.BufferedRandom]) -> None:
    for file in files:
        with suppress(OSError):  # On a full disk it cannot flush, but is closed all the same.
            file.close()
