"""A shard's end of an update: takes new weights as they come, and keeps them until the write."""

from typing import Any

from hocket.actors.hosts.host import ShardLocation
from hocket.actors.tasks import off_loop
from hocket.models.weights.bindings import Weights
from hocket.models.weights.update import Update


class Intake:
    def __init__(self, weights: Weights, location: ShardLocation, link_timeout: float) -> None:
        self._weights = weights
        self.update = Update(weights)

    async def take(self, part: Any) -> Any:
        update = self.update
        await (off_loop(update.check) if part is None else off_loop(update.add, part))

    async def drop(self) -> None:
        update = self.update
        self.update = Update(self._weights)
        await off_loop(update.close)

    async def close(self) -> None:
        await self.drop()
