"""Open requests: the scheduler's outputs become each caller's chunks."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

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


class Streams:
    """A choice is registered before it is sent, and erased when it ends or its reader leaves."""

    def __init__(
        self,
        send: Callable[[Request | Abort], None],
        tokenizer: Tokenizer | None,
        history: History,
        media: Decoder,
        fingerprint: Fingerprint,
    ) -> None:
        self.fingerprint = fingerprint
        self._loop = asyncio.get_running_loop()
        self._media = media
        self._send = send
        self._tokenizer = tokenizer
        self._history = history
        self._ids = itertools.count()
        self._choices: dict[int, Choice] = {}
        self._closed = False
        self._quiet = asyncio.Event()
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._pins = 0
        self.held_back = 0  # sequences that wait for an update of the weights to end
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
        """The choices of all `jobs`, numbered in order, all on one version of the weights.

        A resumed choice's first chunk is what its caller has had already.
        """
        stream = Stream(context)
        ids: list[int] = []
        unfinished = sum(len(job.open_choices) for job in jobs)
        if not pinned:
            with self._media.holding(sum(job.media_bytes for job in jobs)):
                await self._admission(unfinished)
        self.check()
        stream.weights_version = self._history.current.number
        stream.fingerprint = self.fingerprint.current
        if context.fingerprint not in (None, stream.fingerprint):
            raise WeightsChangedError("the model's weights or settings have changed")
        try:
            for chunk in self._submit(stream, jobs, ids):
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
            for request_id in ids:
                if request_id in self._choices:
                    self._forget(request_id, "abort", abort=True)

    def _submit(self, stream: Stream, jobs: Sequence[Job], ids: list[int]) -> list[Chunk]:
        """Adds to `ids` as it goes. Returns what the resumed choices have given so far."""
        earlier = []
        first = 0
        for job in jobs:
            for index in job.open_choices:
                request_id = next(self._ids)
                request = job.request(
                    request_id, index, stream.weights_version, stream.context.group
                )
                choice = Choice(stream, job, first + index, self._tokenizer, self.stats)
                if request.generated:
                    earlier.append(choice.resume(request.generated))
                self._choices[request_id] = choice
                self._media.hold(choice.media_bytes)
                ids.append(request_id)
                self._send(request)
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
        self._quiet.set()

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[int]:
        """Keeps the weights at this version across several `run(..., pinned=True)`."""
        await self._admission(1)
        self._pins += 1
        try:
            yield self._history.current.number
        finally:
            self._pins -= 1
            self._quiet.set()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Holds new requests back, and enters once the open ones have ended."""
        self._admitting.clear()
        try:
            while self._choices or self._pins:
                self._quiet.clear()
                await self._quiet.wait()
            self.check()
            yield
        finally:
            self._admitting.set()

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
        if not self._choices:
            self._quiet.set()
