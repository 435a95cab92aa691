"""The actor that a model's Serve replicas share. It asks them all, and remembers the weights.

Replicas poll for its calls. A call through Serve would miss those that are starting or draining.
"""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayActorError

from hocket.actors.tasks import to_the_end
from hocket.runtime.errors import EngineError, InvalidRequestError

POLL_SECONDS = 5
_SURVEY_SECONDS = 5


def fleet_name(index: int) -> str:
    """A deployment has a fleet for each model that its replicas run."""
    return f"fleet-{index}"


@dataclass(frozen=True)
class Release:
    """A version of the deployment's weights. The first replica's own are version 0."""

    version: int
    source: str  # Nodes may keep the same files in different places.
    commit: str | None
    fingerprint: str

    @property
    def identity(self) -> tuple[int, str | None, str]:
        """Compare this: Serve pickles the module by value, so the actor has another `Release`."""
        return self.version, self.commit, self.fingerprint


def _version(release: Release | None) -> int:
    return release.version if release else 0


@dataclass
class _Replica:
    actor: Any
    calls: asyncio.Queue[tuple[int, str, tuple[Any, ...]]] = field(default_factory=asyncio.Queue)


class Fleet:
    def __init__(self) -> None:
        self._replicas: dict[str, _Replica] = {}
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._release: Release | None = None
        self._first_commit: str | None = None
        self._tokenizer: tuple[str | None, str] | None = None  # its commit and fingerprint
        self._updating = asyncio.Lock()
        self._failure: str | None = None

    async def set_failure(self, reason: str) -> None:
        """Why a replica has not loaded its model, until one does."""
        self._failure = reason

    async def failure(self) -> str | None:
        return self._failure

    async def expect(self, replica: Any) -> None:
        """Reading a first replica's handle imports Serve. That is best done while it loads."""

    async def first_commit(self) -> str | None:
        return self._first_commit

    async def tokenizer_commit(self) -> str | None:
        return self._tokenizer[0] if self._tokenizer else None

    async def accept_tokenizer(self, commit: str | None, fingerprint: str) -> bool:
        """The files of the `tokenizer` setting stay the first replica's, whatever the weights."""
        if self._tokenizer is None:
            self._tokenizer = commit, fingerprint
        return self._tokenizer == (commit, fingerprint)

    async def join(self, name: str, actor: Any, has: Release | None) -> Release | None:
        """Admits a replica, unless it must first load the release that this returns."""
        if name in self._replicas:
            return None
        async with self._updating:
            if _version(has) > _version(self._release):  # This actor was restarted.
                self._release = has
                await self.ask("load", has)
                await self.ask("require", _version(has))
            elif self._release is None:
                self._release = has
                self._first_commit = has.commit if has else None
            elif has is None or has.identity != self._release.identity:
                return self._release
            self._replicas[name] = _Replica(actor)
            self._failure = None
            return None

    async def join_stale(self, name: str, actor: Any) -> bool:
        """If no replica has the release, one that lacks it may stay, to take the next update."""
        async with self._updating:
            if _version(self._release) in (await self.ask("version")).values():
                return False
            self._replicas[name] = _Replica(actor)
            return True

    async def leave(self, name: str) -> None:
        self._replicas.pop(name, None)

    async def next_call(self, name: str) -> tuple[int, str, tuple[Any, ...]] | None:
        """Raises `KeyError` for a replica that has not joined this actor."""
        try:
            return await asyncio.wait_for(self._replicas[name].calls.get(), POLL_SECONDS)
        except TimeoutError:
            return None

    async def answer(self, number: int, value: Any) -> None:
        if number in self._answers:
            self._answers[number].set_result(value)

    async def ask(self, method: str, *args: Any) -> dict[str, Any]:
        """Each living replica's answer, which may be an exception."""
        names = list(self._replicas)
        answers = await asyncio.gather(*(self._ask(name, method, args) for name in names))
        return {
            name: answer for name, found in zip(names, answers, strict=True) for answer in found
        }

    async def survey(self, method: str) -> dict[str, Any]:
        """The same, for a question that changes nothing: one that fails or hangs is left out."""
        answers = {}

        async def ask(name: str) -> None:
            for answer in await self._ask(name, method, ()):
                if not isinstance(answer, Exception):
                    answers[name] = answer

        with suppress(TimeoutError):
            async with asyncio.timeout(_SURVEY_SECONDS):
                await asyncio.gather(*map(ask, list(self._replicas)))
        return dict(sorted(answers.items()))

    async def update(self, source: str, revision: str | None) -> int | Exception:
        """If any replica refuses the weights, none takes them. A caller's leaving stops nothing."""
        return await to_the_end(self._update(source, revision))

    async def _update(self, source: str, revision: str | None) -> int | Exception:
        async with self._updating:
            checks = list((await self.ask("check", source, revision)).values())
            if refusal := next((check for check in checks if isinstance(check, Exception)), None):
                return refusal
            if len(set(checks)) > 1:
                return InvalidRequestError(f"source: {source} differs from node to node")
            if not checks:
                return EngineError("no replica is running")
            release = Release(_version(self._release) + 1, source, *checks[0])
            loads = list((await self.ask("load", release)).values())
            if None not in loads:  # All still have the old weights.
                return loads[0] if loads else EngineError("no replica is running")
            self._release = release
            await self.ask("require", release.version)
            return release.version

    async def _ask(self, name: str, method: str, args: tuple[Any, ...]) -> list[Any]:
        """One answer, or none if the replica has gone."""
        number = next(self._numbers)
        replica = self._replicas.get(name)
        answer = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        try:
            if replica:
                replica.calls.put_nowait((number, method, args))
            while replica and self._replicas.get(name) is replica:
                await asyncio.wait([answer], timeout=1)
                if answer.done():
                    return [answer.result()]
                await replica.actor.__ray_ready__.remote()
        except RayActorError:
            await self.leave(name)
        finally:
            del self._answers[number]
        return []
