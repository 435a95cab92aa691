"""Collectives among a replica's shards. Each starts at once and returns an event to await.

Groups are private objects: `torch.distributed`'s default group belongs to the user's program.
Making and dropping one can block, so both happen off the event loop.
"""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from hocket.runtime.comms.events import Done, FutureEvent, PolledEvent, StreamEvent

_TIMEOUT = timedelta(minutes=10)

Collective = Callable[..., Any]


class Group:
    """The group of one rank, which has nothing to send."""

    rank, size = 0, 1
    capturable = True

    def all_reduce(self, x: Tensor) -> Awaitable[None]:
        return Done()

    def broadcast(self, x: Tensor) -> Awaitable[None]:
        """From rank 0."""
        return Done()

    def deliver(self, x: Tensor) -> Awaitable[None]:
        """A broadcast that the host waits for, so that steps go on meanwhile."""
        return self.broadcast(x)

    async def gather_columns(self, x: Tensor) -> Tensor:
        """[rows, width] on each rank -> [rows, size * width]"""
        return x

    def close(self) -> None:
        pass


class _Peers(Group):
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.rank, self.size = backend.rank(), backend.size()

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        raise NotImplementedError

    def all_reduce(self, x: Tensor) -> Awaitable[None]:
        return self._start(self._backend.allreduce, dist.AllreduceOptions(), [x])

    def broadcast(self, x: Tensor) -> Awaitable[None]:
        return self._start(self._backend.broadcast, dist.BroadcastOptions(), [x])

    async def gather_columns(self, x: Tensor) -> Tensor:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        options = torch._C._distributed_c10d.AllgatherOptions()
        await self._start(self._backend.allgather, options, [parts], [x])
        return torch.cat(parts, dim=1)

    def close(self) -> None:
        del self._backend


class GlooGroup(_Peers):
    capturable = False

    def __init__(
        self, store: dist.Store, rank: int, size: int, host: str, timeout: timedelta
    ) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
        super().__init__(gloo(store, rank, size, options))

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        return FutureEvent(collective(*tensors, options).get_future())


class NcclGroup(_Peers):
    """Collectives run on a communication stream, after what the compute stream has queued."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, link: bool = False
    ) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        # By default a peer's death ends this process. A link must only fail; `deliver` checks.
        with (
            patch.dict(os.environ, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"})
            if link
            else nullcontext()
        ):
            super().__init__(dist.ProcessGroupNCCL(store, rank, size, options))
        # Torch reuses the streams of one priority, and a waiting link must not share a step's.
        self._stream = torch.cuda.Stream(device, priority=-1 if link else -2)

    def _start(self, collective: Collective, options: Any, *tensors: Any) -> Awaitable[None]:
        options.asyncOp = False  # On the current stream, not on one of torch's own.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if work := collective(*tensors, options):
                work.wait()
        return StreamEvent(self._stream)

    def deliver(self, x: Tensor) -> Awaitable[None]:
        self.broadcast(x)
        x.record_stream(self._stream)  # Whoever waits may give up.
        return PolledEvent(self._stream, self._check)

    def _check(self) -> None:
        """An aborted kernel ends too, and leaves garbage."""
        if (error := self._backend.get_error()).name != "SUCCESS":
            raise ConnectionError(f"NCCL reports {error.name}")

    def close(self) -> None:
        self._backend.abort()  # A kernel may be waiting for a peer that is dead.
        super().close()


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
        return Group()
    timeout = link_timeout or _TIMEOUT
    client = dist.PrefixStore(name, dist.TCPStore(*store, is_master=False, timeout=timeout))
    if not nccl_device:
        return GlooGroup(client, rank, size, host, timeout)
    with torch.cuda.device(nccl_device):
        group = NcclGroup(client, rank, size, torch.device(nccl_device), link=bool(link_timeout))
        # NCCL connects at its first collective, which blocks: that must be here, off the loop.
        group.deliver(torch.zeros(1, device=nccl_device))
    return group
