"""A replica's side of its fleet: it answers the fleet's calls, and asks all replicas through it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from hocket.api.errors import EXPECTED
from hocket.runtime.errors import EngineError, InvalidRequestError

logger = logging.getLogger(__name__)

Methods = Mapping[str, Callable[..., Awaitable[Any]]]


class UnreachableError(EngineError):
    """Serve is replacing the fleet actor."""


def own_name() -> str:
    return str(serve.get_replica_context().replica_id.unique_id)


async def find_fleet(name: str) -> Any:
    return await asyncio.to_thread(serve.get_deployment_actor, name)


class FleetMember:
    def __init__(self, fleet_name: str, methods: Methods) -> None:
        self._fleet_name = fleet_name
        self._methods = methods
        self._name = own_name()
        self._fleet: Any = None

    async def join(self) -> None:
        self._fleet = await find_fleet(self._fleet_name)
        await self._enter(ray.get_runtime_context().current_actor)

    async def _enter(self, actor: Any) -> None:
        await self._fleet.join.remote(self._name, actor, None)

    async def follow(self) -> None:
        """Runs until cancelled, or until this replica cannot join again."""
        async with asyncio.TaskGroup() as calls:
            while True:
                try:
                    if call := await self._fleet.next_call.remote(self._name):
                        calls.create_task(self._answer(*call))
                except RayError:  # Serve is replacing the fleet actor.
                    await asyncio.sleep(1)
                    with suppress(RayError, ValueError, UnreachableError):
                        await self.join()

    async def leave(self) -> None:
        with suppress(RayError):
            await self._fleet.leave.remote(self._name)

    async def ask_all(self, method: str) -> dict[str, Any]:
        """By replica, without those that fail. If the fleet is away, this one's own answer."""
        with suppress(EngineError):
            if answers := await self._call("survey", method):
                return answers
        try:
            return {self._name: await self._methods[method]()}
        except EngineError:
            return {}

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            outcome = await getattr(self._fleet, method).remote(*args)
        except RayError as error:
            raise UnreachableError("the replicas cannot be reached just now") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            value = await self._methods[method](*args)
        except Exception as error:
            if not isinstance(error, InvalidRequestError):
                logger.warning("The fleet's call of %s failed: %r", method, error)
            value = error if isinstance(error, EXPECTED) else EngineError(repr(error))
        with suppress(RayError):
            await self._fleet.answer.remote(number, value)
