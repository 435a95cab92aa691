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
from hocket.actors.routing.affinity import Endpoint
from hocket.actors.routing.links import Links
from hocket.actors.routing.router import RequestRouter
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
class ManagedReplica:
    """A place for one replica. Its id stays when the replica is replaced."""

    id: int
    role: Role
    opened: asyncio.Future[None]
    task: asyncio.Task[None] = field(init=False)
    replica: Replica | None = None  # while it serves
    endpoint: Endpoint | None = None  # likewise
    failed_starts: int = 0
    hopeless: BaseException | None = None  # why nobody should wait for it
    # Set from `replace` until the next start, whose back-off it cuts short.
    retry: asyncio.Event = field(default_factory=asyncio.Event)


class Supervisor:
    def __init__(self, config: EngineConfig, start: Start, history: History) -> None:
        self._config, self._start, self.history = config, start, history
        self._links = Links(2 * config.stuck_timeout)
        self.router = RequestRouter(config.engine == "hocket", self._links.broke)
        self.managed: dict[int, ManagedReplica] = {}
        self._ids = itertools.count()
        self.weights_lock = asyncio.Lock()  # held while the weights change, or are caught up with
        self.info: EngineInfo | None = None  # once set, every new replica must match it
        self.retired = Counters()

    @property
    def ready(self) -> bool:
        return any(endpoint.role != "prefill" for endpoint in self.router.endpoints)

    async def add(self, role: Role) -> int:
        """Returns when it serves. A first start that fails is not tried again."""
        managed = ManagedReplica(next(self._ids), role, asyncio.get_running_loop().create_future())
        self.managed[managed.id], managed.task = managed, asyncio.create_task(self._keep(managed))
        try:
            await asyncio.wait([managed.opened, managed.task], return_when=asyncio.FIRST_COMPLETED)
            if not managed.opened.done():
                raise (
                    None if managed.task.cancelled() else managed.task.exception()
                ) or EngineError("the replica was closed before it served")
        except BaseException:
            await self._close(managed)
            raise
        return managed.id

    async def remove(self, replica_id: int) -> None:
        managed = self.managed.get(replica_id)
        if managed is None:
            raise ValueError(f"there is no replica {replica_id}")
        staying = [p for p in self.managed.values() if not (p.endpoint and p.endpoint.draining)]
        if not any(
            p is not managed and p.role != "prefill" and p.opened.done() and not p.hopeless
            for p in staying
        ):
            raise ValueError(f"replica {replica_id} is the last that decodes")
        if endpoint := managed.endpoint:
            endpoint.draining = True
            try:
                while managed.endpoint is endpoint and (  # noqa: ASYNC110
                    endpoint.requests or await _holds_kv(managed)
                ):
                    await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                endpoint.draining = False
                self.router.dispatch_pending()
                raise
        await self._close(managed)

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self.managed.values())), self._links.close())
        await self._links.close()
        self.history.close()

    async def _close(self, managed: ManagedReplica) -> None:
        if self.managed.pop(managed.id, None):
            await to_the_end(cancel(managed.task))
            self._review()
        else:
            await asyncio.wait([managed.task])

    async def _keep(self, managed: ManagedReplica) -> None:
        while (
            managed.id in self.managed
        ):  # A cancellation can be lost in a failure of the same moment.
            managed.failed_starts += 1
            managed.retry.clear()
            loaded = self.history.current.base
            try:
                # A first start may have weights to download, and has a caller who can give up.
                limit = 2 * self._config.startup_timeout if managed.opened.done() else None
                async with (
                    asyncio.timeout(limit) as deadline,
                    self._start(managed.id, managed.role, loaded) as replica,
                ):
                    deadline.reschedule(None)
                    await self._attend(managed, replica, loaded)
            except Exception as error:
                if not managed.opened.done():
                    raise
                if (
                    managed.retry.is_set()
                ):  # The weights have changed, so this start proves nothing.
                    managed.failed_starts = 0
                if managed.failed_starts:
                    logger.error("Replica %d did not start: %r", managed.id, error)
                if managed.failed_starts >= _STARTS_TO_WAIT_FOR:
                    managed.hopeless = error
                    self._review()
            back_off = min(2**managed.failed_starts - 1, _LONGEST_BACK_OFF)
            with suppress(TimeoutError):
                async with asyncio.timeout(back_off):
                    await managed.retry.wait()

    async def _attend(
        self, managed: ManagedReplica, replica: Replica, loaded: Checkpoint | None
    ) -> None:
        """Ends only by raising. The requests move on before the replica is torn down."""
        pages = replica.pages if self._config.enable_prefix_caching else 0
        endpoint = Endpoint(managed.role, replica.channel, pages)
        cause: BaseException = EngineError("the replica was closed")
        watch = replica.watch(partial(self._receive, endpoint), self._config.stuck_timeout)
        try:
            await together(watch, self._admit(managed, replica, endpoint, loaded))
        except Exception as error:
            cause = error
            if managed.endpoint:
                # A handler that keeps records would keep the error's frames, and so the KV pool.
                text = str(error)
                logger.warning("Replica %d failed: %s", managed.id, text, exc_info=error.__cause__)
            raise
        finally:
            self._links.leave(endpoint)
            if managed.endpoint:
                self.router.detach(endpoint, cause)
                self.retired += replica.last_counters.cumulative()
            managed.replica = managed.endpoint = None

    async def _admit(
        self,
        managed: ManagedReplica,
        replica: Replica,
        endpoint: Endpoint,
        loaded: Checkpoint | None,
    ) -> None:
        if self.info and replica.info.max_model_len < self.info.max_model_len:
            raise EngineError(f"a new replica holds only {replica.info.max_model_len} tokens")
        await self._links.join(endpoint, replica)
        async with self.weights_lock:
            await self.history.bring_up(replica, loaded)
            managed.replica, managed.endpoint = replica, endpoint
            managed.hopeless, managed.failed_starts = None, 0
            managed.retry.clear()
            self.router.attach(endpoint)
        if not managed.opened.done():
            managed.opened.set_result(None)

    def _receive(self, endpoint: Endpoint, report: Any) -> None:
        if endpoint in self.router.endpoints:
            self.router.receive(endpoint, report)

    def replace(self, managed: ManagedReplica, reason: str) -> None:
        """Take a replica out of service at once, and start another with the current weights."""
        if managed.endpoint:
            managed.endpoint.draining = True
        if managed.replica:
            managed.replica.abandon(reason)
        managed.hopeless = self.router.unavailable = None
        managed.failed_starts = 0
        managed.retry.set()

    def _review(self) -> None:
        reasons = [
            managed.hopeless for managed in self.managed.values() if managed.role != "prefill"
        ]
        if reasons and all(reasons):
            self.router.give_up(EngineError(f"no replica can serve: {reasons[0]}"))


async def _holds_kv(managed: ManagedReplica) -> bool:
    return bool(managed.replica and (await managed.replica.counters()).kv_tokens_held)
