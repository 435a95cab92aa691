"""Both ends of the ways from GPU to GPU: memory that two processes share, and a link.

On a CPU the same code runs over shared memory and gloo.
"""

import asyncio
import inspect
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from hocket.actors.channel import Address
from hocket.actors.supervision.parcels import Shared, TransportError
from hocket.runtime.comms.collectives import join_group
from hocket.runtime.devices.scopes import within


def card_of(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


@contextmanager
def transporting() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:  # as CUDA, NCCL, gloo and timeouts fail
        raise TransportError(repr(error)) from error


def share(flat: Tensor) -> Shared:
    """For one `open_shared`: torch counts each export once, and frees the memory after the last."""
    with transporting():
        return Shared(bytes(ForkingPickler.dumps(reduce_tensor(flat))))


def open_shared(shared: Shared, device: torch.device) -> Tensor:
    """`device` is this process's name for the card. The handle came in a call of the engine's."""
    with transporting():
        rebuild, given = pickle.loads(shared.handle)
        arguments = inspect.signature(rebuild).bind(*given).arguments
        if "storage_device" in arguments:
            arguments["storage_device"] = device.index
        return rebuild(**arguments)


class DeviceLink:
    """From the engine's process, which is rank 0, to one shard."""

    def __init__(
        self, store: Address, rank: int, host: str, device: torch.device, timeout: float
    ) -> None:
        """This blocks until the other end has come."""
        self.device = device
        self._timeout = timeout
        nccl = str(device) if device.type == "cuda" else None
        with transporting():
            self._group = join_group(store, rank, 2, host, nccl, "", timedelta(seconds=timeout))

    async def move(self, flat: Tensor) -> None:
        """Sends it, or fills it. The hosts meet first, since a kernel spins while it waits."""
        with transporting():
            async with asyncio.timeout(self._timeout):
                await self._group.meet()
                await within(self._scope, self._group.deliver(flat))

    def close(self) -> None:
        """This blocks."""
        self._group.close()

    def _scope(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
