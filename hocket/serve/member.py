"""A replica's side of the fleet: it catches up with the weights, then carries out orders."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from hocket.actors.tasks import off_loop
from hocket.api.errors import EXPECTED
from hocket.engine import Engine
from hocket.models.checkpoint import Checkpoint
from hocket.outputs import Stats
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.serve.fleet import FLEET, Release

logger = logging.getLogger("ray.serve")


class Member:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._name = serve.get_replica_context().replica_id.unique_id
        self._release: Release | None = None
        self._fleet: Any = None

    async def join(self) -> None:
        """Returns when this replica has the current weights, and will hear of the next."""
        self._fleet = await asyncio.to_thread(serve.get_deployment_actor, FLEET)
        actor = ray.get_runtime_context().current_actor
        while release := await self._fleet.join.remote(self._name, actor, self._release):
            await self._load(release)

    async def obey(self) -> None:
        """Runs until cancelled, or until this replica cannot follow the weights."""
        async with asyncio.TaskGroup() as orders:
            while True:
                try:
                    if order := await self._fleet.next_order.remote(self._name):
                        orders.create_task(self._carry_out(*order))
                except RayError:  # Serve is replacing the fleet actor.
                    await asyncio.sleep(1)
                    with suppress(RayError, ValueError):
                        await self.join()

    async def leave(self) -> None:
        with suppress(RayError):
            await self._fleet.leave.remote(self._name)

    async def all_stats(self) -> dict[str, Stats]:
        """By replica. One whose engine has failed is left out."""
        answers = await self._call("ask", "stats")
        working = {name: stats for name, stats in answers.items() if isinstance(stats, Stats)}
        return working or {self._name: await self._engine.stats()}

    async def update_all(self, source: str, revision: str | None) -> int:
        outcome = await self._call("update", source, revision)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self._fleet, method).remote(*args)
        except RayError as error:
            raise EngineError("the replicas cannot be reached just now") from error

    async def _carry_out(self, number: int, order: str, args: tuple[Any, ...]) -> None:
        orders: dict[str, Any] = {
            "stats": self._engine.stats,
            "check": self._check,
            "load": self._load,
        }
        try:
            value = await orders[order](*args)
        except Exception as error:
            if not isinstance(error, InvalidRequestError):
                logger.warning("The order to %s failed: %r", order, error)
            value = error if isinstance(error, EXPECTED) else EngineError(repr(error))
        with suppress(RayError):
            await self._fleet.answer.remote(number, value)
        if order == "load" and value is not None:
            await self._engine.close()  # The others may have moved on: never serve the old weights.

    async def _check(self, source: str, revision: str | None) -> str:
        await self._engine.check_weights(source, revision=revision)
        return await off_loop(lambda: Checkpoint.open(source, revision).fingerprint())

    async def _load(self, release: Release) -> None:
        if await self._check(release.source, release.revision) != release.fingerprint:
            raise EngineError(
                f"{release.source} has changed since it became weights version {release.version}; "
                "call update_weights again"
            )
        await self._engine.update_weights(
            release.source, revision=release.revision, version=release.version
        )
        self._release = release
