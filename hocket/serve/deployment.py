"""The Serve replicas: how they start, stay healthy and end.

One model's application is a `Hocket` that runs it. With several, a `Hocket` is their gateway, and
each is run by a `Replica`; or, under `hocket serve`, all by the one `Hocket`.
"""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Message

from hocket.actors.hosts.ray_groups import is_running
from hocket.actors.hosts.serve_internals import (
    begin_deleting,
    is_draining,
    keep_serve_grpc_on_loopback,
)
from hocket.actors.tasks import cancel, off_loop, together
from hocket.outputs import Stats
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.serve.calls import Call
from hocket.serve.directory import Model
from hocket.serve.fleet import fleet_name
from hocket.serve.fleet_member import FleetMember, own_name
from hocket.serve.gateway import Gateway
from hocket.serve.handle import HandleMethods
from hocket.serve.http import HttpApp
from hocket.serve.ingress import Ingress
from hocket.serve.keys import Keys, KeySources, read_keys
from hocket.serve.local_model import LocalModel
from hocket.serve.log_relay import LogTarget, sending_log
from hocket.serve.metrics import Readings
from hocket.serve.ray_metrics import RayMetrics
from hocket.serve.relay import relay
from hocket.serve.remote_model import RemoteModel
from hocket.serve.request_log import Counts, RequestLog

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 2
_EXPORT_SECONDS = 5
_STRAGGLER_SECONDS = 60


@dataclass(frozen=True)
class Command:
    """The `hocket serve` that a replica belongs to, and where it is to listen."""

    host: str
    port: int
    pid: int
    log: LogTarget
    has_ray_metrics: bool


@dataclass(frozen=True)
class Server:
    """What all of an application's models share."""

    keys: KeySources
    log_level: int
    allowed_origins: tuple[str, ...] = ()
    command: Command | None = None


class Replica(HandleMethods):
    async def __init__(  # type: ignore[misc]
        self, configs: Sequence[EngineConfig], server: Server, is_one_of_several: bool
    ) -> None:
        await self._start(configs, server, is_one_of_several)

    async def _start(
        self, configs: Sequence[EngineConfig], server: Server, is_one_of_several: bool
    ) -> None:
        """Serve checks no health until this returns, however long the shards take to load."""
        self._stack = AsyncExitStack()
        keep_serve_grpc_on_loopback()
        command = server.command
        log_target = command.log if command else None
        await self._stack.enter_async_context(sending_log(server.log_level, log_target))
        self._log = RequestLog()
        self._is_one_of_several = is_one_of_several
        self._local = [
            LocalModel(config, fleet_name(index), self._log) for index, config in enumerate(configs)
        ]
        self._gateway = Gateway(self._local, Keys(), self._own_counts)
        for model in self._local:
            self._stack.push_async_callback(model.close)
        if is_one_of_several:
            for model in self._local:
                self._keep_running(model.keep_loaded())
            await self._until_tried()
            await self.check_health()
        else:
            await together(*(model.load() for model in self._local))
        self._keep_running(self._stop_sleeping_at_end())
        if command is None or command.has_ray_metrics:
            self._keep_running(self._export_metrics())

    async def _until_tried(self) -> None:
        """Once a model has loaded, a slow one holds it back only for a while."""
        tries = {asyncio.create_task(model.was_tried.wait()) for model in self._local}
        while tries and all(model.failure for model in self._local):
            _, tries = await asyncio.wait(tries, return_when=asyncio.FIRST_COMPLETED)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*tries), _STRAGGLER_SECONDS)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and stops the whole application's roll-out."""
        for model in self._local:
            await (model.give_way() if self._is_one_of_several else model.check_health())

    async def __del__(self) -> None:
        if stack := getattr(self, "_stack", None):
            await stack.aclose()

    def _keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(_log_failure)
        self._stack.push_async_callback(cancel, task)

    async def _stop_sleeping_at_end(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if any(model.is_asleep for model in self._local):
                with suppress(RayError):  # Serve's controller may be away.
                    if await off_loop(is_draining):
                        await self._close_sleepers()

    async def _close_sleepers(self) -> None:
        await together(*(model.close_if_asleep() for model in self._local))

    async def _own_counts(self) -> dict[str, Counts]:
        return {own_name(): self._log.counts}

    async def _export_metrics(self) -> None:
        metrics = RayMetrics()
        while True:
            readings = Readings()
            for model in self._local:
                readings.up[model.config.name] = "error" not in await model.status()
                stats = Stats()  # Ray would keep the last values of an engine that has failed.
                with suppress(EngineError):
                    stats = await model.own_stats()
                readings.add_engine(model.config.name, own_name(), stats)
            readings.add_requests(own_name(), self._log.counts)
            metrics.export(readings)
            await asyncio.sleep(_EXPORT_SECONDS)

    async def relay(self, call: Call) -> AsyncGenerator[list[Message] | EngineError, None]:
        (model,) = self._local
        try:
            model.require()
        except EngineError as error:
            yield EngineError(str(error))  # Serve would log a traceback for one that is raised.
            return
        async with aclosing(relay(model.reply, call, self._log)) as batches:
            async for batch in batches:
                yield batch


@serve.ingress()
class Hocket(Replica):
    """A replica that takes HTTP requests."""

    async def __init__(  # type: ignore[misc]
        self, configs: Sequence[EngineConfig], server: Server, handles: Sequence[Any] = ()
    ) -> None:
        """With `handles`, other deployments run the models."""
        keys = read_keys(server.keys)
        self._server = server
        await self._start([] if handles else configs, server, len(configs) > 1)
        models: Sequence[Model] = self._local
        all_counts = self._own_counts
        if handles:
            models = [RemoteModel(*pair) for pair in zip(configs, handles, strict=True)]
            all_counts = await self._join_gateways()
        self._gateway = Gateway(models, keys, all_counts)
        if command := server.command:
            await self._listen(command)
        logger.info("The Serve replica %s serves requests", own_name())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        gateway = self._gateway
        app = HttpApp(gateway.reply, gateway.admit, self._log, sends_id=bool(self._server.command))
        return app.asgi(self._server.allowed_origins)

    async def _join_gateways(self) -> Any:
        """Returns a function that gives all their counts."""

        async def counts() -> Counts:
            return self._log.counts

        member = FleetMember(fleet_name(0), {"counts": counts})
        await member.join()
        self._keep_running(member.follow())
        self._stack.push_async_callback(member.leave)
        return partial(member.ask_all, "counts")

    async def _listen(self, command: Command) -> None:
        failures = [model.failure for model in self._local if model.failure]
        if len(failures) == len(self._local):
            raise EngineError(f"no model could be loaded: {failures[0]}")
        ingress = Ingress(self.__serve_build_asgi_app__(), command.host, command.port)
        self._stack.push_async_callback(ingress.close)
        self._keep_running(self._end_with(command, ingress))

    async def _end_with(self, command: Command, ingress: Ingress) -> None:
        """On the user's cluster, nothing else would stop the replica of a killed command."""
        while is_running(command.pid):  # noqa: ASYNC110
            await asyncio.sleep(_FOLLOW_SECONDS)
        try:
            await off_loop(begin_deleting, serve.get_replica_context().app_name)
        except (RayError, RayServeException):  # Serve's controller is gone too.
            await self._close_sleepers()
            await ingress.close()
            os._exit(1)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("A task of the Serve replica has ended", exc_info=error)
