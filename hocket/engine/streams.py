"""Open requests: the scheduler's outputs become each caller's chunks."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from hocket.actors.supervision.history import History
from hocket.engine.jobs import Job
from hocket.media.decoder import Decoder
from hocket.outputs import Chunk, Stats, Usage
from hocket.runtime.errors import EngineError, InvalidRequestError, OverloadedError
from hocket.runtime.messages import Abort, Output, Prefilled, Request, Started
from hocket.text.detokenizer import Detokenizer
from hocket.text.tokenizer import Tokenizer


class _Stream:
    """What a caller has not read yet. A slow reader gets fewer, larger chunks and stalls nobody."""

    def __init__(self) -> None:
        self.weights_version = 0  # It cannot change while a choice is open.
        self.unread: dict[int, Chunk] = {}
        self.changed = asyncio.Event()
        self.error: Exception | None = None
        self.began = time.monotonic()


class _Choice:
    def __init__(self, stream: _Stream, job: Job, index: int, tokenizer: Tokenizer | None) -> None:
        self.stream = stream
        self.media_bytes = job.media_bytes
        self.queued = True
        self._job = job
        self._index = index
        self._detokenizer = (
            Detokenizer(tokenizer, job.stops, job.starts_text) if tokenizer else None
        )
        self._generated = 0
        self._cached = 0
        self._last_token = stream.began

    def take(self, output: Output, stats: Stats, now: float) -> bool:
        """Add an output to the choice's unread chunk. True if the choice has ended."""
        job = self._job
        token = output.token
        reason = output.finish_reason
        chunk = self.stream.unread.get(self._index)
        if chunk is None:
            chunk = Chunk(index=self._index, weights_version=self.stream.weights_version)
            chunk.logprobs = None if job.sampling.logprobs is None else []
            self.stream.unread[self._index] = chunk
            self.stream.changed.set()
        if output.prefilled:
            self._start(chunk, output.prefilled)
            stats.prompt_tokens += job.prompt_len
            stats.cached_tokens += self._cached
        if token is not None:
            timing = stats.between_tokens if self._generated else stats.first_token
            timing.observe(now - self._last_token)
            self._last_token = now
            self._generated += 1
            stats.completion_tokens += 1
            chunk.token_ids.append(token)
            if output.logprob and chunk.logprobs is not None:
                chunk.logprobs.append(output.logprob)
        if self._detokenizer:
            shown = None if reason == "stop" else token  # A stop token is counted but not shown.
            may_stop = self._generated >= job.stops_from
            text, stopped = self._detokenizer.push(shown, reason is not None, may_stop)
            chunk.text += text
            reason = "stop" if stopped else reason
        if reason:
            chunk.finish_reason = reason
            chunk.usage = Usage(job.prompt_len, self._generated, self._cached)
        return reason is not None

    def _start(self, chunk: Chunk, prefilled: Prefilled) -> None:
        self._cached = min(prefilled.cached_tokens, self._job.prompt_len)
        chunk.prompt_token_ids = (
            [] if self._job.embeds else self._job.prompt[: self._job.prompt_len]
        )
        if self._job.prompt_logprobs is not None:
            chunk.prompt_logprobs = [None, *prefilled.logprobs]
        if self._job.pooling:
            chunk.embedding = self._job.pooling.vector(prefilled.sums, len(self._job.prompt))


class Streams:
    """A choice is registered before it is sent, and erased when it ends or its reader leaves."""

    def __init__(
        self,
        send: Callable[[Request | Abort], None],
        tokenizer: Tokenizer | None,
        history: History,
        media: Decoder,
    ) -> None:
        self._media = media
        self._send = send
        self._tokenizer = tokenizer
        self._history = history
        self._ids = itertools.count()
        self._choices: dict[int, _Choice] = {}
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

    async def run(self, jobs: Sequence[Job], pinned: bool = False) -> AsyncGenerator[Chunk, None]:
        """The choices of all `jobs`, numbered in order, all on one version of the weights."""
        stream = _Stream()
        ids: list[int] = []
        unfinished = sum(job.n for job in jobs)
        if not pinned:
            with self._media.holding(sum(job.media_bytes for job in jobs)):
                await self._admission(unfinished)
        self.check()
        stream.weights_version = self._history.current.number
        try:
            for job in jobs:
                for index in range(job.n):
                    request_id = next(self._ids)
                    self._choices[request_id] = _Choice(stream, job, len(ids), self._tokenizer)
                    self._media.hold(self._choices[request_id].media_bytes)
                    ids.append(request_id)
                    self._send(job.request(request_id, index, stream.weights_version, ids[0]))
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
                    self._forget(request_id, abort=True)

    def deliver(self, outputs: list[Output]) -> None:
        now = time.monotonic()
        for output in outputs:
            choice = self._choices.get(output.id)
            if choice and choice.take(output, self.stats, now):
                # Only this side can see a stop string.
                self._forget(output.id, abort=not output.finish_reason)

    def started(self, report: Started) -> None:
        now = time.monotonic() - report.seconds_ago
        for request_id in report.ids:
            choice = self._choices.get(request_id)
            if choice and choice.queued:
                choice.queued = False
                self.stats.queue.observe(now - choice.stream.began)

    def reject(self, request_id: int, error: Exception) -> None:
        if choice := self._choices.get(request_id):
            choice.stream.error = error
            choice.stream.changed.set()
            self._forget(request_id, abort=False)

    def close(self) -> None:
        """End every open stream with an error, after what it has already been given."""
        self._closed = True
        for choice in self._choices.values():
            choice.stream.changed.set()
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

    def _forget(self, request_id: int, abort: bool) -> None:
        self._media.release(self._choices.pop(request_id).media_bytes)
        if abort:
            self._send(Abort(request_id))
        if not self._choices:
            self._quiet.set()
