"""A running replica, as its engine sees it: a channel, and actors to watch."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from hocket.actors.channel import Channel, ChannelClosedError
from hocket.actors.hosts.host import Placement
from hocket.actors.tasks import cancel
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Report
from hocket.runtime.settings import EngineInfo

_ECHO_SECONDS = 0.2  # one failure soon causes others; this long is waited for the first cause


@dataclass(frozen=True)
class Replica:
    info: EngineInfo
    placement: Placement
    channel: Channel[Report]
    actors: dict[asyncio.Task[None], str]

    async def on_shards(self, method: str, *args: Any) -> None:
        """Even if one shard fails, this returns only when none is at work."""
        calls = (shard.call(method, *args) for shard in self.placement.shards)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def watch(self, deliver: Callable[[Report], None]) -> None:
        """Pass on the scheduler's reports until something fails, then raise `EngineError`."""

        async def receive() -> None:
            while True:
                deliver(await self.channel.receive())

        receiving = asyncio.create_task(receive())
        tasks = {**self.actors, receiving: "the engine"}
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_ECHO_SECONDS)
            failures = [(tasks[task], task.exception()) for task in tasks if task.done()]
        finally:
            await cancel(receiving)
        # A death explains a raised error, and either explains a closed channel.
        name, cause = min(
            failures,
            key=lambda f: (isinstance(f[1], ChannelClosedError), not isinstance(f[1], EngineError)),
        )
        plain = isinstance(cause, EngineError | ChannelClosedError)
        raise EngineError(str(cause) if plain else f"{name} failed: {cause!r}") from cause


@asynccontextmanager
async def supervised(
    placement: Placement, channel: Channel[Report], info: EngineInfo
) -> AsyncIterator[Replica]:
    """Sets the actors serving."""
    names = placement.named()
    actors = {asyncio.create_task(actor.call("serve")): name for actor, name in names.items()}
    try:
        yield Replica(info, placement, channel, actors)
    finally:
        await asyncio.gather(*map(cancel, actors))
        channel.close()
        # Under the local executor, these tasks' tracebacks would keep the weights and the pool.
        for task in actors:
            if not task.cancelled() and (error := task.exception()):
                traceback.clear_frames(error.__traceback__)
        actors.clear()
