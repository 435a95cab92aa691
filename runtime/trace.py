"""Spans of time in named lanes, and the file that Perfetto opens."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

MAX_SPANS = 200_000  # a process keeps its first so many

Mark = Callable[[], float]  # seconds since the epoch; a GPU knows them only later
Span = tuple[str, str, float, float]  # lane, name, start, end


class Spans:
    def __init__(self) -> None:
        self._spans: list[tuple[str, str, Mark, Mark]] = []

    def add(self, lane: str, name: str, start: Mark, end: Mark) -> None:
        if len(self._spans) < MAX_SPANS:
            self._spans.append((lane, name, start, end))

    def read(self) -> list[Span]:
        return [(lane, name, start(), end()) for lane, name, start, end in self._spans]


def host_mark() -> Mark:
    now = time.time()
    return lambda: now


def write_trace(path: str, processes: dict[str, list[Span]]) -> None:
    """In the Trace Event format. Hosts' clocks are taken as they are."""
    origin = min((span[2] for spans in processes.values() for span in spans), default=0)
    events = []
    for pid, (process, spans) in enumerate(processes.items(), 1):
        lanes = {lane: 100 * pid + i for i, lane in enumerate(sorted({span[0] for span in spans}))}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        events += [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": lane}}
            for lane, tid in lanes.items()
        ]
        free = dict.fromkeys(lanes, 0)
        for lane, name, *times in spans:
            # A lane is a queue: work that was started early runs after the work before it.
            start, end = (max(round((t - origin) * 1e6), free[lane]) for t in times)
            free[lane] = end = max(start, end)
            where = {"pid": pid, "tid": lanes[lane], "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": name, **where})
    Path(path).write_bytes(msgspec.json.encode({"traceEvents": events}))
