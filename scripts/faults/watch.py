"""Looks inside an engine, to aim a kill at a moment. It changes nothing that the engine does."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from unittest import mock

from hocket import Engine
from hocket.actors.hosts import ray_actors
from hocket.actors.hosts.host import Actor, Placement
from hocket.actors.names import ReplicaName
from hocket.actors.supervision.supervisor import ManagedReplica, Supervisor


async def until(condition: Callable[[], object], interval: float = 0.001) -> None:
    while not condition():  # noqa: ASYNC110 (The engine signals none of these.)
        await asyncio.sleep(interval)


class Watch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.placements: dict[int, Placement] = {}  # by replica, while it starts or serves
        self._calls: Counter[tuple[Actor, str]] = Counter()  # that are under way

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Before the engine starts."""
        place = ray_actors.place
        call = ray_actors.RayActor.call

        @asynccontextmanager
        async def noted_place(*arguments: Any) -> AsyncIterator[Placement]:
            name: ReplicaName = arguments[-1]
            async with place(*arguments) as placement:
                self.placements[name.id] = placement
                try:
                    yield placement
                finally:
                    del self.placements[name.id]

        async def noted_call(actor: ray_actors.RayActor, method: str, *arguments: Any) -> Any:
            self._calls[actor, method] += 1
            try:
                return await call(actor, method, *arguments)
            finally:
                self._calls -= Counter([(actor, method)])

        with (
            mock.patch.object(ray_actors, "place", noted_place),
            mock.patch.object(ray_actors.RayActor, "call", noted_call),
        ):
            yield

    @property
    def supervisor(self) -> Supervisor:
        return self._engine._lifecycle.running.supervisor

    @property
    def replicas(self) -> list[ManagedReplica]:
        return list(self.supervisor.managed.values())

    def is_in(self, managed: ManagedReplica, *methods: str) -> bool:
        """Whether one of its shards is at work on such a call."""
        placement = self.placements.get(managed.id)
        shards = placement.shards if placement else []
        return any(self._calls[shard, method] for shard in shards for method in methods)

    def has_requests(self, managed: ManagedReplica) -> bool:
        return bool(managed.endpoint and managed.endpoint.requests)

    def hands_off(self, managed: ManagedReplica) -> bool:
        """Whether KV is moving from it, or to it."""
        moving = [route for route in self.supervisor.router._routes.values() if route.link]
        return any(managed.endpoint in (route.link[0], route.endpoint) for route in moving)
