"""Answers OpenAI's requests with an `Engine`."""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

import msgspec
import numpy as np

from hocket.api.choices import ChatChoices, Json, TextChoices
from hocket.api.errors import NotFoundError
from hocket.api.requests import (
    Embedding,
    Fields,
    Generation,
    read_chat,
    read_completion,
    read_embedding,
)
from hocket.engine.engine import Engine, check_all
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.runtime.errors import InvalidRequestError

_READERS = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/embeddings": read_embedding,
}
PATHS = tuple(_READERS)
_INLINE_TOKENS = 512  # rendering more is left to a thread; an alternative counts as a token


class Service:
    def __init__(self, engine: Engine, patient: bool = False) -> None:
        self._engine, self._patient = engine, patient
        self._name, self._created = engine.config.name, int(time.time())

    def model(self, name: str | None = None) -> Json:
        Fields({"model": name}).check_model(self._name, self._engine.config.model)
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "hocket"}
        return card | {"max_model_len": self._engine.info.max_model_len}

    async def answer(self, path: str, body: Json) -> Json | AsyncGenerator[Json, None]:
        """A reply, or its events if it is streamed."""
        if path not in _READERS:
            raise NotFoundError(f"url: {path!r} is not one of {', '.join(PATHS)}")
        fields = Fields(body)
        fields.check_model(self._name, self._engine.config.model)
        asked = _READERS[path](fields)
        fields.finish()
        if isinstance(asked, Embedding):
            return await self._embed(asked)
        assert isinstance(asked, Generation)
        try:
            jobs = await self._jobs(asked)
        except InvalidRequestError as error:
            if asked.formatted and "json_schema" in str(error):
                message = str(error).replace("json_schema", "response_format", 1)
                raise InvalidRequestError(message) from None
            raise
        return self._events(asked, jobs) if asked.stream else await self._whole(asked, jobs)

    async def _jobs(self, asked: Generation) -> list[Job]:
        validator, params = self._engine.validator, asked.params
        if asked.messages is not None:
            return [await validator.chat(asked.messages, params, asked.options)]
        if asked.echo and params.prompt_logprobs is None:
            params = msgspec.structs.replace(params, prompt_logprobs=params.logprobs)
        if len(asked.prompts) == 1:
            return [await validator.completion(asked.prompts[0], params)]
        return await check_all("prompt", (validator.completion(p, params) for p in asked.prompts))

    def _start(self, asked: Generation, job: Job) -> tuple[Json, ChatChoices | TextChoices]:
        tokenizer = self._engine.validator.tokenizer
        name = f"cmpl-{secrets.token_hex(12)}"
        common = {"created": int(time.time()), "model": self._name}
        if asked.messages is None:
            return {"id": name, "object": "text_completion"} | common, TextChoices(asked, tokenizer)
        assert tokenizer is not None
        kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        return {"id": f"chat{name}", "object": kind} | common, ChatChoices(asked, tokenizer, job)

    async def _whole(self, asked: Generation, jobs: list[Job]) -> Json:
        head, choices = self._start(asked, jobs[0])
        result = await Result.collect(self._engine.run(jobs, self._patient))
        return head | {
            "system_fingerprint": _fingerprint(result),
            "choices": await _render(choices, asked, result.choices),
            "usage": _usage(result.choices, jobs[0].n),
        }

    async def _events(self, asked: Generation, jobs: list[Job]) -> AsyncGenerator[Json, None]:
        head, choices = self._start(asked, jobs[0])
        head |= {"usage": None} if asked.stream_usage else {}
        last_chunks = []
        openings = iter(choices.openings)
        async with aclosing(self._engine.run(jobs)) as chunks:
            async for chunk in chunks:
                head["system_fingerprint"] = _fingerprint(chunk)
                for opening in openings:
                    yield head | {"choices": [opening]}
                last_chunks += [chunk] if chunk.usage else []
                yield head | {"choices": await _render(choices, asked, [chunk])}
        if asked.stream_usage:
            yield head | {"choices": [], "usage": _usage(last_chunks, jobs[0].n)}

    async def _embed(self, asked: Embedding) -> Json:
        validator = self._engine.validator
        checks = (validator.embedding(prompt, asked.cache_salt) for prompt in asked.inputs)
        jobs = await check_all("input", checks)
        result = await Result.collect(self._engine.run(jobs, self._patient))
        size = len(result.embedding or [])
        if asked.dimensions not in (None, size):
            raise InvalidRequestError(f"dimensions: only the model's own {size} is supported")
        data = [
            {"object": "embedding", "index": c.index, "embedding": _vector(c, asked.base64)}
            for c in result.choices
        ]
        tokens = sum(len(job.prompt) for job in jobs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._name, "usage": usage}


async def _render(
    choices: ChatChoices | TextChoices, asked: Generation, chunks: list[Chunk]
) -> list[Json]:
    if sum(_work(asked, chunk) for chunk in chunks) <= _INLINE_TOKENS:
        return [choices(chunk) for chunk in chunks]
    return await asyncio.to_thread(list, map(choices, chunks))


def _work(asked: Generation, chunk: Chunk) -> int:
    tokens = len(chunk.token_ids)
    if asked.echo or chunk.prompt_logprobs:
        tokens += len(chunk.prompt_token_ids or ())
    return tokens * (1 + max(asked.params.logprobs or 0, asked.params.prompt_logprobs or 0))


def _fingerprint(chunk: Chunk) -> str:
    return f"weights-{chunk.weights_version}"


def _vector(chunk: Chunk, encoded: bool) -> object:
    if not encoded:
        return chunk.embedding
    return base64.b64encode(np.array(chunk.embedding, "<f4").tobytes()).decode()


def _usage(last_chunks: Iterable[Chunk], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = cached = completion = 0
    for chunk in last_chunks:
        assert chunk.usage is not None
        completion += chunk.usage.completion_tokens
        if chunk.index % n == 0:
            prompt, cached = prompt + chunk.usage.prompt_tokens, cached + chunk.usage.cached_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
