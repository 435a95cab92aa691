"""Collectives among shards. Each starts at once and returns an event to await.

Groups are private objects: `torch.distributed`'s default group belongs to the user's program.
Making and dropping one can block, so both happen off the event loop.
The private names of `torch.distributed` are used in this file alone.
"""

import asyncio
import math
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hocket.runtime.comms.events import Done, FollowedEvent, FutureEvent, StreamEvent

_TIMEOUT = timedelta(minutes=10)
_LINK_CTAS = 8  # A link's kernel leaves the rest of the GPU to the steps.

# Torch's watchdog only records an error: a link's owner then aborts it, and a replica whose own
# collective hangs is replaced as stuck.
_NCCL_WATCHDOG = {
    # 1 and 3 end the process. 2 aborts the kernels, and a step would sample from their garbage.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # After any error the monitor would dump its records, and end the process 480 s later.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog would sleep for that dump, holding a lock that every collective needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_environment_lock = threading.Lock()

Collective = Callable[..., Any]


class Group:
    """The group of one rank, which has nothing to send."""

    rank = 0
    size = 1
    capturable = True

    def all_reduce(self, x: Tensor) -> Awaitable[None]:
        """In place."""
        return Done()

    def all_reduce_in_order(self, x: Tensor) -> Awaitable[None]:
        """In the order of ranks. A ring would start a value's sum at a rank chosen by its place."""
        if self.size <= 2:
            return self.all_reduce(x)
        terms, event = self.gather_rows(x.view(1, -1), [1] * self.size)

        def add() -> None:
            first, *rest = terms.unbind()
            x.view(-1).copy_(sum(rest, first.float()))

        return FollowedEvent(event, add)

    def all_gather(self, x: Tensor) -> tuple[Tensor, Awaitable[None]]:
        """[rows, width] -> [rows, size * width], and the event after which that may be read."""
        return x, Done()

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        """[counts[rank], width] -> [sum(counts), width], and likewise the event."""
        return x, Done()

    def all_to_all(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        """[sum(counts), width] -> [size * counts[rank], width]: rank i gets every rank's part i."""
        return x, Done()

    def broadcast(self, x: Tensor) -> Awaitable[None]:
        """From rank 0."""
        return Done()

    def meet(self) -> Awaitable[None]:
        """Over once every rank's host has called it."""
        return self.all_reduce(torch.zeros(1))

    async def deliver(self, x: Tensor) -> None:
        """A broadcast that the host waits for, so that steps go on meanwhile."""
        await self.broadcast(x)

    def close(self) -> None:
        pass


ALONE = Group()


class _Peers(Group):
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.rank = backend.rank()
        self.size = backend.size()

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        raise NotImplementedError

    def all_reduce(self, x: Tensor) -> Awaitable[None]:
        return self._start(self._backend.allreduce, dist.AllreduceOptions(), [x])

    def broadcast(self, x: Tensor) -> Awaitable[None]:
        return self._start(self._backend.broadcast, dist.BroadcastOptions(), [x])

    def all_gather(self, x: Tensor) -> tuple[Tensor, Awaitable[None]]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        gathered = x.new_empty(len(x), self.size * x.shape[1])
        options = torch._C._distributed_c10d.AllgatherOptions()
        event = self._start(self._backend.allgather, options, [parts], [x])
        return gathered, FollowedEvent(event, lambda: torch.cat(parts, 1, out=gathered))

    def all_to_all(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        return self._swap(x, counts, [counts[self.rank]] * self.size)

    def _swap(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> tuple[Tensor, Awaitable[None]]:
        """Given the rows that go to each rank, and that come from each."""
        out = x.new_empty(sum(received), x.shape[1])
        arguments = out, x, list(received), list(sent)
        return out, self._start(self._backend.alltoall_base, dist.AllToAllOptions(), *arguments)

    def close(self) -> None:
        del self._backend


class GlooGroup(_Peers):
    capturable = False

    def __init__(
        self, store: dist.Store, rank: int, size: int, host: str, timeout: timedelta
    ) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = timeout
        super().__init__(gloo(store, rank, size, options))

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        return FutureEvent(collective(*tensors, options).get_future())

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        """Its own all-gather takes only parts of one size."""
        return self._swap(x.repeat(self.size, 1), [len(x)] * self.size, counts)


class NcclGroup(_Peers):
    """Collectives run on a communication stream, after what the compute stream has queued."""

    _priority = -2

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        super().__init__(dist.ProcessGroupNCCL(store, rank, size, self._options()))
        self._stream = torch.cuda.Stream(device, priority=self._priority)

    def _options(self) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return options

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        options.asyncOp = False  # On the current stream, not on one of torch's own.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if work := collective(*tensors, options):
                work.wait()
        return StreamEvent(self._stream)

    def gather_rows(self, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Awaitable[None]]:
        gathered = x.new_empty(sum(counts), x.shape[1])
        parts = list(gathered.split(list(counts)))
        options = torch._C._distributed_c10d.AllgatherOptions()
        return gathered, self._start(self._backend.allgather, options, [parts], [x])

    def connect(self) -> None:
        """NCCL connects at its first collective, which blocks."""
        first = torch.zeros(1, device=self._stream.device)
        self.broadcast(first)
        first.record_stream(self._stream)

    def close(self) -> None:
        self._backend.abort()  # A kernel may be waiting for a peer that is dead.
        super().close()


class NcclLink(NcclGroup):
    """Two ranks of different replicas. Either may fail, and the other must go on serving.

    Their hosts meet over gloo, since a kernel that waits for its peer spins on the GPU.
    """

    _priority = -1  # Torch reuses the streams of one priority, and a link must not share a step's.

    def __init__(
        self, store: dist.Store, rank: int, device: torch.device, hosts: Group, timeout: timedelta
    ) -> None:
        self._hosts = hosts
        self._timeout = timeout
        super().__init__(store, rank, 2, device)

    def _options(self) -> Any:
        options = super()._options()
        options._timeout = self._timeout
        options.config.blocking = 0  # A blocking call to a dead peer would never return.
        options.config.max_ctas = _LINK_CTAS
        return options

    def meet(self) -> Awaitable[None]:
        return self._hosts.meet()

    async def deliver(self, x: Tensor) -> None:
        self.broadcast(x)
        x.record_stream(self._stream)  # Whoever waits may give up.
        ended = self._stream.record_event()
        while not ended.query():
            if (error := self._backend.get_error()).name != "SUCCESS":
                raise ConnectionError(f"NCCL reports {error.name}")
            await asyncio.sleep(0)
        await self.meet()  # A kernel may also end because its peer aborted, and leave garbage.

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._hosts.close()


def set_nccl_variables(link_timeout: timedelta, concurrent: bool) -> None:
    """Once, before any group, and only in a process that is a shard's own.

    Say `concurrent` if the process will have several groups at work at one time.
    """
    os.environ.update(_NCCL_WATCHDOG)
    os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(math.ceil(link_timeout.total_seconds()))
    if concurrent:  # Without it, the kernels of two groups on one GPU can deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        # A link connects on another thread, and NCCL would fail whatever was launched just then,
        # a step's collective included. That first broadcast may take any place in the order.
        os.environ["NCCL_LAUNCH_RACE_FATAL"] = "0"


@contextmanager
def _watchdog_only_records() -> Iterator[None]:
    """For a group in a trainer's process, whose own groups keep their settings.

    torch reads these as it makes a group.
    """
    with _environment_lock:
        before = {name: os.environ[name] for name in _NCCL_WATCHDOG if name in os.environ}
        os.environ.update(_NCCL_WATCHDOG)
        try:
            yield
        finally:
            for name in _NCCL_WATCHDOG.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def close_together(groups: Sequence[Group]) -> None:
    """Aborting one NCCL group can wait for another's kernel, which only its own abort ends."""
    with ThreadPoolExecutor(max(1, len(groups))) as threads:
        closings = [threads.submit(group.close) for group in groups]
    for closing in closings:
        closing.result()


def open_store(host: str) -> dist.TCPStore:
    """The meeting point of a group. Left to bind by itself, it would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_group(
    store: tuple[str, int] | None,
    rank: int,
    size: int,
    host: str,
    nccl_device: str | None,
    name: str = "",
    link_timeout: timedelta | None = None,
) -> Group:
    """Groups with different names can meet at one store. A link is one between two replicas."""
    if store is None or size == 1:
        return ALONE
    timeout = link_timeout or _TIMEOUT
    client = dist.PrefixStore(name, dist.TCPStore(*store, is_master=False, timeout=timeout))
    if not nccl_device:
        return GlooGroup(client, rank, size, host, timeout)
    device = torch.device(nccl_device)
    with torch.cuda.device(device):
        group: NcclGroup
        if link_timeout:
            hosts = GlooGroup(dist.PrefixStore("hosts", client), rank, size, host, timeout)
            with _watchdog_only_records():
                group = NcclLink(client, rank, device, hosts, timeout)
        else:
            group = NcclGroup(client, rank, size, device)
        group.connect()
    return group
