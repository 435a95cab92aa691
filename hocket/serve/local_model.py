"""A model that this Serve replica runs: its engine, and the engine's place in the fleet."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.exceptions import RayError

from hocket.actors.tasks import cancel
from hocket.api.body import Json
from hocket.engine import Engine
from hocket.engine.context import RequestContext
from hocket.outputs import Chunk, Stats
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.serve.calls import Call
from hocket.serve.fleet_client import FleetClient, at_first_commit
from hocket.serve.fleet_member import find_fleet
from hocket.serve.remote_model import survey
from hocket.serve.replies import Reply
from hocket.serve.request_log import RequestLog
from hocket.serve.routes import ModelRoutes

logger = logging.getLogger(__name__)

_OF_ALL_REPLICAS = ("update_weights", "load_lora", "unload_lora", "sleep", "wake_up")
_CHECK_SECONDS = 2
_FIRST_RETRY_SECONDS = 10
_LONGEST_RETRY_SECONDS = 600  # A load that fails may still take the others' processors and memory.


@dataclass(frozen=True)
class _Loaded:
    engine: Engine
    fleet: FleetClient
    following: asyncio.Task[None]
    routes: ModelRoutes


class LocalModel:
    def __init__(self, config: EngineConfig, fleet_name: str, log: RequestLog) -> None:
        self.config = config
        self._fleet_name = fleet_name
        self._log = log
        self._loaded: _Loaded | None = None
        self._stack = AsyncExitStack()
        self.failure: str | None = "it is loading"  # while it is not loaded
        self.was_tried = asyncio.Event()
        self._is_ending = False

    # Its life

    async def load(self) -> None:
        async with AsyncExitStack() as stack:
            engine = Engine(await at_first_commit(self.config, self._fleet_name))
            await stack.enter_async_context(engine)
            engine.validator.branch_seeds(serve.get_replica_context().rank.rank)
            methods = {"stats": self.own_stats, "status": self.status}
            fleet = FleetClient(self._fleet_name, engine, methods, self.config.lora_modules or {})
            await fleet.join()
            following = asyncio.create_task(fleet.follow())
            stack.push_async_callback(cancel, following)
            stack.push_async_callback(fleet.leave)
            self._loaded = _Loaded(engine, fleet, following, ModelRoutes(engine))
            self.failure = None
            self._stack = stack.pop_all()

    async def _try_loading(self) -> None:
        try:
            await self.load()
        except Exception as error:
            await self._fail(error)

    async def keep_loaded(self) -> None:
        """For one of several models, whose failure must not be the application's."""
        await self._try_loading()
        self.was_tried.set()
        pause = _FIRST_RETRY_SECONDS
        while not self._is_ending:
            if self._loaded:
                pause = _FIRST_RETRY_SECONDS
                await asyncio.sleep(_CHECK_SECONDS)
                try:
                    await self.check_health()
                except Exception as error:
                    await self._fail(error)
            else:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
                await self._try_loading()
                if self._loaded:
                    logger.info("%s serves again", self.config.name)

    async def check_health(self) -> None:
        """An engine replaces its own shards. This raises only once it cannot."""
        loaded = self.require()
        loaded.engine.check()
        if loaded.following.done():
            await loaded.engine.close()
            loaded.following.result()

    async def give_way(self) -> None:
        """Raises its failure if another replica has the model, and should get all requests."""
        context = serve.get_replica_context()
        if self.failure:
            statuses, _ = await survey(context.deployment, self._fleet_name, "status")
            if self.failure and any("error" not in status for status in statuses.values()):
                raise EngineError(self._reason)

    async def close(self) -> None:
        await self._stack.aclose()

    @property
    def is_asleep(self) -> bool:
        return bool(self._loaded and self._loaded.engine.sleeping)

    async def close_if_asleep(self) -> None:
        """Ends the requests that wait for a waking, which would hold up the replica's end."""
        if self._loaded and self.is_asleep:
            self._is_ending = True
            await self._loaded.engine.close()

    async def _fail(self, error: Exception) -> None:
        self.failure = str(error) or repr(error)  # The error's frames may hold a KV pool.
        self._loaded = None
        logger.error("%s", self._reason)
        await self.close()
        with suppress(RayError, ValueError):
            fleet = await find_fleet(self._fleet_name)
            await fleet.set_failure.remote(self._reason)

    @property
    def _reason(self) -> str:
        return f"{self.config.name} is not loaded: {self.failure}"

    def require(self) -> _Loaded:
        if self._loaded is None:
            raise EngineError(self._reason)
        return self._loaded

    # As a `Model` of the gateway

    async def reply(self, call: Call, context: RequestContext) -> Reply:
        loaded = self.require()
        loaded.fleet.check()
        return await loaded.routes.reply(call, context)

    async def call(self, method: str, *args: Any, **options: Any) -> Any:
        if method in _OF_ALL_REPLICAS:  # An update is how a replica with stale weights recovers.
            return await getattr(self.require().fleet, method)(*args, **options)
        return await getattr(self._current, method)(*args, **options)

    def stream(self, method: str, *args: Any, **options: Any) -> AsyncGenerator[Chunk, None]:
        return getattr(self._current, method)(*args, **options)

    async def status(self) -> Json:
        card: Json = {}
        try:
            loaded = self.require()
            card = loaded.routes.cards()
            await self.check_health()
            loaded.fleet.check()
            if not (loaded.engine.ready or loaded.engine.sleeping):
                raise EngineError("a replica is being replaced; requests wait for it")
        except Exception as error:
            return card | {"error": str(error)}
        return card

    async def all_stats(self) -> dict[str, Stats]:
        return await self._loaded.fleet.ask_all("stats") if self._loaded else {}

    async def loras(self) -> dict[str, str | None]:
        if self._loaded is None:
            return dict(self.config.lora_modules or {})
        return self._loaded.fleet.plans.roots

    async def own_stats(self) -> Stats:
        stats = await self.require().engine.stats()
        stats.requests = self._log.counts.get(self.config.name, {})
        return stats

    @property
    def _current(self) -> Engine:
        loaded = self.require()
        loaded.fleet.check()
        return loaded.engine
