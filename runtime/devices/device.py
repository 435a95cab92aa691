"""How a step reaches its device: streams, transfers, graphs and memory."""

import ctypes
import gc
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hocket.models.kernels.ops import Ops
from hocket.models.kernels.same_bits import same_bits
from hocket.runtime.comms.events import Done, PolledEvent
from hocket.runtime.devices.cgroups import available_memory, limit_threads, total_memory
from hocket.runtime.devices.cpu_memory import CpuBackend
from hocket.runtime.devices.cuda_memory import CudaBackend
from hocket.runtime.devices.inputs import GraphInputs
from hocket.runtime.devices.memory import DeviceMemory, FixedMemory
from hocket.runtime.devices.scopes import run_now
from hocket.runtime.errors import EngineError

logger = logging.getLogger(__name__)

Work = Callable[[], Awaitable[Tensor]]

_CPU_KV_BYTES = 512 << 20
_MALLOC = {-1: 128 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


class Device(Protocol):
    ops: Ops
    memory: DeviceMemory | FixedMemory
    inputs: GraphInputs
    graph_sizes: Sequence[int]  # rising counts of rows, for which a decode step gains from a graph
    mixed_graph_sizes: Sequence[int]  # the same for a step with prompts
    patience: float  # seconds for which a forward may keep the event loop to itself

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The thread-local state that a step's tensor operations need."""

    def upload(self, array: np.ndarray) -> Tensor:
        """The caller must not change `array` afterwards."""

    def upload_into(self, tensor: Tensor, array: np.ndarray) -> None:
        """Of the same shape and dtype. The caller may change `array` at once."""

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Awaitable[None]]:
        """Host tensors, and the event after which they may be read."""

    def capture(self, work: Work) -> Work:
        """Record `work`. Each replay overwrites the results of all captured work."""

    def kv_bytes(self, one_sequence: int, utilization: float, share: float = 1.0) -> int:
        """Memory for the KV pools on this device, given what the longest sequence needs."""

    def take_peak(self) -> int:
        """The most bytes that tensors held since the last call, beyond those that they hold now."""

    def mark(self) -> None:
        """Once the work launched so far is finished, that is progress."""

    def advanced(self) -> bool:
        """Whether there has been progress since the last call. For a thread beside the steps'."""


class CpuDevice:
    graph_sizes: Sequence[int] = range(1, 17)  # Padding would cost as much as real rows do.
    mixed_graph_sizes: Sequence[int] = ()
    patience = 0.01

    def __init__(
        self, dtype: torch.dtype, batch_invariant: bool = False, neighbours: int = 1
    ) -> None:
        from hocket.models.kernels.cpu.ops import CpuOps
        from hocket.models.kernels.cpu.recording import Pool

        self.ops: Ops = CpuOps(dtype, batch_invariant)
        self.memory: DeviceMemory | FixedMemory = DeviceMemory(self.ops, CpuBackend(neighbours))
        self.inputs = GraphInputs(self.ops.device, self.upload_into)
        self._graph_pool = Pool()
        self._working = False
        self._marked = False

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._working = True
        try:
            with torch.inference_mode(), same_bits(self.ops):
                yield
        finally:
            self._working = False

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def upload_into(self, tensor: Tensor, array: np.ndarray) -> None:
        tensor.copy_(torch.from_numpy(array))

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Awaitable[None]]:
        return tensors, Done()

    def capture(self, work: Work) -> Work:
        from hocket.runtime.devices.cpu_graph import CpuGraph

        return CpuGraph(work, self._graph_pool, self.patience)

    def kv_bytes(self, one_sequence: int, utilization: float, share: float = 1.0) -> int:
        wanted = one_sequence * 5 // 4  # The rest holds other sequences' windows and states.
        return min(max(_CPU_KV_BYTES, wanted), available_memory() // 2)

    def take_peak(self) -> int:
        return 0  # Its pools leave half the memory, so nothing is counted.

    def mark(self) -> None:
        self._marked = True

    def advanced(self) -> bool:
        from hocket.models.kernels.cpu.progress import take_progress

        if self._marked:
            self._marked = False
            return True
        # The kernels' flag is the process's, and other replicas may share that.
        return self._working and take_progress()


class CudaDevice:
    """Pinned buffers come from torch's host allocator, which reuses one only after its copy."""

    graph_sizes: Sequence[int] = (
        1,
        2,
        4,
        *range(8, 128, 8),
        *range(128, 256, 16),
        *range(256, 513, 32),
    )
    # A product's tiles are 64 or 128 rows high, so such padding costs little.
    mixed_graph_sizes: Sequence[int] = (
        16,
        32,
        64,
        96,
        *range(128, 512, 64),
        *range(512, 1025, 128),
    )
    patience = 0.001  # The last step's tokens arrive while this one is being launched.

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch_invariant: bool = False
    ) -> None:
        from hocket.models.kernels.cuda.ops import CudaOps

        self.ops: Ops = CudaOps(device, dtype, batch_invariant)
        self.memory = _cuda_memory(self.ops, device)
        self._device = device
        self._compute = torch.cuda.Stream(device)
        self._copy = torch.cuda.Stream(device)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._graph_results: dict[tuple[torch.dtype, torch.Size], Tensor] = {}
        self._marks: deque[torch.cuda.Event] = deque()
        with torch.cuda.stream(self._compute):
            self.inputs = GraphInputs(device, self.upload_into)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            torch.inference_mode(),
            torch.cuda.device(self._device),
            torch.cuda.stream(self._compute),
            same_bits(self.ops),
        ):
            yield

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def upload_into(self, tensor: Tensor, array: np.ndarray) -> None:
        tensor.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Awaitable[None]]:
        self._copy.wait_stream(self._compute)
        with torch.cuda.stream(self._copy):
            # A non-blocking copy to the host lands in pinned memory.
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(self._copy)
        return copies, PolledEvent(self._copy)

    def capture(self, work: Work) -> Work:
        # Kernels compile, and libraries set themselves up, outside the capture.
        result = self._result_like(run_now(work()))
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets NCCL's watchdog thread go on querying its events.
        with torch.cuda.graph(
            graph, self._graph_pool, self._compute, capture_error_mode="thread_local"
        ):
            result.copy_(run_now(work()))

        async def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _result_like(self, example: Tensor) -> Tensor:
        """Graphs share these, or each would keep its own result's memory for good."""
        kind = example.dtype, example.shape[1:]
        if kind not in self._graph_results or len(self._graph_results[kind]) < len(example):
            self._graph_results[kind] = example.new_empty(example.shape)
        return self._graph_results[kind][: len(example)]

    def kv_bytes(self, one_sequence: int, utilization: float, share: float = 1.0) -> int:
        """Called after the largest step has run, while the allocator still holds its memory."""
        free, total = torch.cuda.mem_get_info(self._device)
        room = free - total * (1 - utilization)
        if share < 1:  # Those with the other shares may not have taken their memory yet.
            own = torch.cuda.memory_reserved(self._device) + self.memory.nbytes
            room = min(room, total * utilization * share - own)
        return int(room)

    def take_peak(self) -> int:
        device = self._device
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak

    def mark(self) -> None:
        self._marks.append(self._compute.record_event())

    def advanced(self) -> bool:
        """Launching is no progress, and neither is a collective that spins."""
        passed = False
        with torch.cuda.device(self._device):
            while self._marks and self._marks[0].query():
                self._marks.popleft()
                passed = True
        return passed


def _cuda_memory(ops: Ops, device: torch.device) -> DeviceMemory | FixedMemory:
    """An engine that never sleeps must not depend on the driver's virtual memory."""
    try:
        return DeviceMemory(ops, CudaBackend(device))
    except Exception as error:
        logger.info("%s cannot sleep: %r", device, error)
        return FixedMemory(repr(error))


async def read(device: Device, *tensors: Tensor) -> list[Tensor]:
    """Host copies, once all the work that was launched before is finished."""
    copies, arrived = device.download(list(tensors))
    await arrived
    return copies


def open_device(
    name: str, dtype: str, threads: int | None, neighbours: int = 1, batch_invariant: bool = False
) -> Device:
    """Call this on the thread that will run the steps: thread counts are its own.

    With `threads` None, this shard's neighbours take turns on that thread and share torch's count.
    """
    device = torch.device(name)
    if device.type == "cuda":
        _require_cuda()
        torch.cuda.empty_cache()  # What torch has cached would count as taken.
        return CudaDevice(device, getattr(torch, dtype), batch_invariant)
    import numba

    # Otherwise each layer's activations go back to the system, and come again as page faults.
    for option, size in _MALLOC.items():
        ctypes.CDLL(None).mallopt(option, size)
    count = limit_threads(threads or torch.get_num_threads(), neighbours if threads else 1)
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # Last: as Numba starts, it resets the count of their OpenMP.
    return CpuDevice(getattr(torch, dtype), batch_invariant, neighbours)


def measure_memory(name: str) -> tuple[int, int]:
    """The bytes that are free on a device, and all that it has."""
    if name == "cpu":
        return available_memory(), total_memory()
    _require_cuda()
    return torch.cuda.mem_get_info(name)


def _require_cuda() -> None:
    if not torch.cuda.is_available():
        raise EngineError('this build of torch cannot use the GPU; set device="cpu"')


def release_memory() -> None:
    """Give the GPU back what a dropped runner held."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
