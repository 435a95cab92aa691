"""Interleaves a step's micro-batches: one computes while the other's all-reduce is on the wire.

The coordinator steps the forwards' coroutines itself. They take turns at each collective in a
fixed order, never in order of completion, so every rank issues its collectives in one order, and
the first micro-batch has always stored a layer's KV before the second reads it.
"""

import math
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.runtime.comms.collectives import Group

T = TypeVar("T")
ModelCall = Callable[[Batch, Collectives], Coroutine[Any, Any, Tensor]]

_PASS = object()


@types.coroutine
def take_turns(event: Awaitable[None]) -> Generator[Any, None, None]:
    """Let the other micro-batch run, then wait for `event`."""
    yield _PASS
    yield from event.__await__()


class Alone:
    """Collectives with no other micro-batch to give the turn to."""

    def __init__(self, group: Group) -> None:
        self._group = group

    async def all_reduce(self, x: Tensor) -> Tensor:
        await self._group.all_reduce(x)
        return x

    async def all_gather(self, x: Tensor) -> Tensor:
        return await self._group.gather_columns(x)


class Coordinator:
    def __init__(self, forward: ModelCall, group: Group) -> None:
        self._forward, self._group = forward, group
        self.on_progress: Callable[[], None] = lambda: None

    def _half(self, index: int, batch: Batch) -> Coroutine[Any, Any, Tensor]:
        return self._forward(batch, self)

    async def all_gather(self, x: Tensor) -> Tensor:
        return await self._group.gather_columns(x)

    async def all_reduce(self, x: Tensor) -> Tensor:
        # This frame keeps `x` alive until the compute stream has waited for the collective.
        await take_turns(self._group.all_reduce(x))
        return x

    @types.coroutine
    def run(
        self, batches: Sequence[Batch], patience: float = math.inf
    ) -> Generator[Any, None, list[Tensor]]:
        """Each batch's hidden states. The event loop gets a turn after `patience` seconds.

        An exception that is thrown in, as a cancellation is, goes to the half whose turn it is.
        If that half ends with it, so does the other.
        """
        halves = [self._half(index, batch) for index, batch in enumerate(batches)]
        turns = deque(range(len(halves)))
        results = {}
        due = time.monotonic() + patience
        thrown = None  # the last exception that was thrown in
        pending = None  # the same, until a half has been given it
        try:
            while turns:
                try:
                    awaited = _resume(halves[turns[0]], pending)
                except StopIteration as end:
                    results[turns.popleft()] = end.value
                    pending = None
                    continue
                except BaseException as error:
                    if error is not thrown:
                        raise
                    turns.popleft()
                    pending = error
                    continue
                pending = None
                if awaited is not _PASS:  # A real wait. The turn stays where it is.
                    pending = yield from _suspend(awaited)
                else:
                    turns.rotate(-1)
                    if time.monotonic() > due:
                        self.on_progress()
                        pending = yield from _suspend(None)
                        due = time.monotonic() + patience
                thrown = pending or thrown
        finally:
            for half in halves:  # An error of one half's own ends the other.
                half.close()
        if thrown and len(results) < len(halves):
            raise thrown
        return [results[index] for index in range(len(halves))]


@types.coroutine
def within(
    scope: Callable[[], AbstractContextManager[Any]], work: Coroutine[Any, Any, T]
) -> Generator[Any, None, T]:
    """Await `work` inside `scope`, leaving the scope whenever it suspends.

    The current stream and inference mode belong to the thread, which other tasks share.
    """
    thrown = None
    try:
        while True:
            with scope():
                try:
                    awaited = _resume(work, thrown)
                except StopIteration as end:
                    return end.value
            thrown = yield from _suspend(awaited)
    finally:
        with scope():
            work.close()


def _resume(work: Coroutine[Any, Any, Any], thrown: BaseException | None) -> Any:
    return work.send(None) if thrown is None else work.throw(thrown)


def _suspend(awaited: Any) -> Generator[Any, None, BaseException | None]:
    """Hand `awaited` to the event loop. Returns the exception that it throws in, if any."""
    try:
        yield awaited
    except GeneratorExit:
        raise
    except BaseException as error:
        return error
    return None


def run_now(work: Awaitable[T]) -> T:
    """Run work that never suspends, with no other task in between: as a graph capture needs."""
    steps = _awaited(work)
    try:
        steps.send(None)
    except StopIteration as end:
        return end.value
    steps.close()
    raise RuntimeError("a step waited on the host while its graph was being captured")


async def _awaited(work: Awaitable[T]) -> T:
    return await work
