"""Writes OpenAI's replies: completions, whole or as events, vectors, rankings and a model."""

import base64
import secrets
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from hocket.api.body import Json
from hocket.api.openai.choices import ChatChoices, TextChoices
from hocket.api.openai.request import CompletionRequest
from hocket.api.requests import EmbeddingRequest, RerankRequest
from hocket.engine.jobs import Job
from hocket.outputs import Chunk, Result
from hocket.text.tokenizer import Tokenizer


class CompletionWriter:
    """One reply. Call `whole`; or `events` for each chunk, and then `last_events`."""

    def __init__(
        self, request: CompletionRequest, jobs: list[Job], model: str, tokenizer: Tokenizer | None
    ) -> None:
        job = jobs[0]
        self._jobs = jobs
        self._n = job.n
        self._is_chat = request.messages is not None
        self._continuous_usage = request.continuous_usage
        self._generated: Counter[int] = Counter()  # tokens, by choice
        self._stream_usage = request.stream and request.stream_usage
        self._choices: ChatChoices | TextChoices
        if request.messages is None:
            self._choices = TextChoices(request, tokenizer, job)
            prefix = "cmpl"
            kind = "text_completion"
        else:
            assert tokenizer is not None
            self._choices = ChatChoices(request, tokenizer, job)
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{prefix}-{request.id or secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        if self._stream_usage:
            self._head["usage"] = None
        self._openings = iter(self._choices.openings)
        self._owes_prompt = self._is_chat  # A completion has it in each choice instead.
        self._last_chunks: list[Chunk] = []

    def whole(self, result: Result) -> Json:
        reply = self._head | {
            "system_fingerprint": _fingerprint(result),
            "choices": [self._choices(chunk) for chunk in result.choices],
            "usage": _usage(result.choices, self._n),
        }
        return reply | self._choices.of_prompt(result) if self._is_chat else reply

    def events(self, chunk: Chunk) -> list[Json]:
        self._head["system_fingerprint"] = _fingerprint(chunk)
        if chunk.usage:
            self._last_chunks.append(chunk)
        choices = [*self._openings, self._choices(chunk)]
        events = [self._head | {"choices": [choice]} for choice in choices]
        if self._owes_prompt:
            self._owes_prompt = False
            events[0] |= self._choices.of_prompt(chunk)
        if self._continuous_usage:
            self._add_usage(events, chunk)
        return events

    def _add_usage(self, events: list[Json], chunk: Chunk) -> None:
        """Each counts its own choice so far. All but the last are openings."""
        prompt_tokens = self._jobs[chunk.index // self._n].prompt_len
        self._generated[chunk.index] += len(chunk.token_ids)
        for opening in events[:-1]:
            opening["usage"] = _counts(prompt_tokens, 0)
        events[-1]["usage"] = _counts(prompt_tokens, self._generated[chunk.index])

    def last_events(self) -> list[Json]:
        if not self._stream_usage:
            return []
        return [self._head | {"choices": [], "usage": _usage(self._last_chunks, self._n)}]


def write_embeddings(request: EmbeddingRequest, result: Result, model: str, tokens: int) -> Json:
    data = [
        {"object": "embedding", "index": chunk.index, "embedding": _vector(chunk, request.base64)}
        for chunk in result.choices
    ]
    return {
        "id": f"embd-{secrets.token_hex(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": data,
        "usage": _counts(tokens, 0),
    }


def write_ranking(request: RerankRequest, scores: list[float], model: str, tokens: int) -> Json:
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results: list[Json] = []
    for index in best_first[: request.top_n]:
        results.append({"index": index, "relevance_score": scores[index]})
        if request.with_documents:
            results[-1]["document"] = {"text": request.documents[index]}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": model,
        "results": results,
        "usage": usage,
    }


def write_model(name: str, created: int, root: str | None, parent: str | None = None) -> Json:
    """`root` is what is served under the name, and `parent` the model of an adapter."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "hocket",
        "root": root,
        "parent": parent,
        "permission": [],
    }


def _fingerprint(chunk: Chunk) -> str:
    return f"weights-{chunk.weights_version}"


def _vector(chunk: Chunk, encoded: bool) -> object:
    if not encoded:
        return chunk.embedding
    return base64.b64encode(np.array(chunk.embedding, "<f4").tobytes()).decode()


def _usage(last_chunks: Iterable[Chunk], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = 0
    cached_tokens = 0
    completion_tokens = 0
    for chunk in last_chunks:
        assert chunk.usage is not None
        completion_tokens += chunk.usage.completion_tokens
        if chunk.index % n == 0:
            prompt_tokens += chunk.usage.prompt_tokens
            cached_tokens += chunk.usage.cached_tokens
    details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
    return _counts(prompt_tokens, completion_tokens) | details


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
