"""The actor that a model's Serve replicas share. It asks them all, and remembers what they serve.

Replicas poll for its calls. A call through Serve would miss those that are starting or draining.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ray.exceptions import RayActorError

from hocket.actors.tasks import to_the_end
from hocket.api.errors import NotFoundError
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.serve.plan import Lora, Plan

POLL_SECONDS = 5
_SURVEY_SECONDS = 5


def fleet_name(index: int) -> str:
    """A deployment has a fleet for each model that its replicas run."""
    return f"fleet-{index}"


@dataclass(frozen=True)
class Upload:
    """Tensors that were sent by name."""

    version: int
    names: frozenset[str]


@dataclass(frozen=True)
class Release:
    """A version of the deployment's weights. The first replica's own are version 0."""

    version: int
    source: str  # Nodes may keep the same files in different places.
    commit: str | None
    fingerprint: str
    # What was sent since those files, which then have a version of their own.
    uploads: tuple[Upload, ...] = ()
    earlier_version: int = 0

    @property
    def files_version(self) -> int:
        return self.earlier_version if self.uploads else self.version

    def with_upload(self, names: frozenset[str]) -> "Release":
        """An earlier one is dropped once later ones have replaced all of its tensors."""
        uploads = [Upload(self.version + 1, names)]
        for upload in reversed(self.uploads):
            if not upload.names <= names:
                uploads.insert(0, upload)
                names |= upload.names
        return replace(
            self,
            version=self.version + 1,
            uploads=tuple(uploads),
            earlier_version=self.files_version,
        )

    @property
    def identity(self) -> tuple[int, str | None, str]:
        """Compare this: Serve pickles the module by value, so the actor has another `Release`."""
        return self.version, self.commit, self.fingerprint


def _version(release: Release | None) -> int:
    return release.version if release else 0


def _first_error(answers: Iterable[Any]) -> Exception | None:
    return next((answer for answer in answers if isinstance(answer, Exception)), None)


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
        self._uploads: dict[int, bytes] = {}  # by version
        self._plan: Plan | None = None
        self._adapters: dict[str, Any] = {}  # by digest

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

    # Each change returns its error. A caller's leaving stops none of them.

    async def update(
        self, source: str | bytes, revision: str | None, mode: str = "wait"
    ) -> int | Exception:
        """If any replica refuses the weights, none takes them. Bytes are a safetensors file."""
        return await to_the_end(self._update(source, revision, mode))

    async def _update(
        self, source: str | bytes, revision: str | None, mode: str
    ) -> int | Exception:
        async with self._updating:
            checks = list((await self.ask("check", source, revision)).values())
            if refusal := _first_error(checks):
                return refusal
            if len(set(checks)) > 1:
                return InvalidRequestError(f"source: {source!s} differs from node to node")
            if not checks:
                return EngineError("no replica is running")
            if isinstance(source, str):
                release = Release(_version(self._release) + 1, source, *checks[0])
            else:
                assert self._release is not None
                release = self._release.with_upload(checks[0])
                self._uploads[release.version] = source
            loads = list((await self.ask("load", release, mode)).values())
            if None in loads:
                self._release = release
                await self.ask("require", release.version)
                await self._note_whole_weights()
            needed = {upload.version for upload in self._release.uploads} if self._release else ()
            self._uploads = {key: each for key, each in self._uploads.items() if key in needed}
            if None not in loads:  # All still have the old weights.
                return loads[0] if loads else EngineError("no replica is running")
            return release.version

    async def _note_whole_weights(self) -> None:
        plan = self._plan
        if plan and plan.dropped and True in (await self.ask("has_all_weights")).values():
            await self._enforce(replace(plan, dropped=False))

    async def upload(self, version: int) -> bytes | Exception:
        lost = EngineError("its tensors were lost with the Fleet actor")
        return self._uploads.get(version, lost)

    async def plan(self) -> Plan | None:
        return self._plan

    async def adapter(self, digest: str) -> Any:
        return self._adapters[digest]

    async def offer(self, plan: Plan, adapters: dict[str, Any]) -> None:
        """The first replica's plan; or, once this actor was restarted, the newest of any."""
        async with self._updating:
            if self._plan is None or plan.number > self._plan.number:
                self._adapters |= adapters
                self._plan = plan
                await self._require_plan()

    async def load_lora(
        self, name: str, adapter: Any, root: str | None, replaces: bool
    ) -> Exception | None:
        def change(plan: Plan) -> Plan | Exception:
            if name in plan.loras and not replaces:
                return InvalidRequestError(
                    f"name: {name!r} is loaded already; send load_inplace to replace it"
                )
            self._adapters[adapter.digest] = adapter
            return replace(plan, loras=plan.loras | {name: Lora(adapter.digest, root)})

        return await to_the_end(self._change(change))

    async def unload_lora(self, name: str) -> Exception | None:
        def change(plan: Plan) -> Plan | Exception:
            if name not in plan.loras:
                return NotFoundError(f"name: no adapter named {name!r} is loaded")
            others = {each: lora for each, lora in plan.loras.items() if each != name}
            return replace(plan, loras=others)

        return await to_the_end(self._change(change))

    async def sleep(self, level: int, mode: str) -> Exception | None:
        def change(plan: Plan) -> Plan:
            # As in an engine, level 2 twice with no wake between keeps what has come meanwhile.
            dropped = plan.dropped or (level == 2 and plan.level < 2)
            return replace(plan, level=max(level, plan.level), dropped=dropped, mode=mode)

        return await to_the_end(self._change(change))

    async def wake_up(self) -> Exception | None:
        return await to_the_end(self._change(lambda plan: replace(plan, level=0)))

    async def _change(self, change: Callable[[Plan], Plan | Exception]) -> Exception | None:
        """If any replica cannot follow the new plan, all go back to the old one."""
        async with self._updating:
            before = self._plan
            if before is None or not self._replicas:
                return EngineError("no replica is running")
            plan = change(before)
            if isinstance(plan, Exception):
                return plan
            self._plan = replace(plan, number=before.number + 1)
            answers = (await self.ask("follow_plan")).values()
            refusal = _first_error(answers)
            if not any(answers):
                refusal = EngineError("no replica is running")
            if refusal:
                await self._enforce(before)
            self._forget_adapters()
            return refusal

    async def _enforce(self, plan: Plan) -> None:
        assert self._plan is not None
        self._plan = replace(plan, number=self._plan.number + 1)
        await self._require_plan()

    async def _require_plan(self) -> None:
        """A replica that cannot follow it is replaced."""
        await self.ask("require_plan")
        self._forget_adapters()

    def _forget_adapters(self) -> None:
        assert self._plan is not None
        self._adapters = {digest: self._adapters[digest] for digest in self._plan.digests}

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
