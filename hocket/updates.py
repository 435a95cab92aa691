"""Swapping weights: checked on every shard while serving, then written during a short pause."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from hocket.actors.replica import Replica
from hocket.actors.routing.history import Draft
from hocket.actors.routing.supervisor import Post
from hocket.actors.tasks import off_loop, to_the_end, together
from hocket.lifecycle import Lifecycle, Running
from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.models.pieces import Piece, buckets
from hocket.models.spec import ModelSpec, read_spec
from hocket.runtime.errors import EngineError, InvalidRequestError

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Iterable[tuple[str, Any]] | Mapping[str, Any]

_MAY_DIFFER = {"dtype", "max_position_embeddings"}


class Updater:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._one_at_a_time = asyncio.Lock()

    @asynccontextmanager
    async def staged(self, source: Source, revision: str | None) -> AsyncIterator["_Staging"]:
        """Enters once every shard has accepted the weights. A refusal changes nothing."""
        async with self._one_at_a_time:
            running = self._lifecycle.running
            if running.blueprint.spec is None:
                raise InvalidRequestError(f"source: {running.blueprint.cannot['update']}")
            staging = _Staging(running)
            try:
                try:
                    await staging.send_all(running.blueprint.spec, source, revision)
                except (CheckpointError, OSError) as error:
                    raise InvalidRequestError(f"source: {error}") from error
                yield staging
            finally:
                await to_the_end(staging.drop())

    async def update(self, source: Source, revision: str | None, version: int | None) -> int:
        async with self.staged(source, revision) as staging:
            streams, began = self._lifecycle.running.streams, time.monotonic()
            tally = streams.tally
            version = tally.weights_version + 1 if version is None else version
            if version <= tally.weights_version:
                raise InvalidRequestError(f"version: must be above {tally.weights_version}")
            async with streams.paused():
                await to_the_end(staging.write(version))
            pause = tally.weights_pause_seconds = time.monotonic() - began
        logger.info("Weights %d serve, after a pause of %.3f s", version, pause)
        return version


class _Staging:
    def __init__(self, running: Running) -> None:
        self._running, self._supervisor, self._draft = running, running.supervisor, Draft()
        self._replicas: list[Replica] = []

    async def send_all(self, spec: ModelSpec, source: Source, revision: str | None) -> None:
        supervisor = self._supervisor
        while not any(post.replica for post in supervisor.posts.values()):
            self._running.streams.check()
            if supervisor.router.unavailable:
                if isinstance(source, str | os.PathLike):
                    break  # The old checkpoint may be gone. The next start will check this one.
                raise EngineError(*supervisor.router.unavailable.args)
            await asyncio.sleep(0.1)
        self._replicas = [post.replica for post in supervisor.posts.values() if post.replica]
        if isinstance(source, str | os.PathLike):
            await self._send(await off_loop(_open_like, spec, os.fspath(source), revision))
        elif isinstance(source, Iterable):
            parts = buckets(source.items() if isinstance(source, Mapping) else source)
            while bucket := await off_loop(next, parts, None):
                await self._send(bucket)
        else:
            raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")
        await self._send(None)

    async def write(self, version: int) -> None:
        """From here on the new weights are the engine's. A replica that lacks them is replaced."""
        supervisor = self._supervisor

        async def write(post: Post, replica: Replica) -> None:
            try:
                if replica not in self._replicas or not post.station:
                    raise EngineError("it missed an update of the weights")
                await replica.counters()
                await replica.on_shards("write_weights")
            except Exception as error:
                if post.replica is replica:
                    supervisor.replace(post, f"it could not take new weights: {error}")

        async with supervisor.weights_lock:
            supervisor.history.accept(self._draft)
            self._running.streams.tally.weights_version = version
            for post in supervisor.posts.values():
                if post.hopeless and not post.replica:
                    supervisor.replace(post, "it has new weights to start from")
            await together(*(write(p, p.replica) for p in supervisor.posts.values() if p.replica))

    async def drop(self) -> None:
        calls = (replica.on_shards("drop_staged_weights") for replica in self._replicas)
        await asyncio.gather(*calls, return_exceptions=True)  # A dead shard has nothing to drop.
        await off_loop(self._supervisor.history.discard, self._draft)

    async def _send(self, part: Checkpoint | list[Piece] | None) -> None:
        """A replica that dies meanwhile is left out, so long as another can check the weights."""
        if part:
            await to_the_end(off_loop(self._supervisor.history.record, self._draft, part))
        calls = (replica.on_shards("stage_weights", part) for replica in self._replicas)
        errors = await to_the_end(asyncio.gather(*calls, return_exceptions=True))
        refusals = [error for error in errors if error and not isinstance(error, EngineError)]
        if refusals or (errors and all(errors)):
            raise next(error for error in [*refusals, *errors] if error)
        self._replicas = [r for r, error in zip(self._replicas, errors, strict=True) if not error]


def _open_like(spec: ModelSpec, model: str, revision: str | None) -> Checkpoint:
    checkpoint = Checkpoint.open(model, revision)
    ours, theirs = msgspec.structs.asdict(spec), msgspec.structs.asdict(read_spec(checkpoint))
    for name in ours.keys() - _MAY_DIFFER:
        if theirs[name] != ours[name]:
            raise CheckpointError(f"{model} has {name} {theirs[name]}, not {ours[name]}")
    return checkpoint
