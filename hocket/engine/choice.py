"""One choice of an open request: its outputs become chunks, and are counted."""

import asyncio
import time

from hocket.engine.context import RequestContext
from hocket.engine.free_text import FreeText
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Stats, Usage
from hocket.runtime.messages import Output, Prefilled
from hocket.text.detokenizer import Detokenizer
from hocket.text.tokenizer import Tokenizer


class Stream:
    """What a caller has not read yet. A slow reader gets fewer, larger chunks and stalls nobody."""

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        # Neither can change while a choice is open.
        self.weights_version = 0
        self.fingerprint = ""
        self.unread: dict[int, Chunk] = {}
        self.changed = asyncio.Event()
        self.error: Exception | None = None
        self.began = time.monotonic()


class Choice:
    def __init__(
        self, stream: Stream, job: Job, index: int, tokenizer: Tokenizer | None, stats: Stats
    ) -> None:
        self.stream = stream
        self.media_bytes = job.media_bytes
        self._job = job
        self._index = index
        self._stats = stats
        self._detokenizer = _detokenizer(job, tokenizer) if tokenizer else None
        self._queued = True
        self._resumed = 0  # of `_generated`: the tokens that came from another engine
        self._generated = 0
        self._cached = 0
        self._last_token = stream.began

    def resume(self, tokens: list[int]) -> Chunk:
        """Goes on from tokens that its caller has. Returns them, with the text that they gave."""
        texts = []
        for token in tokens:
            self._generated += 1
            if self._detokenizer:
                texts.append(self._detokenizer.push(token, False, self._may_stop)[0])
        self._resumed = len(tokens)
        return Chunk(index=self._index, text="".join(texts), token_ids=tokens)

    def leave_queue(self, now: float) -> None:
        if self._queued:
            self._queued = False
            self._stats.queue.observe(now - self.stream.began)
            context = self.stream.context
            if context.queue_seconds is None:
                context.queue_seconds = now - context.began

    def take(self, output: Output, now: float) -> str | None:
        """Add an output to the choice's unread chunk. Returns why the choice has ended, if so."""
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
        if token is not None:
            if self._generated == self._resumed:
                self._first_token(now)
            else:
                self._stats.between_tokens.observe(now - self._last_token)
            self._last_token = now
            self._generated += 1
            self._stats.completion_tokens += 1
            chunk.token_ids.append(token)
            if output.logprob and chunk.logprobs is not None:
                chunk.logprobs.append(output.logprob)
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
            chunk.usage = Usage(job.prompt_len, self._generated, self._cached)
            self._stats.request.observe(now - self.stream.began)
            self._stats.prompt_length.observe(job.prompt_len)
            self._stats.completion_length.observe(self._generated)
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
        context.completion_tokens += self._generated - self._resumed

    @property
    def _may_stop(self) -> bool:
        return self._generated > self._job.stops_from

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
        chunk.fingerprint = self.stream.fingerprint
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
