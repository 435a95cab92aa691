"""Answers a request's body with an `Engine`: has it read, checks it, runs it and has it written."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from hocket.api.body import Fields, Json
from hocket.api.errors import NotFoundError, as_sent
from hocket.api.openai import audio
from hocket.api.openai.read import READERS
from hocket.api.openai.write import CompletionWriter, write_embeddings, write_ranking
from hocket.api.requests import (
    EmbeddingRequest,
    GenerationRequest,
    RerankRequest,
    TranscriptionRequest,
)
from hocket.engine import Engine
from hocket.engine.context import RequestContext
from hocket.engine.jobs import Job, check_all
from hocket.engine.pooling import relevances
from hocket.outputs import Chunk, Result, Transcription
from hocket.runtime.errors import InvalidRequestError

PATHS = tuple(READERS)
FORM_PATHS = tuple(audio.READERS)  # which also take an uploaded file
_INLINE_TOKENS = 512  # writing more is left to a thread; an alternative counts as a token


class Service:
    def __init__(self, engine: Engine, patient: bool = False) -> None:
        """A `patient` caller limits its own queue, and is never refused as overload."""
        self._engine = engine
        self._patient = patient
        self._name = engine.config.name

    async def answer(
        self, path: str, body: Json, context: RequestContext | None = None
    ) -> Json | str | AsyncGenerator[Json, None]:
        """A reply, or its events if it is streamed."""
        if path not in READERS:
            raise NotFoundError(f"url: {path!r} is not one of {', '.join(PATHS)}")
        fields = Fields(body)
        self._check_model(fields.take("model", str))
        request = READERS[path](fields)
        fields.finish()
        if not self._patient:
            self._engine.check_decoding()
        if isinstance(request, EmbeddingRequest):
            return await self._embed(request, context)
        if isinstance(request, RerankRequest):
            return await self._rerank(request, context)
        if isinstance(request, TranscriptionRequest):
            return await self._transcribe(request, context)
        return await self._generate(request, context)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._name, self._engine.config.model):
            raise NotFoundError(f"model: {name!r} is not served here; {self._name!r} is")

    async def _generate(
        self, request: GenerationRequest, context: RequestContext | None
    ) -> Json | AsyncGenerator[Json, None]:
        try:
            jobs = await self._jobs(request)
        except InvalidRequestError as error:
            raise as_sent(error, request.field_names) from None
        writer = CompletionWriter(request, jobs, self._name, self._engine.validator.tokenizer)
        if request.stream:
            return self._stream(request, jobs, writer, context)
        result = await Result.collect(self._engine.run(jobs, self._patient, context))
        if sum(_tokens_to_write(request, chunk) for chunk in result.choices) > _INLINE_TOKENS:
            return await asyncio.to_thread(writer.whole, result)
        return writer.whole(result)

    async def _jobs(self, request: GenerationRequest) -> list[Job]:
        validator = self._engine.validator
        params = request.params
        if request.messages is not None:
            return [await validator.chat(request.messages, params, request.options)]
        if request.echo and params.prompt_logprobs is None:
            params = msgspec.structs.replace(params, prompt_logprobs=params.logprobs)
        if len(request.prompts) == 1:
            return [await validator.completion(request.prompts[0], params)]
        checks = (validator.completion(prompt, params) for prompt in request.prompts)
        return await check_all("prompt", checks)

    async def _stream(
        self,
        request: GenerationRequest,
        jobs: list[Job],
        writer: CompletionWriter,
        context: RequestContext | None,
    ) -> AsyncGenerator[Json, None]:
        async with aclosing(self._engine.run(jobs, context=context)) as chunks:
            async for chunk in chunks:
                if _tokens_to_write(request, chunk) > _INLINE_TOKENS:
                    events = await asyncio.to_thread(writer.events, chunk)
                else:
                    events = writer.events(chunk)
                for event in events:
                    yield event
        for event in writer.last_events():
            yield event

    async def embedding_jobs(self, request: EmbeddingRequest, field: str) -> list[Job]:
        validator = self._engine.validator
        checks = (
            validator.vectors.embedding(
                prompt, request.cache_salt, request.prompt_name, request.truncate
            )
            for prompt in request.inputs
        )
        return await check_all(field, checks)

    async def _embed(self, request: EmbeddingRequest, context: RequestContext | None) -> Json:
        jobs = await self.embedding_jobs(request, "input")
        result = await Result.collect(self._engine.run(jobs, self._patient, context))
        size = len(result.embedding or [])
        if request.dimensions not in (None, size):
            raise InvalidRequestError(f"dimensions: only the model's own {size} is supported")
        tokens = sum(len(job.prompt) for job in jobs)
        return write_embeddings(request, result, self._name, tokens)

    async def _rerank(self, request: RerankRequest, context: RequestContext | None) -> Json:
        jobs = await self._engine.validator.vectors.ranking(
            request.query, request.documents, request.truncate
        )
        result = await Result.collect(self._engine.run(jobs, self._patient, context))
        vectors = [chunk.embedding or [] for chunk in result.choices]
        scores = relevances(vectors, len(request.documents))
        return write_ranking(request, scores, self._name, sum(len(job.prompt) for job in jobs))

    async def _transcribe(
        self, request: TranscriptionRequest, context: RequestContext | None
    ) -> Json | str | AsyncGenerator[Json, None]:
        stages = self._engine.transcribing(request.file, request.params, self._patient, context)
        if request.stream:
            return _transcript_events(stages)
        return audio.write_transcription(request, await Transcription.collect(stages))


async def _transcript_events(
    stages: AsyncGenerator[Transcription, None],
) -> AsyncGenerator[Json, None]:
    sent = ""
    async with aclosing(stages):
        async for stage in stages:
            if delta := stage.text[len(sent) :]:
                sent += delta
                yield audio.write_delta(delta)
    yield audio.write_done(sent)


def _tokens_to_write(request: GenerationRequest, chunk: Chunk) -> int:
    tokens = len(chunk.token_ids)
    if request.echo or chunk.prompt_logprobs:
        tokens += len(chunk.prompt_token_ids or ())
    alternatives = max(request.params.logprobs or 0, request.params.prompt_logprobs or 0)
    return tokens * (1 + alternatives)
