"""A running replica, as its engine sees it: a channel to its scheduler, and its actors."""

import asyncio
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from hocket.actors.channel import Channel
from hocket.actors.hosts.host import Placement
from hocket.actors.supervision.feed import Bucket, Feed
from hocket.actors.tasks import cancel
from hocket.models.weights.checkpoint import Checkpoint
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
        self.feeds = [Feed(shard, config.link_timeout) for shard in placement.shards]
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
        await self._on_all(shard.call(method, *args) for shard in self.placement.shards)

    async def stage_weights(self, part: Checkpoint | Bucket | None) -> None:
        """None says that all have come."""
        if isinstance(part, Bucket):
            bucket = replace(part, on_card=None) if self.asleep else part  # Its GPUs are lent out.
            await self._on_all(feed.send(bucket) for feed in self.feeds)
        else:
            await self.on_shards("stage_weights", part)

    async def drop_staged_weights(self) -> None:
        for feed in self.feeds:
            feed.end_update()
        await self.on_shards("drop_staged_weights")

    async def load_weights(self, parts: Iterable[Checkpoint | Bucket]) -> None:
        """For a replica that does not serve yet."""
        try:
            for part in parts:
                await self.stage_weights(part)
            await self.on_shards("write_weights")
        finally:
            with suppress(EngineError):  # A dead shard has nothing to drop.
                await self.drop_staged_weights()

    async def _on_all(self, calls: Iterable[Awaitable[object]]) -> None:
        """Even if one shard fails, this returns only when none is at work."""
        if self._ended:
            raise EngineError("the replica has ended")
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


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
        await asyncio.gather(*(feed.close() for feed in replica.feeds))
