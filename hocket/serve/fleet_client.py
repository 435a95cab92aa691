"""A model's side of its fleet: it catches up with the weights, and then follows their updates."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import ray

from hocket.actors.tasks import off_loop
from hocket.api.errors import EXPECTED
from hocket.engine import Engine
from hocket.engine.resolve import read_version
from hocket.engine.streams import PauseMode, check_mode
from hocket.models.weights.checkpoint import CheckpointError, folder_stamps
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.serve.fleet import POLL_SECONDS, Release
from hocket.serve.fleet_member import FleetMember, Methods, find_fleet
from hocket.serve.plan_follower import PlanFollower
from hocket.uploads import pack, unpack

logger = logging.getLogger(__name__)


async def at_first_commit(config: EngineConfig, fleet_name: str) -> EngineConfig:
    """A hub's branches may have moved since the deployment's first replica read them.

    A later replica has its adapters from the fleet's plan. A first one's engine reads
    `lora_modules` too, so that a mistake in them shows before the weights are loaded.
    """
    fleet = await find_fleet(fleet_name)
    pinned = msgspec.structs.replace(
        config,
        revision=await fleet.first_commit.remote() or config.revision,
        tokenizer_revision=await fleet.tokenizer_commit.remote() or config.tokenizer_revision,
        lora_modules=None if await fleet.plan.remote() else config.lora_modules,
    )
    fleet.expect.remote(ray.get_runtime_context().current_actor)
    return pinned


class FleetClient(FleetMember):
    def __init__(
        self, fleet_name: str, engine: Engine, methods: Methods, lora_modules: Mapping[str, str]
    ) -> None:
        self.plans = PlanFollower(engine, self._call, lora_modules)
        own: Methods = {
            "follow_plan": self.plans.follow,
            "require_plan": self.plans.require,
            "check": self._check,
            "has_all_weights": self._has_all_weights,
            "load": self._load,
            "require": self._require,
            "version": self._version,
        }
        super().__init__(fleet_name, {**methods, **own})
        self._engine = engine
        self._stale: tuple[Release, str] | None = None  # the fleet's weights, and why not ours
        self._release: Release | None = None  # the last that it has loaded

    async def _enter(self, actor: Any) -> None:
        """Returns when this replica is as the others are, and will hear of the next change."""
        await self._check_tokenizer()
        await self.plans.offer()
        await self._join_with_weights(actor)
        try:
            await self.plans.require()
        except BaseException:
            await self.leave()  # The fleet would wait for its answers.
            raise

    async def _join_with_weights(self, actor: Any) -> None:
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
        if self._release and self._release.version == weights.number:
            return self._release
        files = weights.checkpoint
        return Release(weights.number, files.name, files.commit, files.fingerprint)

    async def follow(self) -> None:
        """Runs until cancelled, or until this replica cannot follow the weights."""
        async with asyncio.TaskGroup() as calls:
            if self._stale:
                calls.create_task(self._restart_once_restored(self._stale[0]))
            await super().follow()

    # `Engine`'s methods, for every replica and for those that start later.

    async def update_weights(
        self, source: Any, mode: PauseMode = "wait", *, revision: str | None = None
    ) -> int:
        check_mode(mode)
        if not isinstance(source, str | os.PathLike | bytes):
            source = await off_loop(pack, source)
        return await self._call("update", os.fspath(source), revision, mode)

    async def load_lora(
        self,
        name: str,
        source: Any,
        *,
        config: Any = None,
        revision: str | None = None,
        replaces: bool = True,
    ) -> None:
        root = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        if isinstance(source, bytes):
            source = await off_loop(unpack, source)
        adapter = await self._engine.read_lora(source, config=config, revision=revision)
        await self._call("load_lora", name, adapter, root, replaces)

    async def unload_lora(self, name: str) -> None:
        await self._call("unload_lora", name)

    async def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        check_mode(mode)
        if level not in (1, 2):
            raise InvalidRequestError("level: must be 1 or 2")
        await self._call("sleep", level, mode)

    async def wake_up(self) -> None:
        await self._call("wake_up")

    # The fleet's calls

    async def _version(self) -> int | None:
        """Of the weights that it serves. One whose engine has given up does not count."""
        self._engine.check()
        return None if self._stale else self._engine.weights.number

    async def _has_all_weights(self) -> bool:
        return not self._engine.missing_weights

    async def _require(self, version: int) -> None:
        """The others have moved on. Closed, this replica fails its health check and is replaced."""
        if self._engine.weights.number < version:
            await self._engine.close()

    async def _restart_once_restored(self, release: Release) -> None:
        """If the release's files are put back, a new replica can load them."""
        config = self._engine.config
        seen = None  # Version 0 was read before the engine's start, which takes long.
        if release.files_version:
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

    async def _check(
        self, source: str | bytes, revision: str | None
    ) -> tuple[str | None, str] | frozenset[str]:
        """A checkpoint's commit and fingerprint, or the names in an upload."""
        if isinstance(source, bytes):
            self.check()
            tensors = await off_loop(unpack, source)
            await self._engine.check_weights(tensors, revision=revision)
            return frozenset(tensors)
        checked = await self._engine.check_weights(source, revision=revision)
        assert checked is not None
        return checked.commit, checked.fingerprint

    async def _load(self, release: Release, mode: PauseMode = "wait") -> None:
        engine = self._engine
        files = engine.weights.checkpoint
        has_files = (files.commit, files.fingerprint) == (release.commit, release.fingerprint)
        if release.files_version > engine.weights.number:
            await engine.update_weights(
                release.source,
                mode,
                revision=release.commit,
                version=release.files_version,
                fingerprint=release.fingerprint,
            )
        elif not has_files or release.version <= engine.weights.number:
            raise EngineError(f"{release.source} has changed since it was first read")
        for upload in release.uploads:
            if upload.version > engine.weights.number:
                tensors = await off_loop(unpack, await self._call("upload", upload.version))
                await engine.update_weights(tensors, mode, version=upload.version)
        self._release = release
        self._stale = None
