"""Keeps an engine's replicas running: starts them, notices failures, and starts them again."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hocket.actors.replica import Replica
from hocket.actors.routing.affinity import Station
from hocket.actors.routing.links import Links
from hocket.actors.routing.router import Router
from hocket.actors.supervision.history import History
from hocket.actors.tasks import cancel, to_the_end, together
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Counters
from hocket.runtime.settings import EngineInfo

logger = logging.getLogger(__name__)

# Starts a replica, given its id, its role and the checkpoint to load.
Start = Callable[[int, Role, Checkpoint | None], AbstractAsyncContextManager[Replica]]

_STARTS_TO_WAIT_FOR = 2
_LONGEST_BACK_OFF = 60


@dataclass(eq=False)
class Post:
    """A place for one replica. Its id stays when the replica is replaced."""

    id: int
    role: Role
    opened: asyncio.Future[None]
    task: asyncio.Task[None] = field(init=False)
    replica: Replica | None = None  # while it serves
    station: Station | None = None  # likewise
    failed_starts: int = 0
    hopeless: BaseException | None = None  # why nobody should wait for it
    # Set from `replace` until the next start, whose back-off it cuts short.
    retry: asyncio.Event = field(default_factory=asyncio.Event)


class Supervisor:
    def __init__(self, config: EngineConfig, start: Start, history: History) -> None:
        self._config, self._start, self.history = config, start, history
        self._links = Links(2 * config.stuck_timeout)
        self.router = Router(config.engine == "hocket", self._links.broke)
        self.posts: dict[int, Post] = {}
        self._ids = itertools.count()
        self.weights_lock = asyncio.Lock()  # held while the weights change, or are caught up with
        self.info: EngineInfo | None = None  # once set, every new replica must match it
        self.retired = Counters()

    @property
    def ready(self) -> bool:
        return any(station.role != "prefill" for station in self.router.stations)

    async def add(self, role: Role) -> int:
        """Returns when it serves. A first start that fails is not tried again."""
        post = Post(next(self._ids), role, asyncio.get_running_loop().create_future())
        self.posts[post.id], post.task = post, asyncio.create_task(self._keep(post))
        try:
            await asyncio.wait([post.opened, post.task], return_when=asyncio.FIRST_COMPLETED)
            if not post.opened.done():
                raise (None if post.task.cancelled() else post.task.exception()) or EngineError(
                    "the replica was closed before it served"
                )
        except BaseException:
            await self._close(post)
            raise
        return post.id

    async def remove(self, replica_id: int) -> None:
        post = self.posts.get(replica_id)
        if post is None:
            raise ValueError(f"there is no replica {replica_id}")
        staying = [p for p in self.posts.values() if not (p.station and p.station.draining)]
        if not any(
            p is not post and p.role != "prefill" and p.opened.done() and not p.hopeless
            for p in staying
        ):
            raise ValueError(f"replica {replica_id} is the last that decodes")
        if station := post.station:
            station.draining = True
            try:
                while post.station is station and (station.requests or await _holds_kv(post)):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                station.draining = False
                self.router.dispatch_pending()
                raise
        await self._close(post)

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self.posts.values())), self._links.close())
        await self._links.close()
        self.history.close()

    async def _close(self, post: Post) -> None:
        if self.posts.pop(post.id, None):
            await to_the_end(cancel(post.task))
            self._review()
        else:
            await asyncio.wait([post.task])

    async def _keep(self, post: Post) -> None:
        while post.id in self.posts:  # A cancellation can be lost in a failure of the same moment.
            post.failed_starts += 1
            post.retry.clear()
            loaded = self.history.current.base
            try:
                # A first start may have weights to download, and has a caller who can give up.
                limit = 2 * self._config.startup_timeout if post.opened.done() else None
                async with (
                    asyncio.timeout(limit) as deadline,
                    self._start(post.id, post.role, loaded) as replica,
                ):
                    deadline.reschedule(None)
                    await self._attend(post, replica, loaded)
            except Exception as error:
                if not post.opened.done():
                    raise
                if post.retry.is_set():  # The weights have changed, so this start proves nothing.
                    post.failed_starts = 0
                if post.failed_starts:
                    logger.error("Replica %d did not start: %r", post.id, error)
                if post.failed_starts >= _STARTS_TO_WAIT_FOR:
                    post.hopeless = error
                    self._review()
            back_off = min(2**post.failed_starts - 1, _LONGEST_BACK_OFF)
            with suppress(TimeoutError):
                async with asyncio.timeout(back_off):
                    await post.retry.wait()

    async def _attend(self, post: Post, replica: Replica, loaded: Checkpoint | None) -> None:
        """Ends only by raising. The requests move on before the replica is torn down."""
        pages = replica.pages if self._config.enable_prefix_caching else 0
        station = Station(post.role, replica.channel, pages)
        cause: BaseException = EngineError("the replica was closed")
        watch = replica.watch(partial(self._receive, station), self._config.stuck_timeout)
        try:
            await together(watch, self._admit(post, replica, station, loaded))
        except Exception as error:
            cause = error
            if post.station:
                # A handler that keeps records would keep the error's frames, and so the KV pool.
                text = str(error)
                logger.warning("Replica %d failed: %s", post.id, text, exc_info=error.__cause__)
            raise
        finally:
            self._links.leave(station)
            if post.station:
                self.router.detach(station, cause)
                self.retired += replica.last_counters.cumulative()
            post.replica = post.station = None

    async def _admit(
        self, post: Post, replica: Replica, station: Station, loaded: Checkpoint | None
    ) -> None:
        if self.info and replica.info.max_model_len < self.info.max_model_len:
            raise EngineError(f"a new replica holds only {replica.info.max_model_len} tokens")
        await self._links.join(station, replica)
        async with self.weights_lock:
            await self.history.bring_up(replica, loaded)
            post.replica, post.station = replica, station
            post.hopeless, post.failed_starts = None, 0
            post.retry.clear()
            self.router.attach(station)
        if not post.opened.done():
            post.opened.set_result(None)

    def _receive(self, station: Station, report: Any) -> None:
        if station in self.router.stations:
            self.router.receive(station, report)

    def replace(self, post: Post, reason: str) -> None:
        """Take a replica out of service at once, and start another with the current weights."""
        if post.station:
            post.station.draining = True
        if post.replica:
            post.replica.abandon(reason)
        post.hopeless = self.router.unavailable = None
        post.failed_starts = 0
        post.retry.set()

    def _review(self) -> None:
        reasons = [post.hopeless for post in self.posts.values() if post.role != "prefill"]
        if reasons and all(reasons):
            self.router.give_up(EngineError(f"no replica can serve: {reasons[0]}"))


async def _holds_kv(post: Post) -> bool:
    return bool(post.replica and (await post.replica.counters()).kv_tokens_held)
