"""One choice of an open request: its outputs become chunks, and are counted."""

import asyncio
import time

import msgspec

from hocket.engine.context import RequestContext
from hocket.engine.free_text import FreeText
from hocket.engine.jobs import Job, LoadedAdapter
from hocket.outputs import Chunk, EndReason, Stats, Usage
from hocket.runtime.messages import Output, Prefilled, Request
from hocket.text.detokenizer import Detokenizer
from hocket.text.tokenizer import Tokenizer


class Stream:
    """What a caller has not read yet. A slow reader gets fewer, larger chunks and stalls nobody."""

    def __init__(self, context: RequestContext, pinned: bool) -> None:
        self.context = context
        self.pinned = pinned  # it runs to its end on one version of the weights
        # Both change only while none of its choices is on a replica.
        self.weights_version = 0
        self.fingerprint = ""
        self.adapters: set[LoadedAdapter | None] = set()  # of its jobs
        # By request id, which is new after a pause. So no chunk has tokens of two versions.
        self.unread: dict[int, Chunk] = {}
        self.changed = asyncio.Event()
        self.error: Exception | None = None
        self.began = time.monotonic()


class Choice:
    def __init__(
        self,
        stream: Stream,
        job: Job,
        first: int,
        index: int,
        tokenizer: Tokenizer | None,
        stats: Stats,
    ) -> None:
        """`index` counts within its job, whose choices are the stream's from `first` on."""
        self.stream = stream
        self.request_id = -1
        self.priority = job.priority
        self.media_bytes = job.media_bytes
        self._job = job
        self._index_in_job = index
        self._index = first + index
        self._stats = stats
        self._detokenizer = _detokenizer(job, tokenizer) if tokenizer else None
        self._queued = True
        self._resumed = 0  # of `_tokens`: those that came from another engine
        self._tokens: list[int] = []
        self._fingerprint: str | None = None  # the last that a chunk has named
        self._cached = 0
        self._last_token = stream.began

    def resume(self, tokens: list[int]) -> Chunk:
        """Goes on from tokens that its caller has. Returns them, with the text that they gave."""
        texts = []
        for token in tokens:
            self._tokens.append(token)
            if self._detokenizer:
                texts.append(self._detokenizer.push(token, False, self._may_stop)[0])
        self._resumed = len(tokens)
        version = self.stream.weights_version
        text = "".join(texts)
        return Chunk(index=self._index, text=text, token_ids=tokens, weights_version=version)

    def request(self, request_id: int) -> Request:
        """For the rest of its tokens, on the stream's version of the weights."""
        self.request_id = request_id
        stream = self.stream
        request = self._job.request(
            request_id, self._index_in_job, stream.weights_version, stream.context.group
        )
        return msgspec.structs.replace(request, generated=self._tokens.copy())

    def leave_queue(self, now: float) -> None:
        if self._queued:
            self._queued = False
            self._stats.queue.observe(now - self.stream.began)
            context = self.stream.context
            if context.queue_seconds is None:
                context.queue_seconds = now - context.began

    def take(self, output: Output, now: float) -> str | None:
        """Add an output to the choice's unread chunk. Returns why the choice has ended, if so."""
        token = output.token
        chunk = self._unread_chunk()
        if output.prefilled:
            self._start(chunk, output.prefilled)
        if token is not None:
            if len(self._tokens) == self._resumed:
                self._first_token(now)
            else:
                self._stats.between_tokens.observe(now - self._last_token)
            self._last_token = now
            self._tokens.append(token)
            self._stats.completion_tokens += 1
            chunk.token_ids.append(token)
            if output.logprob and chunk.logprobs is not None:
                chunk.logprobs.append(output.logprob)
        return self._add_text(chunk, token, output.finish_reason, now)

    def abort(self, now: float) -> str:
        """Ends it with what it has, the text that was held back included. Returns the reason."""
        chunk = self._unread_chunk()
        if not self._tokens:
            chunk.prompt_token_ids = self._job.shown_prompt
        return self._add_text(chunk, None, "abort", now) or "abort"

    def _unread_chunk(self) -> Chunk:
        stream = self.stream
        chunk = stream.unread.get(self.request_id)
        if chunk is None:
            chunk = Chunk(index=self._index, weights_version=stream.weights_version)
            chunk.logprobs = None if self._job.sampling.logprobs is None else []
            if self._fingerprint != stream.fingerprint:
                chunk.fingerprint = self._fingerprint = stream.fingerprint
            stream.unread[self.request_id] = chunk
            stream.changed.set()
        return chunk

    def _add_text(
        self, chunk: Chunk, token: int | None, reason: EndReason | None, now: float
    ) -> str | None:
        """Ends the chunk too, for `reason` or at a stop string."""
        job = self._job
        if reason == "stop" and token in job.stop_token_ids:
            chunk.stop_reason = token
        if self._detokenizer:
            shown = None if reason == "stop" and not job.shows_stop else token
            text, stop = self._detokenizer.push(shown, reason is not None, self._may_stop)
            chunk.text += text
            if stop:
                reason = "stop"
                chunk.stop_reason = stop
        if reason:
            chunk.finish_reason = reason
            chunk.usage = Usage(job.prompt_len, len(self._tokens), self._cached)
            self._stats.request.observe(now - self.stream.began)
            self._stats.prompt_length.observe(job.prompt_len)
            self._stats.completion_length.observe(len(self._tokens))
        return reason

    def end(self, reason: str) -> None:
        """Counts it, whether it has finished, was aborted or has failed."""
        if self._job.pooling and reason == "length":  # A vector is whole, and was not cut short.
            reason = "stop"
        finished = self._stats.finished
        finished[reason] = finished.get(reason, 0) + 1
        context = self.stream.context
        context.finish_reasons[reason] += 1
        context.prompt_tokens += self._job.prompt_len
        context.cached_tokens += self._cached
        context.completion_tokens += len(self._tokens) - self._resumed

    @property
    def _may_stop(self) -> bool:
        return len(self._tokens) > self._job.stops_from

    def _first_token(self, now: float) -> None:
        self._stats.first_token.observe(now - self.stream.began)
        context = self.stream.context
        if context.first_token_seconds is None:
            context.first_token_seconds = now - context.began

    def _start(self, chunk: Chunk, prefilled: Prefilled) -> None:
        job = self._job
        self._cached = min(prefilled.cached_tokens, job.prompt_len)
        self._stats.prompt_tokens += job.prompt_len
        self._stats.cached_tokens += self._cached
        chunk.prompt_token_ids = job.shown_prompt
        if job.prompt_logprobs is not None:
            chunk.prompt_logprobs = [None, *prefilled.logprobs]
        if job.pooling:
            chunk.embedding = job.pooling.vector(prefilled.sums, len(job.prompt))


def _detokenizer(job: Job, tokenizer: Tokenizer) -> Detokenizer:
    return Detokenizer(
        tokenizer,
        job.stops,
        job.starts_text,
        hidden=job.hidden(tokenizer),
        shows_stop=job.shows_stop,
        is_free=FreeText(job.form).push if job.grammar and job.stops else None,
    )
