"""A running replica, as its engine sees it: a channel, and actors to watch."""

import asyncio
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from hocket.actors.channel import Channel, ChannelClosedError
from hocket.actors.hosts.host import Placement
from hocket.actors.tasks import cancel, off_loop
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Counters, CountersQuery, Ping, Report
from hocket.runtime.settings import EngineInfo

_ECHO_SECONDS = 0.2  # one failure soon causes others; this long is waited for the first cause
_TICKS = 10


class Replica:
    def __init__(
        self, info: EngineInfo, placement: Placement, channel: Channel[Report], pages: int
    ) -> None:
        self.info, self.placement, self.channel, self.pages = info, placement, channel, pages
        self.actors: dict[asyncio.Future[Any], str] = {}
        self.last_counters = Counters()
        self._queries: deque[asyncio.Future[None]] = deque()
        self._abandoned = asyncio.get_running_loop().create_future()
        self._silent_ticks, self._ended = 0, False

    async def counters(self) -> Counters:
        """With no request open, the answer also means that no step is in flight."""
        if not self._ended:
            self._queries.append(answer := asyncio.get_running_loop().create_future())
            self.channel.send(CountersQuery())
            await answer
        return Counters() if self._ended else self.last_counters

    async def on_shards(self, method: str, *args: Any) -> None:
        """Even if one shard fails, this returns only when none is at work."""
        if self._ended:
            raise EngineError("the replica has ended")
        calls = (shard.call(method, *args) for shard in self.placement.shards)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def load_weights(self, parts: Iterable[object]) -> None:
        """For a replica that does not serve yet."""
        remaining = iter(parts)
        while part := await off_loop(next, remaining, None):
            await self.on_shards("stage_weights", part)
        await self.on_shards("write_weights")
        await self.on_shards("drop_staged_weights")

    def abandon(self, reason: str) -> None:
        if not self._abandoned.done():
            self._abandoned.set_result(reason)

    async def watch(self, deliver: Callable[[Any], None], stuck_timeout: float) -> None:
        """Pass on the scheduler's reports until something fails, then raise `EngineError`."""
        ours = [
            asyncio.create_task(w) for w in (self._receive(deliver), self._listen(stuck_timeout))
        ]
        tasks = self.actors | dict.fromkeys(ours, "the engine")
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_ECHO_SECONDS)
            failures = [(tasks[task], task.exception()) for task in tasks if task.done()]
        finally:
            self._ended = True
            for answer in self._queries:
                _settle(answer)
            await asyncio.gather(*map(cancel, ours))
        # A death explains a raised error, and either explains a closed channel.
        name, cause = min(
            failures,
            key=lambda f: (isinstance(f[1], ChannelClosedError), not isinstance(f[1], EngineError)),
        )
        plain = isinstance(cause, EngineError | ChannelClosedError)
        raise EngineError(str(cause) if plain else f"{name} failed: {cause!r}") from cause

    async def _receive(self, deliver: Callable[[Any], None]) -> None:
        while True:
            report = await self.channel.receive()
            if isinstance(report, Counters):
                self.last_counters = report
                _settle(self._queries.popleft())
            else:
                deliver(report)
            if isinstance(report, list):  # Only these prove that the shards, too, are alive.
                self._silent_ticks = 0

    async def _listen(self, seconds: float) -> None:
        """A working replica reports as it finishes work, and a waiting one answers pings.

        Ticks are counted rather than seconds, so a program that blocks its own loop is not misled.
        """
        while self._silent_ticks <= _TICKS:
            await asyncio.wait([self._abandoned], timeout=seconds / _TICKS)
            if self._abandoned.done():
                raise EngineError(self._abandoned.result())
            self._silent_ticks += 1
            if self._silent_ticks == 2:
                self.channel.send(Ping())
        raise EngineError(f"it made no progress for {seconds:g} seconds")


def _settle(answer: asyncio.Future[None]) -> None:
    with suppress(asyncio.InvalidStateError):  # Its caller may have left.
        answer.set_result(None)


@asynccontextmanager
async def supervised(replica: Replica) -> AsyncIterator[Replica]:
    """Sets the actors serving."""
    names = replica.placement.named()
    actors = {asyncio.create_task(actor.call("serve")): name for actor, name in names.items()}
    replica.actors.update(actors.items())
    try:
        yield replica
    finally:
        await asyncio.gather(*map(cancel, actors))
        replica.channel.close()
        # Under the local executor, these tasks' tracebacks would keep the weights and the pool.
        for task in actors:
            if not task.cancelled() and (error := task.exception()):
                traceback.clear_frames(error.__traceback__)
        replica.actors.clear()
