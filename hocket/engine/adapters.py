"""The engine's LoRA adapters: their names, and which of them the replicas must hold.

An adapter stays on the shards for as long as anything refers to its `LoadedAdapter`: its name, or a
job that was checked under that name. So a request finishes on the adapter that it began with.
"""

import asyncio
import itertools
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from hocket.actors.replica import Replica
from hocket.actors.supervision.supervisor import ManagedReplica, Supervisor
from hocket.actors.tasks import off_loop, to_the_end
from hocket.engine.jobs import LoadedAdapter
from hocket.engine.resolve import ResolvedConfig
from hocket.models.adapters.adapter import Adapter
from hocket.models.adapters.read import read_adapter
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.params import check_lora_name
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import UnloadAdapter

logger = logging.getLogger(__name__)

_LISTED_NAMES = 8  # in an error
_TRIES = 2  # A replica may fail for its own reasons, or the adapter may be what takes it down.


def read_modules(resolved: ResolvedConfig, base: Checkpoint | None) -> dict[str, Adapter]:
    """The adapters of `lora_modules`. This blocks."""
    adapters = {}
    for name, source in (resolved.config.lora_modules or {}).items():
        _check_new_name("lora_modules", name, resolved)
        try:
            adapters[name] = _read(resolved, base, source)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"lora_modules: {name!r}: {error}") from error
    return adapters


def _read(
    resolved: ResolvedConfig,
    base: Checkpoint | None,
    source: Any,
    config: Any = None,
    revision: str | None = None,
) -> Adapter:
    assert resolved.model is not None
    if not isinstance(source, str | os.PathLike):
        from hocket.models.weights.trainer_streams import wait_for_cards

        wait_for_cards()
    max_rank = resolved.config.max_lora_rank
    return read_adapter(source, resolved.model, max_rank, config, revision, base)


def _check_new_name(field: str, name: str, resolved: ResolvedConfig) -> None:
    check_lora_name(field, name)
    if name in (*resolved.config.names, resolved.config.model):
        raise InvalidRequestError(f"{field}: {name!r} is a name of the model itself")


class Adapters:
    def __init__(
        self, resolved: ResolvedConfig, supervisor: Supervisor, first: Mapping[str, Adapter]
    ) -> None:
        """Before the first replica is added, so that each one gets `first`."""
        self._resolved = resolved
        self._supervisor = supervisor
        self._log = ModelLog(logger, resolved.config.name)
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._needed: weakref.WeakValueDictionary[int, LoadedAdapter]
        self._needed = weakref.WeakValueDictionary()
        self._holders: weakref.WeakSet[Replica] = weakref.WeakSet()
        self._named = {name: self._number(name, adapter) for name, adapter in first.items()}
        self._needed.update({loaded.number: loaded for loaded in self._named.values()})
        supervisor.catch_ups.append(self._catch_up)

    @property
    def digests(self) -> dict[str, str]:
        return {name: loaded.adapter.digest for name, loaded in self._named.items()}

    def find(self, name: str, field: str = "lora") -> LoadedAdapter:
        self._check_enabled(field)
        check_lora_name(field, name)
        if loaded := self._named.get(name):
            return loaded
        names = [repr(each) for each in itertools.islice(self._named, _LISTED_NAMES)]
        if len(self._named) > _LISTED_NAMES:
            names.append(f"and {len(self._named) - _LISTED_NAMES} more")
        raise InvalidRequestError(
            f"{field}: no adapter named {name!r} is loaded; load it with load_lora or "
            f"lora_modules (loaded: {', '.join(names) or 'none'})"
        )

    async def read(self, source: Any, config: Any, revision: str | None) -> Adapter:
        self._check_enabled("source")
        if isinstance(source, Adapter):
            return source
        version = self._supervisor.history.current
        base = None if version.dummy else version.checkpoint
        with _blaming_source():
            return await off_loop(_read, self._resolved, base, source, config, revision)

    async def load(self, name: str, source: Any, config: Any, revision: str | None) -> None:
        """Returns when every replica has it. A refusal changes nothing."""
        self._check_enabled("name")
        _check_new_name("name", name, self._resolved)
        adapter = await self.read(source, config, revision)
        for _ in range(_TRIES):
            await self._supervisor.wait_for_a_replica()
            with _blaming_source():
                if await to_the_end(self._install(name, adapter)):
                    return
        raise EngineError(f"every replica failed as it loaded the adapter {name!r}")

    def unload(self, name: str) -> None:
        self.find(name, "name")
        del self._named[name]
        self._log.info("The adapter %r is unloaded", name)

    def close(self) -> None:
        self._named.clear()

    def _check_enabled(self, field: str) -> None:
        if reason := self._resolved.unsupported.adapters:
            raise InvalidRequestError(f"{field}: adapters are {reason}")
        if not self._resolved.config.enable_lora:
            raise InvalidRequestError(
                f"{field}: adapters are off; start the engine with enable_lora (--enable-lora)"
            )

    def _number(self, name: str, adapter: Adapter) -> LoadedAdapter:
        loaded = LoadedAdapter(name, next(self._numbers), adapter)
        weakref.finalize(loaded, _soon, self._loop, self._holders, loaded.number)
        return loaded

    async def _install(self, name: str, adapter: Adapter) -> bool:
        """False if no replica was there to check it."""
        supervisor = self._supervisor
        async with supervisor.weights_lock:
            if (before := self._named.get(name)) and before.adapter.digest == adapter.digest:
                return True  # Its KV stays valid.
            loaded = self._number(name, adapter)
            offers = (self._offer(managed, loaded) for managed in supervisor.managed.values())
            taken = await asyncio.gather(*offers, return_exceptions=True)
            for result in taken:
                if isinstance(result, BaseException):
                    _free(self._holders, loaded.number)  # The traceback would keep it.
                    raise result
            if not any(taken):
                return False
            self._needed[loaded.number] = loaded
            self._named[name] = loaded
        self._log.info("The adapter %r serves", name)
        return True

    async def _offer(self, managed: ManagedReplica, loaded: LoadedAdapter) -> bool:
        """False if the replica has failed. The next in its place catches up."""
        replica = managed.sound_replica
        if replica is None:
            return False
        try:
            await replica.on_shards("load_adapter", loaded.number, loaded.adapter)
        except EngineError as error:
            if managed.replica is replica:
                self._supervisor.replace(managed, f"it could not take an adapter: {error}")
            return False
        return True

    async def _catch_up(self, replica: Replica) -> None:
        self._holders.add(replica)
        accepted = self._supervisor.info is not None  # The first replicas check `lora_modules`.
        for loaded in list(self._needed.values()):
            try:
                await replica.on_shards("load_adapter", loaded.number, loaded.adapter, accepted)
            except CheckpointError as error:
                raise CheckpointError(f"the adapter {loaded.name!r}: {error}") from error


@contextmanager
def _blaming_source() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise InvalidRequestError(f"source: {error}") from error


def _soon(loop: asyncio.AbstractEventLoop, holders: weakref.WeakSet[Replica], number: int) -> None:
    """The last reference may go on any thread, and after the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(_free, holders, number)


def _free(holders: weakref.WeakSet[Replica], number: int) -> None:
    """Through the scheduler, so that it follows the last abort, and the last step in flight."""
    for replica in holders:
        replica.channel.send(UnloadAdapter(number))
