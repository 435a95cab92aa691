"""Interleaves a step's micro-batches: one computes while the other's collective is on the wire.

The coordinator steps the forwards' coroutines itself. They take turns at each collective in a
fixed order, never in order of completion, so every rank issues its collectives in one order, and
the first micro-batch has always written a layer's cache before the second reads it.
"""

import math
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence, Sized
from typing import Any, TypeVar

from torch import Tensor

from hocket.models.batch import Collectives
from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.scopes import resume, suspend

Input = TypeVar("Input", bound=Sized)
# A model's `embed`, `forward` or `logits`.
ModelCall = Callable[[Input, Collectives], Coroutine[Any, Any, Tensor]]

_PASS = object()


class TurnTaking:
    """`Collectives` under a coordinator: each starts, passes the turn, and then waits.

    With several attention ranks, only their exchanges pass it. A turn that ended at an all-reduce
    too would leave just the router to hide an exchange behind.
    Their frames keep the tensors alive until the compute stream has waited for the collective.
    """

    def __init__(self, groups: Groups) -> None:
        self._tensor = groups.tensor
        self._exchange = groups.exchange
        self._in_order = groups.in_order

    async def all_reduce(self, x: Tensor) -> Tensor:
        group = self._tensor
        event = group.all_reduce_in_order(x) if self._in_order else group.all_reduce(x)
        await self._wait("all-reduce", group, event)
        return x

    async def all_gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        gathered, event = self._tensor.all_gather(x)
        await self._wait("all-gather", self._tensor, event)
        return gathered

    async def gather_rows(self, x: Tensor, rank_rows: Sequence[int]) -> Tensor:
        gathered, event = self._exchange.gather_rows(x, rank_rows)
        await self._wait("to the experts", self._exchange, event)
        return gathered

    async def all_to_all(self, x: Tensor, rank_rows: Sequence[int]) -> Tensor:
        received, event = self._exchange.all_to_all(x, rank_rows)
        await self._wait("from the experts", self._exchange, event)
        return received

    @types.coroutine
    def _wait(self, name: str, group: Group, event: Awaitable[None]) -> Generator[Any, None, None]:
        if group is self._exchange or self._exchange.size == 1:
            yield _PASS
        yield from event.__await__()


class Coordinator:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.on_progress: Callable[[], None] = lambda: None

    def _half(self, index: int, call: ModelCall[Input], x: Input) -> Coroutine[Any, Any, Tensor]:
        return call(x, TurnTaking(self._groups))

    @types.coroutine
    def run(
        self, call: ModelCall[Input], inputs: Sequence[Input], patience: float = math.inf
    ) -> Generator[Any, None, list[Tensor]]:
        """The result for each input. The event loop gets a turn after `patience` seconds.

        An exception that is thrown in, as a cancellation is, goes to the half whose turn it is.
        If that half ends with it, so does the other.
        """
        halves = [self._half(index, call, x) for index, x in enumerate(inputs)]
        turns = deque(range(len(halves)))
        results = {}
        due = time.monotonic() + patience
        thrown = None  # the last exception that was thrown in
        pending = None  # the same, until a half has been given it
        try:
            while turns:
                try:
                    awaited = resume(halves[turns[0]], pending)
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
                    pending = yield from suspend(awaited)
                else:
                    turns.rotate(-1)
                    if time.monotonic() > due:
                        self.on_progress()
                        pending = yield from suspend(None)
                        due = time.monotonic() + patience
                thrown = pending or thrown
        finally:
            for half in halves:  # An error of one half's own ends the other.
                half.close()
        if thrown and len(results) < len(halves):
            raise thrown
        return [results[index] for index in range(len(halves))]
