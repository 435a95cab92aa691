"""The one actor that a deployment's replicas share. It asks them all, and remembers the weights.

Replicas fetch their orders. A call through Serve would miss those that are starting or draining.
"""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayActorError

from hocket.runtime.errors import EngineError, InvalidRequestError

FLEET = "fleet"
POLL_SECONDS = 5


@dataclass(frozen=True)
class Release:
    """Weights that replaced those that the deployment started with."""

    version: int
    source: str
    revision: str | None
    fingerprint: str


@dataclass
class _Member:
    actor: Any
    orders: asyncio.Queue[tuple[int, str, tuple[Any, ...]]] = field(default_factory=asyncio.Queue)


class Fleet:
    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._release: Release | None = None
        self._updating = asyncio.Lock()

    async def join(self, name: str, actor: Any, has: Release | None) -> Release | None:
        """Admits a replica, unless it must first load the release that this returns."""
        async with self._updating:
            if self._release and (not has or has.version < self._release.version):
                return self._release
            self._members[name] = _Member(actor)
            if has and not self._release:  # This actor was restarted, and the replicas know best.
                self._release = has
            return None

    async def leave(self, name: str) -> None:
        self._members.pop(name, None)

    async def next_order(self, name: str) -> tuple[int, str, tuple[Any, ...]] | None:
        """Raises `KeyError` for a replica that has not joined this actor."""
        try:
            return await asyncio.wait_for(self._members[name].orders.get(), POLL_SECONDS)
        except TimeoutError:
            return None

    async def answer(self, number: int, value: Any) -> None:
        if number in self._answers:
            self._answers[number].set_result(value)

    async def ask(self, order: str, *args: Any) -> dict[str, Any]:
        """Each living replica's answer, which may be an exception."""
        names = list(self._members)
        answers = await asyncio.gather(*(self._ask(name, order, args) for name in names))
        return {
            name: answer for name, found in zip(names, answers, strict=True) for answer in found
        }

    async def update(self, source: str, revision: str | None) -> int | Exception:
        """If any replica refuses the weights, none takes them."""
        async with self._updating:
            checks = list((await self.ask("check", source, revision)).values())
            if refusal := next((check for check in checks if isinstance(check, Exception)), None):
                return refusal
            if len(set(checks)) != 1:
                return InvalidRequestError(f"source: {source} differs from node to node")
            version = self._release.version + 1 if self._release else 1
            release = Release(version, source, revision, checks[0])
            loads = list((await self.ask("load", release)).values())
            if None not in loads:
                return loads[0] if loads else EngineError("no replica is running")
            # A replica that failed to load them reports itself unhealthy, and is replaced.
            self._release = release
            return version

    async def _ask(self, name: str, order: str, args: tuple[Any, ...]) -> list[Any]:
        """One answer, or none if the replica has gone."""
        number, member = next(self._numbers), self._members.get(name)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            if member:
                member.orders.put_nowait((number, order, args))
            while member and self._members.get(name) is member:
                await asyncio.wait([answer], timeout=1)
                if answer.done():
                    return [answer.result()]
                await member.actor.__ray_ready__.remote()
        except RayActorError:
            await self.leave(name)
        finally:
            del self._answers[number]
        return []
