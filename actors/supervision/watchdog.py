"""Notices that a replica has failed: an actor has died, a channel has closed, or it is stuck."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

from hocket.actors.channel import ChannelClosedError
from hocket.actors.replica import Replica
from hocket.actors.tasks import cancel
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Ping

_ECHO_SECONDS = 0.2  # one failure soon causes others; this long is waited for the first cause
_TICKS = 10  # in one `stuck_timeout`
_TICKS_BEFORE_PING = 2


class Watchdog:
    def __init__(self, replica: Replica, stuck_timeout: float) -> None:
        self._replica = replica
        self._stuck_timeout = stuck_timeout
        self._silent_ticks = 0
        self._tripped: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def trip(self, reason: str) -> None:
        """Makes `watch` fail, though the replica works."""
        if not self._tripped.done():
            self._tripped.set_result(reason)

    async def watch(self, deliver: Callable[[Any], None]) -> NoReturn:
        """Passes on the scheduler's reports until something fails, then raises `EngineError`."""
        ours = [
            asyncio.create_task(self._receive(deliver)),
            asyncio.create_task(self._time_silence()),
        ]
        tasks = self._replica.actors | dict.fromkeys(ours, "the engine")
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_ECHO_SECONDS)
            failures = [(name, task.exception()) for task, name in tasks.items() if task.done()]
        finally:
            self._replica.mark_ended()
            await asyncio.gather(*map(cancel, ours))
        name, cause = min(failures, key=lambda failure: _distance_from_root(failure[1]))
        if isinstance(cause, EngineError | ChannelClosedError):
            raise EngineError(str(cause)) from cause
        raise EngineError(f"{name} failed: {cause!r}") from cause

    async def _receive(self, deliver: Callable[[Any], None]) -> None:
        while True:
            report = await self._replica.receive()
            deliver(report)
            if isinstance(report, list):  # Only outputs prove that the shards, too, are alive.
                self._silent_ticks = 0
                self._replica.placement.delivered.set()

    async def _time_silence(self) -> None:
        """A working replica reports as it finishes work, and a waiting one answers pings.

        Ticks are counted rather than seconds, so a program that blocks its own loop is not misled.
        """
        while self._silent_ticks <= _TICKS:
            await asyncio.wait([self._tripped], timeout=self._stuck_timeout / _TICKS)
            if self._tripped.done():
                raise EngineError(self._tripped.result())
            self._silent_ticks += 1
            if self._silent_ticks == _TICKS_BEFORE_PING:
                self._replica.channel.send(Ping())
        raise EngineError(f"it made no progress for {self._stuck_timeout:g} seconds")


def _distance_from_root(error: BaseException | None) -> int:
    """A death explains a raised error, and either explains a closed channel."""
    if isinstance(error, EngineError):
        return 0
    return 2 if isinstance(error, ChannelClosedError) else 1
