"""What a host gives a replica: its actors, and where each shard sits."""

from dataclasses import dataclass
from typing import Any, Protocol


class Actor(Protocol):
    async def call(self, method: str, *args: Any) -> Any:
        """Raises what the method raised, or `EngineError` if the actor has died."""


@dataclass(frozen=True, kw_only=True)
class Seat:
    host: str  # the address that the shard listens on
    pid: int
    device: str
    threads: int | None = None  # None leaves torch's setting alone
    neighbours: int = 1  # shards, this one included, that draw on the same memory
    nccl: bool = False


@dataclass(frozen=True)
class Placement:
    scheduler: Actor  # on rank 0's host
    shards: list[Actor]
    seats: list[Seat]
