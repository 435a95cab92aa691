"""Answers a request's body with an `Engine`: has it read, checks it, runs it and has it written."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import msgspec

from hocket.api.body import MAX_BODY_VALUES, Fields, Json
from hocket.api.errors import NotFoundError, blaming
from hocket.api.openai import audio
from hocket.api.openai.write import write_embeddings, write_ranking
from hocket.api.requests import (
    AnyRequest,
    CountRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    RerankRequest,
    TokenizeRequest,
    TranscriptionRequest,
)
from hocket.api.routes import Route, Writer, route_of
from hocket.api.tokens import write_tokens
from hocket.api.truncation import count_tokens, fitted_chat
from hocket.chat.bulk import check_bulk, find_excess, max_chat_values
from hocket.engine import Engine
from hocket.engine.context import RequestContext
from hocket.engine.jobs import Job, check_all
from hocket.engine.pooling import relevances
from hocket.outputs import Chunk, Result, Transcription
from hocket.params import SamplingParams, TranscriptionParams
from hocket.runtime.errors import (
    ContextLengthError,
    EngineError,
    InvalidRequestError,
    WeightsChangedError,
)

_Params = TypeVar("_Params", SamplingParams, TranscriptionParams)

_CHAT_FIELDS = ("input", "messages", "system", "tools")
_INLINE_VALUES = 2048  # converting more is left to a thread
_INLINE_TOKENS = 512  # writing more is left to a thread; an alternative counts as a token


class Service:
    def __init__(self, engine: Engine, patient: bool = False) -> None:
        """A `patient` caller limits its own queue, and is never refused as overload."""
        self._engine = engine
        self._patient = patient
        self._name = engine.config.name

    async def answer(
        self, path: str, body: Json, context: RequestContext | None = None, seed: int | None = None
    ) -> Json | str | AsyncGenerator[Json, None]:
        """A reply, or its events if it is streamed. `seed` is for a generation that has none."""
        route = route_of(path)
        if route.converts and find_excess(body, _INLINE_VALUES):
            request = await asyncio.to_thread(self._read_bulky, route, body)
        else:
            request = self._read(route, body)
        if isinstance(request, DetokenizeRequest):
            return await self._detokenize(request)
        if not self._patient:
            self._engine.check_decoding()
        if isinstance(request, TokenizeRequest):
            return await self._tokenize(request)
        if isinstance(request, CountRequest):
            return await self._count(request)
        if isinstance(request, EmbeddingRequest):
            return await self._embed(request, context)
        if isinstance(request, RerankRequest):
            return await self._rerank(request, context)
        if isinstance(request, TranscriptionRequest):
            return await self._transcribe(request, context)
        return await self._generate(route, request, context, seed)

    def _read(self, route: Route, body: Json) -> AnyRequest:
        fields = Fields(body)
        lora = self.take_lora(fields)
        request = route.read(fields)
        fields.finish()
        return request if lora is None else _on_lora(request, lora)

    def _read_bulky(self, route: Route, body: Json) -> AnyRequest:
        """A chat's limits hold before it is converted. `SamplingParams` have their own."""
        most = max_chat_values(self._engine.info.max_model_len)
        for name in body.keys() - SamplingParams.__struct_fields__:
            check_bulk(name, body[name], most if name in _CHAT_FIELDS else MAX_BODY_VALUES)
        return self._read(route, body)

    def take_lora(self, fields: Fields) -> str | None:
        """Takes `model`. Returns it if it is an adapter's name, and None if it is the model's."""
        name = fields.take("model", str)
        config = self._engine.config
        if name in (None, *config.names, config.model):
            return None
        if name not in self._engine.loras:
            raise NotFoundError(f"model: {name!r} is not served here; {self._name!r} is")
        return name

    async def _generate(
        self,
        route: Route,
        request: GenerationRequest,
        context: RequestContext | None,
        seed: int | None,
    ) -> Json | AsyncGenerator[Json, None]:
        try:
            with blaming(request.field_names):
                jobs = await self._jobs(request)
        except ContextLengthError as error:
            raise route.too_long(error) from None
        if seed is not None and request.params.seed is None:
            jobs = [replace(job, seed=seed + index) for index, job in enumerate(jobs)]
        name = request.params.lora or self._name
        writer = route.writer(request, jobs, name, self._engine.validator.tokenizer)
        if request.stream:
            return self._stream(request, jobs, writer, context)
        chunks = self._engine.run(jobs, self._patient, context)
        if context and context.fingerprint:
            chunks = _wholly_under(context.fingerprint, chunks)
        result = await Result.collect(chunks)
        if sum(_tokens_to_write(request, chunk) for chunk in result.choices) > _INLINE_TOKENS:
            return await asyncio.to_thread(writer.whole, result)
        return writer.whole(result)

    async def _jobs(self, request: GenerationRequest) -> list[Job]:
        validator = self._engine.validator
        params = request.params
        if request.messages is not None and request.drops_turns:
            context = self._engine.info.max_model_len
            return [
                await fitted_chat(validator, request.messages, params, request.options, context)
            ]
        if request.messages is not None:
            return [await validator.chat(request.messages, params, request.options, request.clamps)]
        if request.echo and params.prompt_logprobs is None:
            params = msgspec.structs.replace(params, prompt_logprobs=params.logprobs)
        if len(request.prompts) == 1:
            return [await validator.completion(request.prompts[0], params)]
        validator = validator.for_one_call()
        checks = (validator.completion(prompt, params) for prompt in request.prompts)
        return await check_all("prompt", checks)

    async def _stream(
        self,
        request: GenerationRequest,
        jobs: list[Job],
        writer: Writer,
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

    async def _tokenize(self, request: TokenizeRequest) -> Json:
        validator = self._engine.validator
        ids = await validator.tokenize(request.prompt, request.options, request.add_special_tokens)
        assert validator.tokenizer is not None
        write = partial(
            write_tokens, request, ids, validator.tokenizer, self._engine.info.max_model_len
        )
        return await asyncio.to_thread(write) if len(ids) > _INLINE_TOKENS else write()

    async def _detokenize(self, request: DetokenizeRequest) -> Json:
        tokenizer = self._engine.validator.tokenizer
        if tokenizer is None:
            raise InvalidRequestError("tokens: the model has no tokenizer")
        ids = request.token_ids
        size = max(tokenizer.size, self._engine.info.vocab_size)
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidRequestError(f"tokens: token ids must be 0 to {size - 1}")
        return {"prompt": await tokenizer.decode_long(ids)}

    async def _count(self, request: CountRequest) -> Json:
        chat = request.chat
        assert chat.messages is not None
        validator = self._engine.validator
        with blaming(chat.field_names):
            tokens = await count_tokens(validator, chat.messages, chat.params, chat.options)
        return request.write(tokens)

    async def embedding_jobs(self, request: EmbeddingRequest, field: str) -> list[Job]:
        validator = self._engine.validator
        adapter = validator.adapter(request.lora)
        checks = (
            validator.vectors.embedding(
                prompt, request.cache_salt, request.prompt_name, request.truncate
            )
            for prompt in request.inputs
        )
        jobs = await check_all(field, checks)
        return [replace(job, priority=request.priority, lora=adapter) for job in jobs]

    async def _embed(self, request: EmbeddingRequest, context: RequestContext | None) -> Json:
        jobs = await self.embedding_jobs(request, "input")
        result = await Result.collect(self._engine.run(jobs, self._patient, context))
        size = len(result.embedding or [])
        if request.dimensions not in (None, size):
            raise InvalidRequestError(f"dimensions: only the model's own {size} is supported")
        tokens = sum(len(job.prompt) for job in jobs)
        return write_embeddings(request, result, request.lora or self._name, tokens)

    async def _rerank(self, request: RerankRequest, context: RequestContext | None) -> Json:
        adapter = self._engine.validator.adapter(request.lora)
        jobs = await self._engine.validator.vectors.ranking(
            request.query, request.documents, request.truncate
        )
        jobs = [
            replace(job, priority=request.priority, cache_salt=request.cache_salt, lora=adapter)
            for job in jobs
        ]
        result = await Result.collect(self._engine.run(jobs, self._patient, context))
        vectors = [chunk.embedding or [] for chunk in result.choices]
        scores = relevances(vectors, len(request.documents))
        tokens = sum(len(job.prompt) for job in jobs)
        return write_ranking(request, scores, request.lora or self._name, tokens)

    async def _transcribe(
        self, request: TranscriptionRequest, context: RequestContext | None
    ) -> Json | str | AsyncGenerator[Json, None]:
        stages = self._engine.transcribing(request.file, request.params, self._patient, context)
        if request.stream:
            return _transcript_events(stages)
        return audio.write_transcription(request, await Transcription.collect(stages))


def one_lora(own: str | None, named: str | None) -> str | None:
    """Of a request's `lora`, and the adapter that it names as its `model`."""
    if named is not None and own not in (None, named):
        raise InvalidRequestError(f"lora: differs from the model, which is the adapter {named!r}")
    return named or own


def with_lora(params: _Params, named: str | None) -> _Params:
    if named is None:
        return params
    return msgspec.structs.replace(params, lora=one_lora(params.lora, named))


def _on_lora(request: AnyRequest, lora: str) -> AnyRequest:
    if isinstance(request, GenerationRequest):
        return replace(request, params=with_lora(request.params, lora))
    if isinstance(request, EmbeddingRequest | RerankRequest):
        return replace(request, lora=lora)
    if isinstance(request, TranscriptionRequest):
        return replace(request, params=with_lora(request.params, lora))
    return request  # An adapter has its model's tokenizer and template.


async def _wholly_under(
    fingerprint: str, chunks: AsyncGenerator[Chunk, None]
) -> AsyncGenerator[Chunk, None]:
    """Its caller keeps the reply as that fingerprint's, so no update or sleep may cut into it."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if chunk.fingerprint not in (None, fingerprint):
                raise WeightsChangedError("the model's weights changed during the reply")
            if chunk.finish_reason == "abort":
                raise EngineError("an update or a sleep aborted the reply")
            yield chunk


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
    """A stream's last chunk may have a writer go over the whole reply again."""
    tokens = chunk.usage.completion_tokens if chunk.usage else len(chunk.token_ids)
    if request.echo or chunk.prompt_logprobs:
        tokens += len(chunk.prompt_token_ids or ())
    alternatives = max(request.params.logprobs or 0, request.params.prompt_logprobs or 0)
    return tokens * (1 + alternatives)
