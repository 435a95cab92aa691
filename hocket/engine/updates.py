"""Swapping weights: checked on every shard while serving, then written during a short pause."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from hocket.actors.replica import Replica
from hocket.actors.supervision.feed import Bucket
from hocket.actors.supervision.history import Change, Version
from hocket.actors.supervision.supervisor import ManagedReplica
from hocket.actors.tasks import off_loop, to_the_end, together
from hocket.engine.embedding import Embedder
from hocket.engine.lifecycle import Lifecycle, Running
from hocket.engine.resolve import describe_model
from hocket.engine.streams import PauseMode, check_mode
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.likeness import difference
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, InvalidRequestError

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Iterable[tuple[str, Any]] | Mapping[str, Any]

_Part = Checkpoint | Bucket | None  # None says that all have come


class Updater:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self.one_at_a_time = asyncio.Lock()

    async def check(self, source: Source, revision: str | None) -> Checkpoint | None:
        async with self._staged(source, revision, None) as staging:
            return staging.change.checkpoint

    async def update(
        self,
        source: Source,
        revision: str | None,
        version: int | None,
        fingerprint: str | None,
        mode: PauseMode = "wait",
    ) -> int:
        check_mode(mode)
        async with self._staged(source, revision, fingerprint) as staging:
            running = self._lifecycle.running
            current = running.supervisor.history.current.number
            version = current + 1 if version is None else version
            if version <= current:
                raise InvalidRequestError(f"version: must be above {current}")
            await staging.verify()
            began = time.monotonic()
            waits = running.streams.must_wait(mode)
            async with running.streams.paused(mode):
                if waits:  # Open requests may have taken long to finish.
                    await staging.verify()
                await staging.commit(version)
            pause = running.streams.stats.weights_pause_seconds = time.monotonic() - began
        logger.info("Weights %d serve, after a pause of %.3f s", version, pause)
        return version

    @asynccontextmanager
    async def _staged(
        self, source: Source, revision: str | None, fingerprint: str | None
    ) -> AsyncIterator["_Staging"]:
        """Enters once every shard has accepted the weights. A refusal changes nothing."""
        async with self.one_at_a_time:
            running = self._lifecycle.running
            info = running.resolved.model
            if reason := running.resolved.unsupported.weight_updates:
                raise InvalidRequestError(f"source: {reason}")
            assert info is not None
            staging = _Staging(running, info)
            try:
                if isinstance(source, str | os.PathLike):
                    model = os.fspath(source)
                    config = next(iter(running.resolved.settings.values())).config
                    pinned = await off_loop(_pin_like, config, info, model, revision, fingerprint)
                    await off_loop(_check_dense, running.resolved.request_settings.embedder, pinned)
                    await staging.send_all(pinned)
                else:
                    await staging.send_all(source)
                yield staging
            except (CheckpointError, OSError) as error:
                running.streams.check()  # Closing removes the temporary files.
                raise InvalidRequestError(f"source: {error}") from error
            finally:
                await to_the_end(staging.drop())


class _Staging:
    def __init__(self, running: Running, info: ModelInfo) -> None:
        self._running = running
        self._info = info
        self._supervisor = running.supervisor
        self._replicas: list[Replica] = []
        self._sent: list[_Part] = []
        self._has_begun_again = False
        self.change = Change()

    async def send_all(self, source: Checkpoint | Source) -> None:
        if isinstance(source, Checkpoint):
            self.change.checkpoint = source
        await self._find_replicas()
        if isinstance(source, Checkpoint):
            await self._send(source)
        elif isinstance(source, Iterable) and not isinstance(source, str):
            await self._send_tensors(source.items() if isinstance(source, Mapping) else source)
        else:
            raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")
        await self._send(None)

    async def verify(self) -> None:
        """That a checkpoint's files are still those that were checked."""
        if self.change.checkpoint:
            await off_loop(self.change.checkpoint.verify_weights)

    async def commit(self, number: int) -> None:
        """Returns once a replica has the new weights. If none can, the old version is put back."""
        supervisor = self._supervisor
        before = supervisor.history.current
        await to_the_end(self._write(number, before))
        while not supervisor.sound_replicas:
            self._running.streams.check()
            if supervisor.router.unavailable:
                await self._put_back(before)
            await asyncio.sleep(0.05)

    async def _write(self, number: int, before: Version) -> None:
        """A replica that does not take the weights is replaced."""
        supervisor = self._supervisor

        async def write(managed: ManagedReplica) -> None:
            replica = managed.sound_replica
            try:
                if replica is None:
                    raise EngineError("it is not serving")
                if replica.asleep:
                    return
                if replica in self._replicas:
                    await replica.on_shards("write_weights")
                else:  # It has joined since the check.
                    await supervisor.history.catch_up(replica, before)
            except Exception as error:
                supervisor.replace(managed, f"it could not take new weights: {error}")

        async with supervisor.weights_lock:
            supervisor.history.accept(self.change, number)
            await together(*map(write, supervisor.managed.values()))

    async def _put_back(self, before: Version) -> None:
        """Raises why no replica could start, unless one has started meanwhile."""
        supervisor = self._supervisor
        async with supervisor.weights_lock:
            causes = [
                managed.start_error
                for managed in supervisor.managed.values()
                if managed.start_error
            ]
            if supervisor.sound_replicas or not causes:
                return
            supervisor.history.current = before
            for managed in supervisor.managed.values():
                supervisor.replace(managed, "the update was refused")
        kind = CheckpointError if isinstance(causes[0], CheckpointError) else EngineError
        raise kind(f"no replica could start with these weights: {causes[0]}")

    async def drop(self) -> None:
        calls = (replica.drop_staged_weights() for replica in self._replicas)
        await asyncio.gather(*calls, return_exceptions=True)  # A dead shard has nothing to drop.
        await off_loop(self._supervisor.history.prune)

    async def _send_tensors(self, named: Iterable[tuple[str, Any]]) -> None:
        buckets = self._supervisor.history.record(self.change, self._info, named)
        # The thread must have ended before its files are removed.
        while bucket := await to_the_end(off_loop(next, buckets, None)):
            await self._send(bucket)
        with suppress(EngineError):  # The next part finds that the replica has died.
            shards = self._replicas[0].placement.shards
            answers = await together(*(shard.call("superseding_names") for shard in shards))
            # Only the last stage knows whether the head is a tensor of its own.
            self.change.superseding = None if None in answers else answers[-1]

    async def _find_replicas(self) -> None:
        try:
            await self._supervisor.wait_for_a_replica()
        except EngineError:
            self._running.streams.check()
            # The old checkpoint may be gone. The next start will check a new one.
            if not self.change.checkpoint:
                raise
        self._replicas = self._supervisor.sound_replicas

    async def _send(self, part: _Part) -> None:
        """If all replicas die, a replacement gets every part. If that dies too, they may be why."""
        self._running.streams.check()
        self._sent.append(replace(part, on_card=None) if isinstance(part, Bucket) else part)
        try:
            await self._stage(part)
        except EngineError as error:
            if self._has_begun_again:
                raise
            self._has_begun_again = True
            for managed in self._supervisor.managed.values():
                if managed.replica in self._replicas:
                    self._supervisor.replace(managed, f"it could not check new weights: {error}")
            await self._find_replicas()
            for earlier in self._sent:
                await self._stage(earlier)

    async def _stage(self, part: _Part) -> None:
        """A replica that dies meanwhile is left out, so long as another can check the weights."""
        calls = (replica.stage_weights(part) for replica in self._replicas)
        errors = await to_the_end(asyncio.gather(*calls, return_exceptions=True))
        refusals = [error for error in errors if error and not isinstance(error, EngineError)]
        if refusals or (errors and all(errors)):
            raise next(error for error in [*refusals, *errors] if error)
        self._replicas = [r for r, error in zip(self._replicas, errors, strict=True) if not error]


def _check_dense(embedder: Embedder | str, checkpoint: Checkpoint) -> None:
    """An embedder's dense layers run in the engine, and stay as they were at its start."""
    layers = () if isinstance(embedder, str) else embedder.pooling.layers
    for layer in filter(None, layers):
        if checkpoint.path(layer.file).read_bytes() != layer.content:
            raise CheckpointError(
                f"{checkpoint.name} has another {layer.file}, which only a new engine can load"
            )


def _pin_like(
    config: EngineConfig, info: ModelInfo, model: str, revision: str | None, fingerprint: str | None
) -> Checkpoint:
    checkpoint = Checkpoint.open(model, revision).pin_settings(code=config.trust_remote_code)
    as_stored = describe_model(msgspec.structs.replace(config, quantization=None), checkpoint)
    if found := difference(info, as_stored):
        raise CheckpointError(f"{model} has {found}")
    checkpoint = checkpoint.pin_weights()
    if fingerprint not in (None, checkpoint.fingerprint):
        raise CheckpointError(f"{model} has changed since it was checked")
    return checkpoint
