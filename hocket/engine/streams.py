"""Open requests: the scheduler's outputs become each caller's chunks."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal, get_args

from hocket.actors.routing.router import Resubmit, RouterCommand, Withdraw
from hocket.actors.supervision.history import History
from hocket.actors.tasks import check_loop
from hocket.engine.choice import Choice, Stream
from hocket.engine.context import RequestContext
from hocket.engine.fingerprint import Fingerprint
from hocket.engine.jobs import Job
from hocket.media.decoder import Decoder
from hocket.outputs import Chunk, Stats
from hocket.runtime.errors import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    WeightsChangedError,
)
from hocket.runtime.messages import Abort, Output, Request, Started
from hocket.text.tokenizer import Tokenizer

PauseMode = Literal["wait", "keep", "abort"]


def check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise InvalidRequestError('mode: must be "wait", "keep" or "abort"')


class Streams:
    """A choice is registered before it is sent, and erased when it ends or its reader leaves."""

    def __init__(
        self,
        send: Callable[[RouterCommand], None],
        tokenizer: Tokenizer | None,
        history: History,
        media: Decoder,
        fingerprint: Fingerprint,
        settle: Callable[[], Awaitable[object]],
    ) -> None:
        """With no request on the replicas, `settle` returns when no step is in flight."""
        self.fingerprint = fingerprint
        self._loop = asyncio.get_running_loop()
        self._media = media
        self._send = send
        self._settle = settle
        self._tokenizer = tokenizer
        self._history = history
        self._ids = itertools.count()
        self._choices: dict[int, Choice] = {}
        self._closed = False
        self._ended = asyncio.Event()  # set when a choice or a pin has ended
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._pins = 0
        self._pauses = 0
        self._entering = asyncio.Lock()
        self._withdrawn = False  # no open choice is on a replica, until the last pause ends
        self.held_back = 0  # sequences that wait for a pause to end
        self.sleeps = 0  # each has dropped all KV
        self.stats = Stats()

    def __len__(self) -> int:
        return len(self._choices)

    def check(self) -> None:
        check_loop(self._loop, "Engine")
        if self._closed:
            raise EngineError("the engine is closed")

    @property
    def decoding(self) -> int:
        """Requests that wait for their images or audio."""
        return self._media.waiting

    def check_room(self, sequences: int, capacity: int) -> None:
        if sequences > capacity:
            raise InvalidRequestError(f"n: {sequences} sequences exceed the engine's {capacity}")
        if len(self._choices) + self.held_back + self.decoding + sequences > capacity:
            raise OverloadedError(f"the queue is full: {capacity} sequences may be open")

    async def run(
        self, jobs: Sequence[Job], context: RequestContext, pinned: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """The choices of all `jobs`, numbered in order.

        A resumed choice's first chunk is what its caller has had already.
        """
        # Vectors of two versions cannot be compared, and none can be cut short.
        stream = Stream(context, pinned or any(job.pooling for job in jobs))
        stream.adapters = {job.lora for job in jobs}
        choices: list[Choice] = []
        unfinished = sum(len(job.open_choices) for job in jobs)
        if not pinned:
            with self._media.holding(sum(job.media_bytes for job in jobs)):
                await self._admission(unfinished)
        self.check()
        self._name_weights(stream)
        if context.fingerprint not in (None, stream.fingerprint):
            raise WeightsChangedError("the model's weights or settings have changed")
        try:
            for chunk in self._submit(stream, jobs, choices):
                yield chunk
            while unfinished:
                while not stream.unread:
                    self.check()
                    if stream.error:
                        raise stream.error
                    stream.changed.clear()
                    await stream.changed.wait()
                chunk = stream.unread.pop(next(iter(stream.unread)))
                if chunk.finish_reason:
                    unfinished -= 1
                yield chunk
        finally:
            for choice in choices:
                if choice.request_id in self._choices:
                    self._forget(choice.request_id, "abort", abort=True)

    def _submit(self, stream: Stream, jobs: Sequence[Job], choices: list[Choice]) -> list[Chunk]:
        """Adds to `choices` as it goes. Returns what the resumed ones have given so far."""
        earlier = []
        first = 0
        for job in jobs:
            for index in job.open_choices:
                choice = Choice(stream, job, first, index, self._tokenizer, self.stats)
                if tokens := job.generated and job.generated[index]:
                    earlier.append(choice.resume(tokens))
                self._media.hold(choice.media_bytes)
                choices.append(choice)
                self._send(self._register(choice))
            first += job.n
        return earlier

    def deliver(self, outputs: list[Output]) -> None:
        now = time.monotonic()
        for output in outputs:
            choice = self._choices.get(output.id)
            if choice and (reason := choice.take(output, now)):
                # Only this side can see a stop string.
                self._forget(output.id, reason, abort=not output.finish_reason)

    def started(self, report: Started) -> None:
        now = time.monotonic() - report.seconds_ago
        for request_id in report.ids:
            if choice := self._choices.get(request_id):
                choice.leave_queue(now)

    def reject(self, request_id: int, error: Exception) -> None:
        if choice := self._choices.get(request_id):
            choice.stream.error = error
            choice.stream.changed.set()
            self._forget(request_id, "error", abort=False)

    def close(self) -> None:
        """End every open stream with an error, after what it has already been given."""
        self._closed = True
        for choice in self._choices.values():
            choice.stream.changed.set()
            choice.end("error")
            self._media.release(choice.media_bytes)
        self._choices.clear()
        self._admitting.set()
        self._ended.set()

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[int]:
        """Keeps the weights at this version across several `run(..., pinned=True)`."""
        await self._admission(1)
        self._pins += 1
        try:
            yield self._history.current.number
        finally:
            self._pins -= 1
            self._ended.set()

    @asynccontextmanager
    async def paused(self, mode: PauseMode = "wait") -> AsyncIterator[None]:
        """Holds new requests back, and enters when no step is in flight.

        Open ones end by themselves with "wait", and at once with "abort". With "keep" they go on
        when the last pause ends, on the weights of that time. Pinned work always finishes first.
        """
        check_mode(mode)
        self._pauses += 1
        self._admitting.clear()
        try:
            async with self._entering:  # A later pause must not take what this one waits for.
                await self._empty_replicas(mode)
                await self._settle()
            self.check()
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._resubmit()
                self._admitting.set()

    def must_wait(self, mode: PauseMode) -> bool:
        """Whether a pause has open requests to wait for."""
        if self._withdrawn:
            return False
        waited_for = (mode == "wait" or choice.stream.pinned for choice in self._choices.values())
        return self._pins > 0 or any(waited_for)

    async def _empty_replicas(self, mode: PauseMode) -> None:
        if mode == "abort":
            now = time.monotonic()
            for choice in list(self._choices.values()):
                if not choice.stream.pinned and choice.request_id in self._choices:
                    self._forget(choice.request_id, choice.abort(now), abort=True)
        while self.must_wait(mode):
            self._ended.clear()
            await self._ended.wait()
        self._withdrawn = True
        for request_id in [*reversed(self._choices)]:  # The queue first, so that none of it starts.
            self._send(Withdraw(request_id))

    def _resubmit(self) -> None:
        """Under new ids, so that nothing which a replica said before the pause is taken."""
        if not self._withdrawn:
            return
        self._withdrawn = False
        choices = sorted(self._choices.values(), key=lambda choice: choice.priority)
        self._choices.clear()
        for choice in choices:
            self._name_weights(choice.stream)
            earlier_id = choice.request_id
            self._send(Resubmit(earlier_id, self._register(choice)))

    def _name_weights(self, stream: Stream) -> None:
        stream.weights_version = self._history.current.number
        stream.fingerprint = self.fingerprint.under(stream.adapters)

    def _register(self, choice: Choice) -> Request:
        request = choice.request(next(self._ids))
        if self.sleeps:  # The prefix cache and the router know KV by its salt.
            request.cache_salt = f"{self.sleeps}:{request.cache_salt}"
        self._choices[request.id] = choice
        return request

    async def _admission(self, sequences: int) -> None:
        self.held_back += sequences
        try:
            while not self._admitting.is_set():
                await self._admitting.wait()
        finally:
            self.held_back -= sequences

    def _forget(self, request_id: int, reason: str, abort: bool) -> None:
        choice = self._choices.pop(request_id)
        choice.end(reason)
        self._media.release(choice.media_bytes)
        if abort:
            self._send(Abort(request_id))
        self._ended.set()
