"""A model's side of its fleet: it catches up with the weights, and then follows their updates."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import msgspec
import ray

from hocket.actors.tasks import off_loop
from hocket.api.errors import EXPECTED
from hocket.engine import Engine
from hocket.engine.resolve import read_version
from hocket.models.weights.checkpoint import CheckpointError, folder_stamps
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.serve.fleet import POLL_SECONDS, Release
from hocket.serve.fleet_member import FleetMember, Methods, find_fleet

logger = logging.getLogger(__name__)


async def at_first_commit(config: EngineConfig, fleet_name: str) -> EngineConfig:
    """A hub's branches may have moved since the deployment's first replica read them."""
    fleet = await find_fleet(fleet_name)
    pinned = msgspec.structs.replace(
        config,
        revision=await fleet.first_commit.remote() or config.revision,
        tokenizer_revision=await fleet.tokenizer_commit.remote() or config.tokenizer_revision,
    )
    fleet.expect.remote(ray.get_runtime_context().current_actor)
    return pinned


class FleetClient(FleetMember):
    def __init__(self, fleet_name: str, engine: Engine, methods: Methods) -> None:
        own: Methods = {
            "check": self._check,
            "load": self._load,
            "require": self._require,
            "version": self._version,
        }
        super().__init__(fleet_name, {**methods, **own})
        self._engine = engine
        self._stale: tuple[Release, str] | None = None  # the fleet's weights, and why not ours

    async def _enter(self, actor: Any) -> None:
        """Returns when this replica has the current weights, and will hear of the next."""
        await self._check_tokenizer()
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
            await super().follow()

    async def update_all(self, source: str, revision: str | None) -> int:
        outcome = await self._call("update", source, revision)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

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
