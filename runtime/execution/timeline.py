"""Records when a shard's work ran. On a GPU the times are the device's, not those of the launch."""

import time
from collections.abc import Awaitable
from types import SimpleNamespace

import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.events import FutureEvent, PolledEvent, ReadEvent, StreamEvent
from hocket.runtime.execution.coordinator import Coordinator, ModelCall, take_turns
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
    def __init__(self, forward: ModelCall, group: Group, timeline: Timeline) -> None:
        super().__init__(forward, group)
        self._timeline = timeline

    async def _half(self, index: int, batch: Batch) -> Tensor:
        timeline, half = self._timeline, "AB"[index]
        resumed, name = timeline.now(), f"{len(batch.ids)} rows"

        async def all_reduce(x: Tensor) -> Tensor:
            nonlocal resumed
            paused, event = timeline.now(), self._group.all_reduce(x)
            timeline.add(f"micro-batch {half}", name, resumed, paused)
            if self._group.size > 1:
                timeline.add(f"collectives {half}", "all-reduce", paused, timeline.end_of(event))
            await take_turns(event)
            resumed = timeline.now()
            return x

        traced = SimpleNamespace(all_reduce=all_reduce, all_gather=self.all_gather)
        return await self._forward(batch, traced)
