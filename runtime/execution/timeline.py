"""Records when a shard's work ran. On a GPU the times are the device's, not those of the launch."""

import time
import types
from collections.abc import Awaitable, Generator
from typing import Any

import torch
from torch import Tensor

from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.events import (
    FollowedEvent,
    FutureEvent,
    PolledEvent,
    ReadEvent,
    StreamEvent,
)
from hocket.runtime.comms.groups import Groups
from hocket.runtime.execution.coordinator import Coordinator, Input, ModelCall, TurnTaking
from hocket.runtime.trace import Mark, Spans, host_mark


class Timeline(Spans):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._origin = None
        if on_gpu:
            self._origin = _timed_event(None)
            self._origin.synchronize()
        self._began = time.time()

    def now(self, stream: torch.cuda.Stream | None = None) -> Mark:
        if (origin := self._origin) is None:
            return host_mark()
        event = _timed_event(stream)

        def read() -> float:
            event.synchronize()
            return self._began + origin.elapsed_time(event) / 1000

        return read

    def end_of(self, event: Awaitable[None]) -> Mark:
        if isinstance(event, FollowedEvent):
            return self.end_of(event.event)
        if isinstance(event, ReadEvent):
            return lambda: event.ended
        if isinstance(event, FutureEvent):
            times = [time.time()]
            event.future.add_done_callback(lambda _: times.append(time.time()))
            return lambda: times[-1]
        return self.now(event.stream if isinstance(event, StreamEvent | PolledEvent) else None)


def _timed_event(stream: torch.cuda.Stream | None) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class TracedCoordinator(Coordinator):
    def __init__(self, groups: Groups, timeline: Timeline) -> None:
        super().__init__(groups)
        self._timeline = timeline

    async def _half(self, index: int, call: ModelCall[Input], x: Input) -> Tensor:
        return await call(x, _TracedTurns(self._groups, self._timeline, "AB"[index], len(x)))


class _TracedTurns(TurnTaking):
    """Records one micro-batch's collectives, and its work up to each."""

    def __init__(self, groups: Groups, timeline: Timeline, half: str, rows: int) -> None:
        super().__init__(groups)
        self._timeline = timeline
        self._half = half
        self._rows = rows
        self._resumed = timeline.now()

    @types.coroutine
    def _wait(self, name: str, group: Group, event: Awaitable[None]) -> Generator[Any, None, None]:
        timeline = self._timeline
        paused = timeline.now()
        timeline.add(f"micro-batch {self._half}", f"{self._rows} rows", self._resumed, paused)
        if group.size > 1:
            timeline.add(f"collectives {self._half}", name, paused, timeline.end_of(event))
        yield from super()._wait(name, group, event)
        self._resumed = timeline.now()
