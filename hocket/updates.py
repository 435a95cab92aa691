"""Swapping weights: checked on every shard while serving, then written during a short pause."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from hocket.actors.tasks import off_loop, to_the_end
from hocket.lifecycle import Lifecycle, Running
from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.models.pieces import buckets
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
    async def staged(self, source: Source, revision: str | None) -> AsyncIterator[Running]:
        """Enters once every shard has accepted the weights. A refusal changes nothing."""
        async with self._one_at_a_time:
            running = self._lifecycle.running
            if running.blueprint.spec is None:
                raise InvalidRequestError(f"source: {running.blueprint.cannot['update']}")
            try:
                try:
                    await _stage(running, running.blueprint.spec, source, revision)
                except (CheckpointError, OSError) as error:
                    raise InvalidRequestError(f"source: {error}") from error
                yield running
            finally:
                with suppress(EngineError):  # A dead shard has nothing left to drop.
                    await to_the_end(running.replica.on_shards("drop_staged_weights"))

    async def update(self, source: Source, revision: str | None, version: int | None) -> int:
        async with self.staged(source, revision) as running:
            tally, began = running.streams.tally, time.monotonic()
            version = tally.weights_version + 1 if version is None else version
            if version <= tally.weights_version:
                raise InvalidRequestError(f"version: must be above {tally.weights_version}")
            async with running.streams.paused():
                await running.counters()
                await to_the_end(self._write(running, version))
            tally.weights_pause_seconds = time.monotonic() - began
        logger.info(
            "Weights %d serve, after a pause of %.3f s", version, tally.weights_pause_seconds
        )
        return version

    async def _write(self, running: Running, version: int) -> None:
        try:
            await running.replica.on_shards("write_weights")
        except Exception as error:  # Half-written weights must never serve.
            reason = f"the engine failed while writing new weights: {error!r}"
            await self._lifecycle.close(reason)
            raise EngineError(reason) from error
        running.streams.tally.weights_version = version


async def _stage(running: Running, spec: ModelSpec, source: Source, revision: str | None) -> None:
    async def send(part: object) -> None:
        await to_the_end(running.replica.on_shards("stage_weights", part))

    if isinstance(source, str | os.PathLike):
        await send(await off_loop(_open_like, spec, os.fspath(source), revision))
    elif isinstance(source, Iterable):
        parts = buckets(source.items() if isinstance(source, Mapping) else source)
        while bucket := await off_loop(next, parts, None):
            await send(bucket)
    else:
        raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")
    await send(None)


def _open_like(spec: ModelSpec, model: str, revision: str | None) -> Checkpoint:
    checkpoint = Checkpoint.open(model, revision)
    ours, theirs = msgspec.structs.asdict(spec), msgspec.structs.asdict(read_spec(checkpoint))
    for name in ours.keys() - _MAY_DIFFER:
        if theirs[name] != ours[name]:
            raise CheckpointError(f"{model} has {name} {theirs[name]}, not {ours[name]}")
    return checkpoint
