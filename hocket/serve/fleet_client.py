"""A replica's side of the fleet: it catches up with the weights, then answers the fleet's calls."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray import serve
from ray.exceptions import RayError

from hocket.actors.tasks import off_loop
from hocket.api.errors import EXPECTED
from hocket.engine import Engine
from hocket.engine.resolve import read_version
from hocket.models.weights.checkpoint import CheckpointError, folder_stamps
from hocket.outputs import Stats
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.serve.fleet import FLEET, POLL_SECONDS, Release

logger = logging.getLogger("ray.serve")


async def at_first_commit(config: EngineConfig) -> EngineConfig:
    """A hub's branches may have moved since the deployment's first replica read them."""
    fleet: Any = await asyncio.to_thread(serve.get_deployment_actor, FLEET)
    pinned = msgspec.structs.replace(
        config,
        revision=await fleet.first_commit.remote() or config.revision,
        tokenizer_revision=await fleet.tokenizer_commit.remote() or config.tokenizer_revision,
    )
    fleet.expect.remote(ray.get_runtime_context().current_actor)
    return pinned


class FleetClient:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._name = serve.get_replica_context().replica_id.unique_id
        self._fleet: Any = None
        self._stale: tuple[Release, str] | None = None  # the fleet's weights, and why not ours

    async def join(self) -> None:
        """Returns when this replica has the current weights, and will hear of the next."""
        self._fleet = await asyncio.to_thread(serve.get_deployment_actor, FLEET)
        await self._check_tokenizer()
        actor = ray.get_runtime_context().current_actor
        while release := await self._fleet.join.remote(self._name, actor, self._newest()):
            try:
                await self._load(release)
            except EXPECTED as error:
                reason = f"weights version {release.version} cannot be loaded: {error}"
                if not await self._fleet.join_stale.remote(self._name, actor):
                    raise EngineError(reason) from error
                reason += ". Put its files back, call update_weights, or deploy again"
                logger.error(reason)
                self._stale = release, reason
                return

    def check(self) -> None:
        """Raises while this replica lacks the current weights."""
        if self._stale:
            raise EngineError(self._stale[1])

    async def _check_tokenizer(self) -> None:
        files = self._engine.weights.tokenizer
        if files and not await self._fleet.accept_tokenizer.remote(files.commit, files.fingerprint):
            raise EngineError(
                f"the tokenizer {files.name} has changed since it was first read. "
                "Put its files back, or deploy again"
            )

    def _newest(self) -> Release:
        """A fleet actor that was restarted learns from this which versions are taken."""
        if self._stale:
            return self._stale[0]
        weights = self._engine.weights
        files = weights.checkpoint
        return Release(weights.number, files.name, files.commit, files.fingerprint)

    async def follow(self) -> None:
        """Runs until cancelled, or until this replica cannot follow the weights."""
        async with asyncio.TaskGroup() as calls:
            if self._stale:
                calls.create_task(self._restart_once_restored(self._stale[0]))
            while True:
                try:
                    if call := await self._fleet.next_call.remote(self._name):
                        calls.create_task(self._answer(*call))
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

    async def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        methods: dict[str, Any] = {
            "stats": self._engine.stats,
            "check": self._check,
            "load": self._load,
            "require": self._require,
            "version": self._version,
        }
        try:
            value = await methods[method](*args)
        except Exception as error:
            if not isinstance(error, InvalidRequestError):
                logger.warning("The fleet's call of %s failed: %r", method, error)
            value = error if isinstance(error, EXPECTED) else EngineError(repr(error))
        with suppress(RayError):
            await self._fleet.answer.remote(number, value)

    async def _version(self) -> int | None:
        """Of the weights that it serves. One whose engine has given up does not count."""
        self._engine.check()
        return None if self._stale else self._engine.weights.number

    async def _require(self, version: int) -> None:
        """The others have moved on. Closed, this replica fails its health check and is replaced."""
        if self._engine.weights.number < version:
            await self._engine.close()

    async def _restart_once_restored(self, release: Release) -> None:
        """If the release's files are put back, a new replica can load them."""
        config = self._engine.config
        seen = None  # Version 0 was read before the engine's start, which takes long.
        if release.version:
            config = msgspec.structs.replace(config, model=release.source, load_format="auto")
            seen = await off_loop(folder_stamps, config.model)
        tried = seen
        while self._stale:
            await asyncio.sleep(POLL_SECONDS)
            earlier = seen
            seen = await off_loop(folder_stamps, config.model)
            if seen == tried or seen != earlier:  # Nothing is new, or it is still being written.
                continue
            tried = seen
            with suppress(CheckpointError, OSError):
                found = await off_loop(read_version, config)
                if found.checkpoint.fingerprint == release.fingerprint and self._stale:
                    await self._engine.close()
                    return

    async def _check(self, source: str, revision: str | None) -> tuple[str | None, str]:
        checked = await self._engine.check_weights(source, revision=revision)
        assert checked is not None
        return checked.commit, checked.fingerprint

    async def _load(self, release: Release) -> None:
        if release.version <= self._engine.weights.number:
            raise EngineError(f"{release.source} has changed since it was first read")
        await self._engine.update_weights(
            release.source,
            revision=release.commit,
            version=release.version,
            fingerprint=release.fingerprint,
        )
        self._stale = None
