"""Runs a replica's actors in this process, on this event loop."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from hocket.actors.copier import Copier
from hocket.actors.hosts.host import Placement, ShardLocation
from hocket.actors.names import ReplicaName
from hocket.actors.scheduler import SchedulerActor
from hocket.actors.shard import Shard
from hocket.actors.tasks import to_the_end
from hocket.actors.vllm import VllmActor
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError


class LocalActor:
    def __init__(self, actor: object) -> None:
        self.actor = actor

    async def call(self, method: str, *args: Any) -> Any:
        return await getattr(self.actor, method)(*args)


connected = nullcontext


def room(config: EngineConfig) -> int:
    return 1


@asynccontextmanager
async def place(
    config: EngineConfig, secret: bytes, replica_sizes: tuple[int, ...], name: ReplicaName
) -> AsyncIterator[Placement]:
    """Shards talk over gloo even on GPUs: one thread cannot drive several NCCL ranks safely."""
    import torch

    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not gpus:
        raise EngineError("device is 'cuda', but torch sees no GPU")
    ranks = range(config.shards)
    devices = [f"cuda:{rank % gpus}" if gpus else "cpu" for rank in ranks]
    locations = [
        ShardLocation(
            host="127.0.0.1",
            pid=os.getpid(),
            device=device,
            neighbours=devices.count(device) * len(replica_sizes),
        )
        for device in devices
    ]
    delivered = asyncio.Event()
    if config.engine == "vllm":
        scheduler = LocalActor(VllmActor(secret))
        shards = []
    else:
        scheduler = LocalActor(SchedulerActor(secret))
        shards = [LocalActor(Shard(secret, Copier(delivered))) for _ in ranks]
    try:
        yield Placement(scheduler, [*shards], locations, os.getpid(), delivered)
    finally:
        # All at once: a rank that waits in a collective is freed when its peer's group closes.
        await to_the_end(asyncio.gather(*(actor.call("close") for actor in [scheduler, *shards])))
