"""The Serve replica. It owns one `Engine`; its methods are what a deployment handle calls."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.applications import Starlette

from hocket.actors.tasks import cancel
from hocket.engine import Engine
from hocket.outputs import Chunk, Result, Stats
from hocket.params import ManyParams, Messages, SamplingParams
from hocket.prompts import Prompt
from hocket.runtime.config import EngineConfig
from hocket.serve.ingress import Ingress
from hocket.serve.keys import Keys
from hocket.serve.member import Member
from hocket.serve.routes import Routes


@serve.ingress()
class Hocket:
    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, keys: Keys, address: tuple[str, int] | None
    ) -> None:
        """Serve checks no health until this returns, however long the shards take to load."""
        _keep_grpc_on_loopback()
        self._keys, self._engine = keys.or_environment(), Engine(config)
        self._member, self._obeying = Member(self._engine), None
        await self._engine.__aenter__()
        await self._member.join()
        self._obeying = asyncio.create_task(self._member.obey())
        self._ingress = Ingress(self.__serve_build_asgi_app__(), *address) if address else None

    def __serve_build_asgi_app__(self) -> Starlette:
        return Routes(self._engine, self._member, self._keys, self.check_health).app()

    async def check_health(self) -> None:
        """An engine replaces its own shards. Serve replaces it only once it cannot."""
        self._engine.check()
        if self._obeying and self._obeying.done():
            await self._engine.close()
            self._obeying.result()

    @property
    def _current(self) -> Engine:
        self._member.check()
        return self._engine

    async def __del__(self) -> None:
        if ingress := getattr(self, "_ingress", None):
            await ingress.close()
        if obeying := getattr(self, "_obeying", None):
            await self._member.leave()
            await cancel(obeying)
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
        return await self._member.update_all(os.fspath(source), revision)

    async def stats(self) -> Stats:
        return Stats.total(list((await self._member.all_stats()).values()))


def _keep_grpc_on_loopback() -> None:
    """After the constructor, Serve opens a port on every interface, even on a loopback node."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        module: Any = serve_replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )
