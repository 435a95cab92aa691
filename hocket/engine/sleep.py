"""Lending the devices' memory to a trainer: sleeping, waking, and updates in between.

Requests are held back from a sleep until both the memory and all the weights are back. After level
2 these may come in either order. An update during a sleep is checked and recorded, and the wake
writes it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from hocket.actors.replica import Replica
from hocket.actors.supervision.history import Version
from hocket.actors.supervision.supervisor import ManagedReplica, Supervisor
from hocket.actors.tasks import to_the_end, together
from hocket.engine.lifecycle import Lifecycle, Running
from hocket.engine.streams import PauseMode, check_mode
from hocket.models.weights.checkpoint import CheckpointError
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.runtime.log import ModelLog

logger = logging.getLogger(__name__)

_NAMED = 5  # tensors, in one message
_REMINDER_SECONDS = 10
_POLL_SECONDS = 0.05
_NO_ROOM = MemoryError, OSError

_Errors = tuple[type[Exception], ...]


class _RefusedError(Exception):
    """A replica could not make a move, but has lost nothing and may be asked again."""


class Sleeper:
    _running: Running  # from the first sleep on
    _held: Version  # what the shards had when their memory was lent

    def __init__(self, lifecycle: Lifecycle, one_at_a_time: asyncio.Lock) -> None:
        """Updates hold that lock too."""
        self._lifecycle = lifecycle
        self._one_at_a_time = one_at_a_time
        self._lent = 0  # the level, from a sleep to its wake. It changes under `weights_lock`.
        self._dropped: Version | None = None  # by level 2, until a whole update has come
        self._needed: list[str] = []  # the names of a whole update, once a replica has said
        self._pause: AsyncExitStack | None = None
        self._updates = 0  # under way
        self._reminder: asyncio.TimerHandle | None = None

    @property
    def level(self) -> int:
        return 2 if self._dropped else self._lent

    @property
    def missing(self) -> list[str]:
        if self._dropped is None:
            return []
        current = self._supervisor.history.current
        if current.checkpoint is not self._dropped.checkpoint:
            return []
        given = current.changed(self._dropped.tensors)
        return [name for name in self._needed if name not in given]

    async def sleep(self, level: int, mode: PauseMode) -> None:
        running = self._lifecycle.running
        _check_level(running, level)
        check_mode(mode)
        self._join(running)
        async with self._one_at_a_time, running.streams.paused(mode):
            await to_the_end(self._fall_asleep(int(level)))
        running.streams.check()

    async def wake_up(self) -> None:
        streams = self._lifecycle.running.streams
        async with self._one_at_a_time:
            if self._lent:
                await to_the_end(self._wake())
        streams.check()

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Around an update, or its check."""
        self._updates += 1
        try:
            yield
        finally:
            self._updates -= 1
            if self.level and not self._one_at_a_time.locked():  # Else its holder will see to it.
                await self._serve_if_ready()

    # The engine's moves, which no cancellation interrupts

    async def _fall_asleep(self, level: int) -> None:
        streams = self._running.streams
        supervisor = self._supervisor
        if self._pause is None:
            pause = AsyncExitStack()
            await pause.enter_async_context(streams.paused("keep"))
            self._pause = pause
        try:
            async with supervisor.weights_lock:
                await self._put_away(level)
                streams.sleeps += 1
                if not self._lent:
                    self._held = supervisor.history.current
                if level == 2 and self._lent < 2:
                    self._dropped = supervisor.history.current
                self._lent = max(level, self._lent)
                await self._on_replicas(self._note_asleep)
        except _RefusedError as error:
            raise EngineError(f"the engine could not sleep, and is as it was: {error}") from error
        finally:
            await self._serve_if_ready()

    async def _wake(self) -> None:
        supervisor = self._supervisor
        async with supervisor.weights_lock:
            try:
                await self._bring_back()
                await self._write_updates()
            except _RefusedError as error:
                raise EngineError(f"the engine could not wake, and sleeps on: {error}") from error
            self._lent = 0
        for managed in supervisor.managed.values():
            if managed.start_error:  # It may have lacked the memory that was lent.
                supervisor.replace(managed, "the engine woke")
        if 0 < len(self.missing) < len(self._needed):
            self._say_what_is_missing()
        await self._serve_if_ready()

    async def _serve_if_ready(self) -> None:
        if self._needed and not self.missing:
            self._dropped = None
        if self._reminder:
            self._reminder.cancel()
        if self._dropped and not self._lent:  # Requests would wait without a word.
            loop = asyncio.get_running_loop()
            self._reminder = loop.call_later(_REMINDER_SECONDS, self._say_what_is_missing)
        if not self.level and (pause := self._pause):
            self._pause = None
            await pause.aclose()

    def _say_what_is_missing(self) -> None:
        if self._updates:  # Its end sets another reminder, if one is needed.
            return
        missing = self.missing
        more = f" and {len(missing) - _NAMED} more" if len(missing) > _NAMED else ""
        with suppress(EngineError):  # It has been closed.
            self._running.streams.check()
            ModelLog(logger, self._running.resolved.config.name).warning(
                "Requests wait until update_weights brings what sleep(2) dropped: %s%s",
                ", ".join(missing[:_NAMED]) or "all weights",
                more,
            )

    # The replicas' moves, under the supervisor's `weights_lock`

    async def _put_away(self, level: int) -> None:
        try:
            await self._move("save", level, refusals=_NO_ROOM)
        except _RefusedError:
            await self._move("restore")
            raise
        await self._move("release", level)

    async def _bring_back(self) -> None:
        try:
            await self._move("take", refusals=_NO_ROOM)
        except _RefusedError:
            await self._move("release", 1)
            raise
        await self._move("restore")

    async def _write_updates(self) -> None:
        """If a checkpoint has gone since it was checked, a later checkpoint takes its place."""

        async def write(replica: Replica) -> None:
            replica.asleep = False
            await self._supervisor.history.catch_up(replica, self._held)

        try:
            await self._on_replicas(write, refusals=(CheckpointError, OSError))
        except _RefusedError as error:
            with suppress(_RefusedError):
                await self._put_away(self._lent)
            await self._on_replicas(self._note_asleep)
            reason = f"the update cannot be written: {error}. Update from another checkpoint"
            raise _RefusedError(reason) from error

    async def _move(self, move: str, *args: int, refusals: _Errors = ()) -> None:
        await self._on_replicas(lambda each: each.on_shards("move_memory", move, *args), refusals)

    async def _on_replicas(
        self, work: Callable[[Replica], Awaitable[None]], refusals: _Errors = ()
    ) -> None:
        """A replica that fails, other than by one of the `refusals`, is replaced."""
        supervisor = self._supervisor

        async def on(managed: ManagedReplica) -> Exception | None:
            replica = managed.sound_replica
            try:
                if replica:
                    await work(replica)
            except refusals as error:
                return error
            except Exception as error:
                if managed.replica is replica:
                    supervisor.replace(managed, f"it could not sleep or wake: {error!r}")
            return None

        for error in await together(*map(on, list(supervisor.managed.values()))):
            if error:
                raise _RefusedError(str(error)) from error

    async def _note_asleep(self, replica: Replica) -> None:
        replica.asleep = True
        await self._learn_names(replica)

    async def _learn_names(self, replica: Replica) -> None:
        """Only the last stage knows whether the head is a tensor of its own."""
        if self._dropped and not self._needed:
            self._needed = await replica.placement.shards[-1].call("weight_names")

    # Replicas that start meanwhile

    def _join(self, running: Running) -> None:
        if not hasattr(self, "_running"):
            self._running = running
            running.supervisor.catch_ups.append(self._catch_up)
            running.supervisor.before_restart = self._before_restart

    async def _before_restart(self) -> None:
        """A replacement would take the trainer's memory. Only an update cannot do without one."""
        while self._lent:
            if self._updates and not self._supervisor.replicas:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _catch_up(self, replica: Replica) -> None:
        await self._learn_names(replica)
        if self._lent:
            await replica.on_shards("move_memory", "save", self._lent)
            await replica.on_shards("move_memory", "release", self._lent)
            replica.asleep = True

    @property
    def _supervisor(self) -> Supervisor:
        return self._running.supervisor


def _check_level(running: Running, level: object) -> None:
    unsupported = running.resolved.unsupported
    if unsupported.sleep:
        raise InvalidRequestError(f"sleep: {unsupported.sleep}")
    if isinstance(level, bool) or level not in (1, 2):
        raise InvalidRequestError("level: must be 1 or 2")
    if level == 2 and unsupported.weight_updates:
        raise InvalidRequestError(f"level: 2 needs an update, but {unsupported.weight_updates}")
