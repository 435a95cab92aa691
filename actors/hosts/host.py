"""What a host gives a replica: its actors, and the location of each shard."""

import asyncio
import importlib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from hocket.actors.names import ReplicaName
from hocket.actors.tasks import off_loop
from hocket.runtime.config import EngineConfig


class Actor(Protocol):
    async def call(self, method: str, *args: Any) -> Any:
        """Raises what the method raised, or `EngineError` if the actor has died."""


@dataclass(frozen=True, kw_only=True)
class ShardLocation:
    """Where a shard runs, and what it may use there."""

    host: str  # the address that the shard listens on
    pid: int
    device: str
    threads: int | None = None  # None leaves torch's setting alone
    neighbours: int = 1  # shards, this one included, that draw on the same memory
    nccl: bool = False
    memory_share: float = 1.0  # of its GPU


@dataclass(frozen=True)
class Placement:
    scheduler: Actor  # on rank 0's host
    shards: list[Actor]
    locations: list[ShardLocation]
    scheduler_pid: int
    # Set whenever the engine has taken outputs. Shards that share its event loop wait for that.
    delivered: asyncio.Event = field(default_factory=asyncio.Event)

    def named(self) -> dict[Actor, str]:
        shards = {shard: f"shard {rank}" for rank, shard in enumerate(self.shards)}
        return {self.scheduler: "the scheduler", **shards}


class Host(Protocol):
    def connected(self) -> AbstractAsyncContextManager[None]: ...

    def room(self, config: EngineConfig) -> int:
        """How many replicas the free GPUs hold; at least one."""

    async def usable_bundles(self, config: EngineConfig, shards: int) -> list[int]:
        """A bundle of `placement_group` for each shard that it holds, and for at least `shards`."""

    def place(
        self, config: EngineConfig, secret: bytes, replica_sizes: tuple[int, ...], name: ReplicaName
    ) -> AbstractAsyncContextManager[Placement]:
        """For vLLM, the scheduler is one actor that holds every device, and there are no shards."""


async def load_host(config: EngineConfig) -> Host:
    """Importing Ray takes a second, and the local executor works without it."""
    name = "ray_actors" if config.executor == "ray" else "local"
    return cast(Host, await off_loop(importlib.import_module, f"{__package__}.{name}"))
