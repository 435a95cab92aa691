"""The Serve replica. It owns one `Engine`; its methods are what a deployment handle calls."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.applications import Starlette

from hocket.actors.hosts.ray_groups import is_running
from hocket.actors.hosts.ray_internals import begin_deleting, keep_serve_grpc_on_loopback
from hocket.actors.tasks import cancel, off_loop
from hocket.engine import Engine
from hocket.outputs import Chunk, Result, Stats
from hocket.params import ManyParams, Messages, SamplingParams
from hocket.prompts import Prompt
from hocket.runtime.config import EngineConfig
from hocket.serve.fleet_client import FleetClient, at_first_commit
from hocket.serve.ingress import Ingress
from hocket.serve.keys import KeySources, read_keys
from hocket.serve.progress import LogTarget, sending_log
from hocket.serve.routes import Routes

_FOLLOW_SECONDS = 2


@dataclass(frozen=True)
class Command:
    """The `hocket serve` that a replica belongs to, and where it is to listen."""

    host: str
    port: int
    pid: int
    log: LogTarget


@serve.ingress()
class Hocket:
    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, keys: KeySources, command: Command | None
    ) -> None:
        """Serve checks no health until this returns, however long the shards take to load."""
        keep_serve_grpc_on_loopback()
        self._keys = read_keys(keys)
        self._engine = Engine(await at_first_commit(config))
        self._fleet = FleetClient(self._engine)
        self._following = None
        async with sending_log(command.log if command else None):
            await self._engine.__aenter__()
        await self._fleet.join()
        self._following = asyncio.create_task(self._fleet.follow())
        if command:
            self._ingress = Ingress(self.__serve_build_asgi_app__(), command.host, command.port)
            self._watching_command = asyncio.create_task(self._end_with(command))

    async def _end_with(self, command: Command) -> None:
        """On the user's cluster, nothing else would stop the replica of a killed command."""
        while is_running(command.pid):  # noqa: ASYNC110
            await asyncio.sleep(_FOLLOW_SECONDS)
        try:
            await off_loop(begin_deleting, serve.get_replica_context().app_name)
        except (RayError, RayServeException):  # Serve's controller is gone too.
            await self._ingress.close()
            os._exit(1)

    def __serve_build_asgi_app__(self) -> Starlette:
        return Routes(self._engine, self._fleet, self._keys, self.check_health).app()

    async def check_health(self) -> None:
        """An engine replaces its own shards. Serve replaces it only once it cannot."""
        self._engine.check()
        if self._following and self._following.done():
            await self._engine.close()
            self._following.result()

    @property
    def _current(self) -> Engine:
        self._fleet.check()
        return self._engine

    async def __del__(self) -> None:
        if watching := getattr(self, "_watching_command", None):
            await cancel(watching)
        if ingress := getattr(self, "_ingress", None):
            await ingress.close()
        if following := getattr(self, "_following", None):
            await self._fleet.leave()
            await cancel(following)
        if engine := getattr(self, "_engine", None):
            await engine.close()

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._current.generate(prompt, params)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def chat(
        self, messages: Messages, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._current.chat(messages, params)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def complete(self, prompts: Iterable[Prompt], params: ManyParams = None) -> list[Result]:
        return await self._current.complete(prompts, params)

    async def embed(self, inputs: Iterable[Prompt]) -> list[list[float]]:
        return await self._current.embed(inputs)

    async def update_weights(
        self, source: str | os.PathLike[str], *, revision: str | None = None
    ) -> int:
        """On every replica, and on those that start later."""
        return await self._fleet.update_all(os.fspath(source), revision)

    async def stats(self) -> Stats:
        return Stats.total(list((await self._fleet.all_stats()).values()))
