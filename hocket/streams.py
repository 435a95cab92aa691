"""Open requests: the scheduler's outputs become each caller's chunks."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable

from hocket.outputs import Chunk, Usage
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Abort, Command, Output
from hocket.text.detokenizer import Detokenizer
from hocket.text.tokenizer import Tokenizer
from hocket.validation import Job


class _Stream:
    """What a caller has not read yet. A slow reader gets fewer, larger chunks and stalls nobody."""

    def __init__(self) -> None:
        self.unread: dict[int, Chunk] = {}
        self.changed = asyncio.Event()


class _Choice:
    def __init__(self, stream: _Stream, job: Job, index: int, tokenizer: Tokenizer | None) -> None:
        self.stream, self._job, self._index = stream, job, index
        self._detokenizer = Detokenizer(tokenizer, job.stops) if tokenizer else None
        self._generated = self._cached = 0

    def take(self, output: Output) -> bool:
        """Add an output to the choice's unread chunk. True if the choice has ended."""
        job, token, reason = self._job, output.token, output.finish_reason
        chunk = self.stream.unread.get(self._index)
        if chunk is None:
            chunk = self.stream.unread[self._index] = Chunk(index=self._index)
            chunk.logprobs = None if job.sampling.logprobs is None else []
            self.stream.changed.set()
        if output.prefilled:
            self._cached, chunk.prompt_token_ids = output.prefilled.cached_tokens, job.prompt[:]
            if job.prompt_logprobs is not None:
                chunk.prompt_logprobs = [None, *output.prefilled.logprobs]
        if token is not None:
            self._generated += 1
            chunk.token_ids.append(token)
            if output.logprob and chunk.logprobs is not None:
                chunk.logprobs.append(output.logprob)
        if self._detokenizer:
            shown = None if reason == "stop" else token  # A stop token is counted but not shown.
            may_stop = self._generated >= job.sampling.min_tokens
            text, stopped = self._detokenizer.push(shown, reason is not None, may_stop)
            chunk.text += text
            reason = "stop" if stopped else reason
        if reason:
            chunk.finish_reason = reason
            chunk.usage = Usage(len(job.prompt), self._generated, self._cached)
        return reason is not None


class Streams:
    """A choice is registered before it is sent, and erased when it ends or its reader leaves."""

    def __init__(self, send: Callable[[Command], None], tokenizer: Tokenizer | None) -> None:
        self._send, self._tokenizer = send, tokenizer
        self._ids = itertools.count()
        self._choices: dict[int, _Choice] = {}
        self._failure: EngineError | None = None

    def __len__(self) -> int:
        return len(self._choices)

    def check(self) -> None:
        if self._failure:
            raise EngineError(*self._failure.args) from self._failure.__cause__

    async def run(self, job: Job) -> AsyncGenerator[Chunk, None]:
        self.check()
        stream, ids = _Stream(), list(itertools.islice(self._ids, job.n))
        try:
            for index, request_id in enumerate(ids):
                self._choices[request_id] = _Choice(stream, job, index, self._tokenizer)
                self._send(job.request(request_id, index))
            unfinished = job.n
            while unfinished:
                while not stream.unread:
                    self.check()
                    stream.changed.clear()
                    await stream.changed.wait()
                chunk = stream.unread.pop(next(iter(stream.unread)))
                unfinished -= chunk.finish_reason is not None
                yield chunk
        finally:
            for request_id in ids:
                if self._choices.pop(request_id, None):
                    self._send(Abort(request_id))

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            choice = self._choices.get(output.id)
            if choice and choice.take(output):
                del self._choices[output.id]
                if not output.finish_reason:  # A stop string, which only this side can see.
                    self._send(Abort(output.id))

    def fail(self, failure: EngineError) -> None:
        """End every open stream with the first failure, after what it has already been given."""
        self._failure = self._failure or failure
        for choice in self._choices.values():
            choice.stream.changed.set()
        self._choices.clear()
