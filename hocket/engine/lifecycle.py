"""An engine's life: reading its model, starting its replicas, and closing them."""

import asyncio
import logging
import os
import sys
import traceback
from collections.abc import AsyncIterator, Container
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from hocket.actors.hosts.bundles import ReplicaBundles
from hocket.actors.hosts.host import Host, load_host
from hocket.actors.replica import Replica
from hocket.actors.sharded import start_sharded
from hocket.actors.sparsity import SharedChannels
from hocket.actors.supervision.history import History, Version
from hocket.actors.supervision.supervisor import Supervisor
from hocket.actors.tasks import check_loop, off_loop, to_the_end, together
from hocket.actors.vllm import start_vllm
from hocket.engine.adapters import Adapters, read_modules
from hocket.engine.channel_file import read_channels
from hocket.engine.fingerprint import Fingerprint
from hocket.engine.resolve import ResolvedConfig, read_version, resolve_config
from hocket.engine.streams import Streams
from hocket.engine.validation import Validator
from hocket.media.decoder import Decoder
from hocket.models.channels import Channels
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.scratch import remove_abandoned
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.errors import EngineError
from hocket.runtime.settings import EngineInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    """What an engine has while it runs."""

    resolved: ResolvedConfig
    supervisor: Supervisor
    info: EngineInfo
    validator: Validator
    streams: Streams
    adapters: Adapters


class _ReplicaStarter:
    """Starts an engine's replicas, and lets none serve whose files changed as it read them."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        channels: Channels | None,
        roles: list[Role],
        bundles: ReplicaBundles | None,
    ) -> None:
        self._config = resolved.config
        self._channels = SharedChannels(channels)
        self._resolved = resolved
        self._sizes = tuple(self._config.for_role(role).shards for role in roles)
        self._bundles = bundles
        self.live: Container[int] = ()  # the ids of the engine's replicas
        self.promised = 0  # the engine's max_model_len, once its first replicas are up

    @asynccontextmanager
    async def __call__(
        self, replica_id: int, role: Role, weights: Checkpoint | None
    ) -> AsyncIterator[Replica]:
        config = self._config_of(replica_id, role)  # First, so that replicas ask in their order.
        if weights:
            await off_loop(_refuse_if_changed, weights)
        async with self._start(config, replica_id, role, weights) as replica:
            if self.promised:  # The first replicas share one pass over the files.
                await off_loop(self.verify, weights)
            yield replica

    def verify(self, weights: Checkpoint | None) -> None:
        if weights:
            weights.verify_weights()
        if self._config.engine == "vllm":  # It reads these for itself, at every start.
            self._resolved.checkpoint.verify_settings()
            if self._resolved.other_tokenizer:
                self._resolved.other_tokenizer.verify_settings()

    def _config_of(self, replica_id: int, role: Role) -> EngineConfig:
        config = self._config.for_role(role)
        if self._bundles is None:
            return config
        own = self._bundles.take(replica_id, config.shards, self.live)
        return msgspec.structs.replace(config, placement_group_bundles=own)

    def _start(
        self, config: EngineConfig, replica_id: int, role: Role, weights: Checkpoint | None
    ) -> AbstractAsyncContextManager[Replica]:
        if config.engine == "vllm":
            tokenizer = self._resolved.other_tokenizer
            at_commits = msgspec.structs.replace(
                config,
                revision=self._resolved.checkpoint.commit,
                tokenizer_revision=tokenizer.commit if tokenizer else None,
            )
            return start_vllm(at_commits, self._sizes, replica_id)
        trace = f"{config.trace}.{replica_id}" if config.trace and replica_id else config.trace
        settings = msgspec.structs.replace(
            self._resolved.settings[role],
            config=config,
            weights=weights,
            replica_sizes=self._sizes,
            replica_id=replica_id,
            trace=trace,
        )
        return start_sharded(settings, self._channels, self.promised)


def _refuse_if_changed(weights: Checkpoint) -> None:
    """Saves starting actors that could only find the same."""
    with weights.unchanged():
        pass


def _read_model(config: EngineConfig) -> tuple[ResolvedConfig, Version, Channels | None]:
    remove_abandoned()
    resolved = resolve_config(config)
    first = read_version(config, resolved)
    return resolved, first, read_channels(resolved, first)


async def _first_replicas(
    config: EngineConfig, host: Host
) -> tuple[list[Role], ReplicaBundles | None]:
    """Their roles; and with `placement_group`, what gives each its bundles."""
    roles = [
        role for role, count in config.roles.items() for _ in range(1 if count == "auto" else count)
    ]
    fills = "auto" in config.roles.values()
    if not config.placement_group:
        return roles * (host.room(config) if fills else 1), None
    shards = sum(config.for_role(role).shards for role in roles)
    indices = await host.usable_bundles(config, shards)
    return roles * (len(indices) // shards if fills else 1), ReplicaBundles(indices)


@asynccontextmanager
async def _run(config: EngineConfig) -> AsyncIterator[Running]:
    read, host = await asyncio.gather(off_loop(_read_model, config), load_host(config))
    resolved, first, channels = read
    config = resolved.config
    modules = await off_loop(read_modules, resolved, first.base)
    async with host.connected():
        roles, bundles = await _first_replicas(config, host)
        starter = _ReplicaStarter(resolved, channels, roles, bundles)
        supervisor = Supervisor(config, starter, History(first))
        starter.live = supervisor.managed
        adapters = Adapters(resolved, supervisor, modules)
        del modules  # One that is unloaded must leave no copy.
        media = Decoder(config, resolved.request_settings.processor_files)
        try:
            await together(*map(supervisor.add, roles), media.try_processor())
            infos = [replica.info for replica in supervisor.replicas]
            info = min(infos, key=lambda info: info.max_model_len)
            supervisor.info = info
            starter.promised = info.max_model_len
            await off_loop(starter.verify, first.base)
            validator = Validator(resolved, info, media, adapters.find)
            fingerprint = Fingerprint(supervisor.history, resolved, channels, info)
            streams = Streams(
                supervisor.router.send,
                validator.tokenizer,
                supervisor.history,
                media,
                fingerprint,
                supervisor.settle,
            )
            supervisor.router.listener = streams
            with closing(validator):
                yield Running(resolved, supervisor, info, validator, streams, adapters)
        finally:
            adapters.close()
            media.close()
            await to_the_end(supervisor.close())
            await off_loop(remove_abandoned)  # Shards are killed, and cannot clean up.


class Lifecycle:
    """One task owns the actors from their start to their end, whoever starts and closes it."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._task: asyncio.Task[None] | None = None
        self._running: Running | None = None
        self._owner: int | None = None

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that started the engine."""
        return self._owner not in (None, os.getpid())

    @property
    def running(self) -> Running:
        if self._running is None:
            raise EngineError("the engine is not started: use `async with Engine(...)`")
        self._running.streams.check()
        return self._running

    async def start(self) -> None:
        if self._task:
            raise EngineError("an Engine starts only once")
        self._owner = os.getpid()
        started = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._live(started))
        try:
            await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.close()
            raise
        if not started.done():
            await self._task

    async def close(self) -> None:
        if self.inherited:
            return
        if self._task and not self._task.done():
            check_loop(self._task.get_loop(), "Engine")
        if self._running:
            self._running.streams.close()
        if self._task:
            if not self._task.cancelling():  # A second cancellation would cut the clean-up short.
                self._task.cancel()
            await asyncio.wait([self._task])

    async def _live(self, started: asyncio.Future[None]) -> None:
        try:
            async with _run(self._config) as self._running:
                started.set_result(None)
                await asyncio.Event().wait()
        except (EngineError, ValueError):
            raise
        except Exception as error:
            if started.done():
                raise
            cause = f"{type(error).__name__}: {error}"  # An OSError's repr leaves out its file.
            raise EngineError(f"could not start {self._config.model}: {cause}") from error


def end_forked_child(error: BaseException | None) -> NoReturn:
    """On its way out it would cancel the loop's tasks, whose sockets are its parent's."""
    status = error.code if isinstance(error, SystemExit) else error
    if isinstance(status, BaseException):
        traceback.print_exception(status)
    elif isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))
