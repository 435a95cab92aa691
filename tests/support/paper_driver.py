"""The CUDA driver's virtual memory on the host's pages, with the rules of its documentation.

New memory holds junk, and an address with no access faults, as on a GPU. Where `cuda-bindings` is
installed, the structures and constants are its own.
"""

import ctypes
import enum
import itertools
import mmap
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch

GRANULE = 1 << 20
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_STRUCTURES = "CUmemAllocationProp", "CUmemAccessDesc"
_CONSTANTS = {
    "CUresult": "CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NOT_SUPPORTED",
    "CUmemAllocationType": "CU_MEM_ALLOCATION_TYPE_PINNED",
    "CUmemLocationType": "CU_MEM_LOCATION_TYPE_DEVICE",
    "CUmemAccess_flags": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
    "CUmemAllocationGranularity_flags": "CU_MEM_ALLOC_GRANULARITY_MINIMUM",
}


def _types():
    if find_spec("cuda") and find_spec("cuda.bindings"):
        real = import_module("cuda.bindings.driver")
        return {name: getattr(real, name) for name in [*_STRUCTURES, *_CONSTANTS]}
    structures = dict.fromkeys(_STRUCTURES, lambda: SimpleNamespace(location=SimpleNamespace()))
    return structures | {name: enum.IntEnum(name, each) for name, each in _CONSTANTS.items()}


class PaperDriver:
    device = torch.device("cpu", 0)

    def __init__(self, monkeypatch):
        vars(self).update(_types())
        self.capacity = 1 << 30
        self.reserved = {}  # by address: its pages
        self.mapped = {}  # by address: its size
        self.handles = {}
        self._numbers = itertools.count()
        self._success = self.CUresult.CUDA_SUCCESS
        self._waited = False
        as_tensor = torch.as_tensor

        def borrowing(data, *args, **named):
            if interface := getattr(data, "__cuda_array_interface__", None):
                memory = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
                memory.owner = data
                return torch.frombuffer(memory, dtype=torch.uint8)
            return as_tensor(data, *args, **named)

        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self)
        monkeypatch.setattr(torch, "as_tensor", borrowing)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _: setattr(self, "_waited", True))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 40, 1 << 40))

    @property
    def used(self):
        return sum(self.mapped.values()) + sum(self.handles.values())

    def cuMemGetAllocationGranularity(self, kind, option):
        return self._success, GRANULE

    def cuMemAddressReserve(self, size, alignment, address, flags):
        assert size % GRANULE == alignment == address == flags == 0
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_uint8.from_buffer(pages))
        self.reserved[address] = pages
        _mprotect(address, size, 0)
        return self._success, address

    def cuMemAddressFree(self, address, size):
        assert address not in self.mapped
        assert len(self.reserved.pop(address)) == size
        return (self._success,)

    def cuMemCreate(self, size, kind, flags):
        assert size % GRANULE == flags == kind.location.id == 0
        assert kind.type == self.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert kind.location.type == self.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if self.used + size > self.capacity:
            return self.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        handle = next(self._numbers)
        self.handles[handle] = size
        return self._success, handle

    def cuMemRelease(self, handle):
        del self.handles[handle]
        return (self._success,)

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address not in self.mapped
        assert len(self.reserved[address]) == self.handles[handle] == size
        self.mapped[address] = size
        return (self._success,)

    def cuMemSetAccess(self, address, size, descriptions, count):
        (access,) = descriptions
        assert (self.mapped[address], count, access.location.id) == (size, 1, 0)
        assert access.flags == self.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memset(address, 0xFF, size)
        return (self._success,)

    def cuMemUnmap(self, address, size):
        assert self._waited, "a kernel may still be using it"
        self._waited = False
        assert self.mapped.pop(address) == size
        _mprotect(address, size, 0)
        return (self._success,)
