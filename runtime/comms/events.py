"""Awaitable events: work that was started, and that later work must follow."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import torch


class Done:
    """Work that was over as soon as it was started."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class StreamEvent:
    """The end of what is now queued on a CUDA stream.

    Awaiting it makes the current *stream* wait. The host goes straight on, so a step that awaits
    these can be captured in a graph.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self._event = stream.record_event()

    def __await__(self) -> Generator[Any, None, None]:
        self._event.wait()
        yield from ()


class PolledEvent:
    """The same point in a stream, for the host to await: it polls, and other tasks run between."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self._event = stream.record_event()

    def __await__(self) -> Generator[Any, None, None]:
        while not self._event.query():
            yield from asyncio.sleep(0).__await__()


class FutureEvent:
    """A torch future that another thread completes, as gloo's are."""

    def __init__(self, future: torch.futures.Future[Any]) -> None:
        self.future = future

    def __await__(self) -> Generator[Any, None, None]:
        if not self.future.done():
            loop = asyncio.get_running_loop()
            done = asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop may have closed since.
                    loop.call_soon_threadsafe(done.set)

            self.future.add_done_callback(wake)
            yield from done.wait().__await__()
        # This raises the work's error, and orders the current stream after it if it used CUDA.
        self.future.wait()


class ReadEvent:
    """Bytes that arrive on a socket by themselves, and are read when this is awaited."""

    def __init__(self, read: Callable[[], Awaitable[None]]) -> None:
        self._read = read
        self.ended = 0.0

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._read().__await__()
        self.ended = time.time()


class FollowedEvent:
    """Another event, after which whoever awaits it puts the result in place."""

    def __init__(self, event: Awaitable[None], finish: Callable[[], object]) -> None:
        self.event = event
        self._finish = finish

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.event.__await__()
        self._finish()
