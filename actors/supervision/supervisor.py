"""Keeps an engine's replicas running: starts them, notices failures, and starts them again."""

import asyncio
import itertools
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hocket.actors.names import ReplicaName
from hocket.actors.replica import Replica
from hocket.actors.routing.affinity import Endpoint
from hocket.actors.routing.links import Links
from hocket.actors.routing.router import RequestRouter
from hocket.actors.supervision.history import History
from hocket.actors.supervision.watchdog import Watchdog
from hocket.actors.tasks import cancel, to_the_end, together
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.errors import EngineError
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import Counters
from hocket.runtime.settings import EngineInfo

logger = logging.getLogger(__name__)

# Starts a replica, given its id, its role and the checkpoint to load.
Start = Callable[[int, Role, Checkpoint | None], AbstractAsyncContextManager[Replica]]

_STARTS_TO_WAIT_FOR = 2
_LONGEST_BACK_OFF = 60
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class ManagedReplica:
    """One replica across all its restarts. Its id stays when its actors are replaced."""

    id: int
    role: Role
    first_served: asyncio.Future[None]
    task: asyncio.Task[None] = field(init=False)
    # These three are set while it serves.
    replica: Replica | None = None
    endpoint: Endpoint | None = None
    watchdog: Watchdog | None = None
    failed_at: float = 0.0  # when it last stopped serving
    failed_starts: int = 0
    start_error: BaseException | None = None  # once so many starts have failed that nobody waits
    # Set from `replace` until the next start, whose back-off it cuts short.
    retry: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> ReplicaName:
        return ReplicaName(self.id, self.role)

    @property
    def sound_replica(self) -> Replica | None:
        """None from `replace` on, though the replica takes a moment to end."""
        return None if self.retry.is_set() else self.replica

    @property
    def can_decode(self) -> bool:
        """Now, or after a restart that is worth waiting for."""
        if self.role == "prefill" or self.start_error or not self.first_served.done():
            return False
        return not (self.endpoint and self.endpoint.draining)


class Supervisor:
    def __init__(self, config: EngineConfig, start: Start, history: History) -> None:
        self._config = config
        self._log = ModelLog(logger, config.name)
        self._start = start
        self._links = Links(config.link_timeout)
        self._ids = itertools.count()
        self.history = history
        self.router = RequestRouter(config.engine == "hocket", self._links.broke)
        self.managed: dict[int, ManagedReplica] = {}
        self.weights_lock = asyncio.Lock()  # held while the weights change, or are caught up with
        # Run under that lock, on a new replica that has the current weights and no work yet.
        self.catch_ups: list[Callable[[Replica], Awaitable[None]]] = []
        # Awaited before a failed replica is started again, which takes its devices' memory.
        self.before_restart: Callable[[], Awaitable[object]] = partial(asyncio.sleep, 0)
        self.info: EngineInfo | None = None  # once set, every new replica must match it
        self.retired = Counters()  # the totals of replicas that have ended, and the restarts

    @property
    def ready(self) -> bool:
        return any(endpoint.role != "prefill" for endpoint in self.router.endpoints)

    @property
    def replicas(self) -> list[Replica]:
        """Those that serve right now."""
        return [managed.replica for managed in self.managed.values() if managed.replica]

    @property
    def sound_replicas(self) -> list[Replica]:
        """Those of them that are not being replaced."""
        return [each.sound_replica for each in self.managed.values() if each.sound_replica]

    async def wait_for_a_replica(self) -> None:
        """Raises `EngineError` if none can start."""
        while not self.sound_replicas:
            if not self.managed:
                raise EngineError("the engine is closed")
            if error := self.router.unavailable:
                raise EngineError(*error.args)
            await asyncio.sleep(_POLL_SECONDS)

    async def settle(self) -> None:
        """With no request on the replicas, this returns when no step or transfer is in flight."""
        await together(*(replica.counters() for replica in self.replicas))

    async def add(self, role: Role) -> int:
        """Returns when it serves. A first start that fails is not tried again."""
        first_served = asyncio.get_running_loop().create_future()
        managed = ManagedReplica(next(self._ids), role, first_served)
        managed.task = asyncio.create_task(self._keep_running(managed))
        self.managed[managed.id] = managed
        try:
            await asyncio.wait([first_served, managed.task], return_when=asyncio.FIRST_COMPLETED)
            if not first_served.done():
                failure = None if managed.task.cancelled() else managed.task.exception()
                raise failure or EngineError("the replica was closed before it served")
        except BaseException:
            await self._close(managed)
            raise
        return managed.id

    async def remove(self, replica_id: int) -> None:
        managed = self.managed.get(replica_id)
        if managed is None:
            raise ValueError(f"there is no replica {replica_id}")
        if not any(other.can_decode for other in self.managed.values() if other is not managed):
            raise ValueError(f"replica {replica_id} is the last that decodes")
        if managed.endpoint:
            await self._drain(managed, managed.endpoint)
        await self._close(managed)

    def replace(self, managed: ManagedReplica, reason: str) -> None:
        """Take a replica out of service at once, and start another with the current weights."""
        if managed.endpoint:
            managed.endpoint.draining = True
        if managed.watchdog:
            managed.watchdog.trip(reason)
        managed.start_error = None
        managed.failed_starts = 0
        managed.retry.set()
        self.router.unavailable = None

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self.managed.values())), self._links.close())
        await self._links.close()  # A replica that ends gives its peers' links more to do.
        self.history.close()

    async def _drain(self, managed: ManagedReplica, endpoint: Endpoint) -> None:
        """Until it has no request and no KV to hand off, or has failed."""
        endpoint.draining = True
        try:
            while managed.endpoint is endpoint:
                if not endpoint.requests and not await _holds_kv(managed):
                    return
                await asyncio.sleep(_POLL_SECONDS)
        except asyncio.CancelledError:
            endpoint.draining = False
            self.router.dispatch_pending()
            raise

    async def _close(self, managed: ManagedReplica) -> None:
        if self.managed.pop(managed.id, None):
            await to_the_end(cancel(managed.task))
            self._give_up_if_none_can_start()
        else:
            await asyncio.wait([managed.task])

    async def _keep_running(self, managed: ManagedReplica) -> None:
        # A cancellation can be lost in a failure of the same moment.
        while managed.id in self.managed:
            managed.failed_starts += 1  # until `_admit` says otherwise
            managed.retry.clear()
            try:
                await self._run_once(managed)
            except Exception as error:
                if not managed.first_served.done():
                    raise
                self._count_failure(managed, error)
            back_off = min(2**managed.failed_starts - 1, _LONGEST_BACK_OFF)
            with suppress(TimeoutError):
                async with asyncio.timeout(back_off):
                    await managed.retry.wait()
            await self.before_restart()

    async def _run_once(self, managed: ManagedReplica) -> None:
        loaded = self.history.current.base
        # A first start may have weights to download, and has a caller who can give up.
        limit = 2 * self._config.startup_timeout if managed.first_served.done() else None
        async with (
            asyncio.timeout(limit) as deadline,
            self._start(managed.id, managed.role, loaded) as replica,
        ):
            deadline.reschedule(None)
            await self._serve(managed, replica, loaded)

    def _count_failure(self, managed: ManagedReplica, error: Exception) -> None:
        if managed.retry.is_set():  # The weights have changed, so this start proves nothing.
            managed.failed_starts = 0
        if managed.failed_starts:
            self._log_failure(logging.ERROR, f"{managed.name} did not start", error)
        if managed.failed_starts >= _STARTS_TO_WAIT_FOR:
            managed.start_error = error
            self._give_up_if_none_can_start()

    def _log_failure(self, level: int, what: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, EngineError) else repr(error)
        self._log.log(level, "%s: %s", what, cause)
        if logger.isEnabledFor(logging.DEBUG):
            self._log.debug("%s", "".join(traceback.format_exception(error)))

    async def _serve(
        self, managed: ManagedReplica, replica: Replica, loaded: Checkpoint | None
    ) -> None:
        """Ends only by raising. The requests move on before the replica is torn down."""
        pages = replica.pages if self._config.enable_prefix_caching else 0
        endpoint = Endpoint(managed.role, replica.channel, pages, replica.config.data_parallel_size)
        watchdog = Watchdog(replica, self._config.stuck_timeout)
        cause: BaseException = EngineError("the replica was closed")
        try:
            await together(
                watchdog.watch(partial(self._receive, endpoint)),
                self._admit(managed, replica, endpoint, watchdog, loaded),
            )
        except Exception as error:
            cause = error
            if managed.endpoint:
                managed.failed_at = time.monotonic()
                self._log_failure(logging.WARNING, f"{managed.name} failed", error)
            raise
        finally:
            self._links.leave(endpoint)
            if managed.endpoint:
                self.router.detach(endpoint, cause)
                self.retired += replica.last_counters.cumulative()
            managed.replica = None
            managed.endpoint = None
            managed.watchdog = None

    async def _admit(
        self,
        managed: ManagedReplica,
        replica: Replica,
        endpoint: Endpoint,
        watchdog: Watchdog,
        loaded: Checkpoint | None,
    ) -> None:
        """Links a new replica, brings it to the current weights, and only then sends it work."""
        if self.info and replica.info.max_model_len < self.info.max_model_len:
            raise EngineError(f"a new replica holds only {replica.info.max_model_len} tokens")
        await self._links.join(endpoint, replica)
        async with self.weights_lock:
            await self.history.bring_up(replica, loaded)
            for catch_up in self.catch_ups:
                await catch_up(replica)
            managed.replica = replica
            managed.endpoint = endpoint
            managed.watchdog = watchdog
            managed.start_error = None
            managed.failed_starts = 0
            managed.retry.clear()
            self.router.attach(endpoint)
        if managed.first_served.done():
            self.retired += Counters(replica_restarts=1)
            seconds = time.monotonic() - managed.failed_at
            self._log.info("%s serves again, after %.1f s", managed.name, seconds)
        else:
            managed.first_served.set_result(None)

    def _receive(self, endpoint: Endpoint, report: Any) -> None:
        if endpoint in self.router.endpoints:
            self.router.receive(endpoint, report)

    def _give_up_if_none_can_start(self) -> None:
        decoders = [managed for managed in self.managed.values() if managed.role != "prefill"]
        if decoders and all(managed.start_error for managed in decoders):
            self.router.give_up(EngineError(f"no replica can serve: {decoders[0].start_error}"))


async def _holds_kv(managed: ManagedReplica) -> bool:
    if managed.replica is None:
        return False
    counters = await managed.replica.counters()
    return counters.kv_tokens_held > 0
