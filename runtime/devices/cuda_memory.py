"""A GPU's regions: the driver's virtual memory, which is saved to pinned memory of the host.

torch's CUDA builds depend on `cuda-bindings`, so this needs no compiler. torch's allocator does not
know these tensors, and only borrows them.
"""

import importlib
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hocket.runtime.devices.cgroups import available_memory
from hocket.runtime.devices.regions import require

_PINNED_PIECE = 16 << 20  # bytes. torch rounds pinned memory up to a power of two.


class CudaBackend:
    def __init__(self, device: torch.device) -> None:
        """Raises unless a block comes through a sleep on this driver."""
        self._device = device
        self._pinned: set[int] = set()  # the sizes of earlier copies
        self._for_steps = 0  # bytes
        self._driver = _Driver(device)
        block = self.block(1)
        tensor = block.bytes(0, 1).fill_(1)
        block.release()
        block.take()
        if tensor.add_(2).item() != 2:
            raise RuntimeError("a tensor does not follow its address")

    def block(self, least: int) -> "_Range":
        # The last blocks are the pools'. What torch has cached by then is a step's peak.
        device = self._device
        self._for_steps = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _Range(self._driver, least)

    def save(self, runs: Sequence[Tensor]) -> "_Pinned":
        """torch keeps pinned memory that is freed, so only a region's first copy takes any."""
        nbytes = sum(map(len, runs))
        if nbytes not in self._pinned:
            require(nbytes, available_memory(), "the host")
        try:
            copy = _Pinned(runs)
        except RuntimeError as error:
            raise MemoryError(f"{nbytes:,} bytes could not be pinned: {error}") from error
        self._pinned.add(nbytes)
        return copy

    def check_room(self, nbytes: int) -> None:
        free, _ = torch.cuda.mem_get_info(self._device)
        require(nbytes + self._for_steps, free, "a shard's GPU")

    def settle(self) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()


class _Driver:
    """One GPU's calls."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        cuda = self._cuda = importlib.import_module("cuda.bindings.driver")
        self._kind = cuda.CUmemAllocationProp()
        self._kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = cuda.CUmemAccessDesc()
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        self.wait()
        minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granule = int(self._call("cuMemGetAllocationGranularity", self._kind, minimum))

    def wait(self) -> None:
        """For all streams. This also gives a new thread torch's context."""
        torch.cuda.synchronize(self.device)

    def reserve(self, nbytes: int) -> int:
        return int(self._call("cuMemAddressReserve", nbytes, 0, 0, 0))

    def free(self, address: int, nbytes: int) -> None:
        self._call("cuMemAddressFree", address, nbytes)

    def map(self, address: int, nbytes: int) -> None:
        handle = self._call("cuMemCreate", nbytes, self._kind, 0)
        try:
            self._call("cuMemMap", address, nbytes, 0, handle, 0)
        finally:  # The mapping alone now holds the memory.
            self._call("cuMemRelease", handle)
        try:
            self._call("cuMemSetAccess", address, nbytes, [self._access], 1)
        except BaseException:
            self.unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        self.wait()
        self._call("cuMemUnmap", address, nbytes)

    def _call(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self._cuda, name)(*args)
        if status == self._cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"{self.device} is out of memory")
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None


class _Range:
    def __init__(self, driver: _Driver, least: int) -> None:
        self._driver = driver
        self.nbytes = -(-least // driver.granule) * driver.granule
        driver.wait()
        self._address = driver.reserve(self.nbytes)
        self._unmap: weakref.finalize[..., _Range] | None = None
        _when_collected(self, driver.free, self._address, self.nbytes)
        self.take()

    def bytes(self, start: int, count: int) -> Tensor:
        interface = {
            "shape": (count,),
            "typestr": "|u1",
            "data": (self._address + start, False),
            "version": 2,
        }
        # The tensor holds what it was made from, and so this block.
        array = SimpleNamespace(__cuda_array_interface__=interface, block=self)
        return torch.as_tensor(array, device=self._driver.device)

    def release(self) -> None:
        if self._unmap:
            self._unmap()
        self._unmap = None

    def take(self) -> None:
        if self._unmap is None:
            self._driver.map(self._address, self.nbytes)
            self._unmap = _when_collected(self, self._driver.unmap, self._address, self.nbytes)
            self.bytes(0, self.nbytes).zero_()


def _when_collected(block: _Range, call: Any, *args: int) -> "weakref.finalize[..., _Range]":
    """An object's callbacks run newest first, so a block is unmapped before it is freed."""
    finalizer = weakref.finalize(block, call, *args)
    finalizer.atexit = False  # The driver may be gone by then.
    return finalizer


class _Pinned:
    """Copies are queued on the current stream. torch reuses their memory only afterwards."""

    def __init__(self, runs: Sequence[Tensor]) -> None:
        self._pieces = [piece.to("cpu", non_blocking=True, copy=True) for piece in _pieces(runs)]

    def restore(self, runs: Sequence[Tensor]) -> None:
        for piece, saved in zip(_pieces(runs), self._pieces, strict=True):
            piece.copy_(saved, non_blocking=True)

    def close(self) -> None:
        self._pieces.clear()


def _pieces(runs: Sequence[Tensor]) -> list[Tensor]:
    return [piece for run in runs for piece in run.split(_PINNED_PIECE)]
