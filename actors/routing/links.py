"""Sets up and takes down the groups over which KV moves from a prefill to a decode replica."""

import asyncio
import itertools
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from hocket.actors.replica import Replica
from hocket.actors.routing.affinity import Endpoint
from hocket.actors.tasks import cancel, together
from hocket.runtime.errors import EngineError
from hocket.runtime.log import ModelLog

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1, 5, 25


class Links:
    """Without a link two replicas still work together: the decode side computes the KV again."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._numbers = itertools.count()
        self._replicas: dict[Endpoint, Replica] = {}
        self._open: dict[tuple[Endpoint, Endpoint], int] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def join(self, endpoint: Endpoint, replica: Replica) -> None:
        self._replicas[endpoint] = replica
        sources = [each for each in self._replicas if each.role == "prefill"]
        targets = [each for each in self._replicas if each.role == "decode"]
        pairs = [pair for pair in itertools.product(sources, targets) if endpoint in pair]
        connected = await together(*(self._connect(*pair) for pair in pairs))
        for pair, succeeded in zip(pairs, connected, strict=True):
            if not succeeded:
                self._in_background(self._reconnect(*pair))

    def leave(self, endpoint: Endpoint) -> None:
        """Ends the transfers that the other sides are still waiting for."""
        self._replicas.pop(endpoint, None)
        for pair in [pair for pair in self._open if endpoint in pair]:
            self._drop(*pair)

    def broke(self, source: Endpoint, target: Endpoint) -> None:
        self._drop(source, target)
        self._in_background(self._reconnect(source, target))

    async def close(self) -> None:
        await asyncio.gather(*map(cancel, list(self._tasks)))

    async def _connect(self, source: Endpoint, target: Endpoint) -> bool:
        """False if it is worth trying again."""
        if source not in self._replicas or target not in self._replicas:
            return True
        sender = self._replicas[source]
        receiver = self._replicas[target]
        number = self._open[source, target] = next(self._numbers)
        try:
            async with asyncio.timeout(self._timeout):
                store = await sender.placement.shards[0].call("open_store", number)
                await together(
                    sender.on_shards("link", number, store, receiver.config, True),
                    receiver.on_shards("link", number, store, sender.config, False),
                )
        except (EngineError, RuntimeError, OSError) as error:
            log = ModelLog(logger, sender.config.name)
            log.warning("Two replicas could not be linked: %r", error)
            self._drop(source, target)
            return False
        if self._open.get((source, target)) == number:
            target.links[source] = number
        return True

    async def _reconnect(self, source: Endpoint, target: Endpoint) -> None:
        for seconds in itertools.chain(_RETRY_SECONDS, itertools.repeat(_RETRY_SECONDS[-1])):
            await asyncio.sleep(seconds)
            if await self._connect(source, target):
                return

    def _drop(self, source: Endpoint, target: Endpoint) -> None:
        target.links.pop(source, None)
        if (number := self._open.pop((source, target), None)) is not None:
            for side in {source, target} & self._replicas.keys():
                self._in_background(_unlink(self._replicas[side], number))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _unlink(replica: Replica, number: int) -> None:
    with suppress(EngineError):  # A dead shard has nothing left to drop.
        await replica.on_shards("unlink", number)
