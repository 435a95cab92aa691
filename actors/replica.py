"""A running replica, as its engine sees it: a channel to its scheduler, and its actors."""

import asyncio
import traceback
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from hocket.actors.channel import Channel
from hocket.actors.hosts.host import Placement
from hocket.actors.tasks import cancel, off_loop
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Counters, CountersQuery, Report
from hocket.runtime.settings import EngineInfo


class Replica:
    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        placement: Placement,
        channel: Channel[Report],
        pages: int,
    ) -> None:
        self.config = config  # for its role
        self.info = info
        self.placement = placement
        self.channel = channel
        self.pages = pages  # of each attention rank
        self.actors: dict[asyncio.Future[Any], str] = {}  # each one's `serve`, and its name
        self.last_counters = Counters()
        self.asleep = False  # it checks an update, and catches up with it as it wakes
        self._queries: deque[asyncio.Future[None]] = deque()
        self._ended = False

    async def receive(self) -> Report:
        """The scheduler's next report. Answers to `counters` are taken on the way."""
        while isinstance(report := await self.channel.receive(), Counters):
            self.last_counters = report
            _settle(self._queries.popleft())
        return report

    def mark_ended(self) -> None:
        """Nothing more will be received, so nobody may wait for an answer."""
        self._ended = True
        for answer in self._queries:
            _settle(answer)

    async def counters(self) -> Counters:
        """With no request open, the answer also means that no step is in flight."""
        if not self._ended:
            answer = asyncio.get_running_loop().create_future()
            self._queries.append(answer)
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


def _settle(answer: asyncio.Future[None]) -> None:
    with suppress(asyncio.InvalidStateError):  # Its caller may have left.
        answer.set_result(None)


@asynccontextmanager
async def serving(replica: Replica) -> AsyncIterator[Replica]:
    """Runs each actor's `serve` meanwhile."""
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
