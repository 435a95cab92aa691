"""Reads OpenAI's request bodies."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from hocket.api.body import Fields
from hocket.api.openai import audio
from hocket.api.openai.constraints import read_constraint
from hocket.api.openai.request import CompletionRequest
from hocket.api.requests import AnyRequest, EmbeddingRequest, RerankRequest
from hocket.chat.tools import ChatArguments, ChatOptions, read_options
from hocket.params import MAX_LOGPROBS, MAX_SEQUENCES, SamplingParams, check_params
from hocket.runtime.errors import InvalidRequestError


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Document(msgspec.Struct):
    text: str


_Documents = Annotated[
    list[str | _Document], msgspec.Meta(min_length=1, max_length=MAX_SEQUENCES - 1)
]
_RequestId = Annotated[str, msgspec.Meta(max_length=256)]  # Every event repeats it.


def read_completion(fields: Fields) -> CompletionRequest:
    fields.refuse({"prompt_embeds": "hocket.Client sends embeddings"}, unless_empty=True)
    prompts = fields.prompts("prompt")
    params = fields.params()
    if params.logprobs is True:  # as a chat has it, and as vLLM reads it
        params.logprobs = 1
    echo = fields.take("echo", bool, False)
    field_names = {"prompt_logprobs": "logprobs"} if params.prompt_logprobs is None else {}
    if isinstance(params.n, int) and len(prompts) * params.n > MAX_SEQUENCES:
        raise InvalidRequestError(f"n: at most {MAX_SEQUENCES} choices fit in one request")
    return _generation(fields, params, field_names, prompts=prompts, echo=echo)


def read_chat(fields: Fields) -> CompletionRequest:
    messages = fields.need("messages", list)
    wants_logprobs = fields.take("logprobs", bool, False)
    params = fields.params()
    top = fields.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS or (top and not wants_logprobs):
        raise InvalidRequestError(f"top_logprobs: must be 0 to {MAX_LOGPROBS}, with logprobs true")
    params.logprobs = top if wants_logprobs else None
    field_names = {"logprobs": "top_logprobs"} if top else {}
    if (max_tokens := fields.take("max_completion_tokens", int)) is not None:
        params.max_tokens = max_tokens
        field_names["max_tokens"] = "max_completion_tokens"
    return _generation(
        fields,
        params,
        field_names,
        messages=messages,
        options=read_chat_options(fields),
        with_reasoning=fields.take("include_reasoning", bool, True),
        with_prompt_text=fields.take("return_prompt_text", bool, False),
        echoes_message=fields.take("echo", bool, False),
    )


def read_chat_options(fields: Fields) -> ChatOptions:
    return read_options({name: fields.take(name, Any) for name in ChatArguments.__annotations__})


def read_embedding(fields: Fields) -> EmbeddingRequest:
    fields.refuse({"messages": "send texts as input"}, unless_empty=True)
    encoding = fields.take("encoding_format", Literal["float", "base64"])
    return EmbeddingRequest(
        base64=encoding == "base64",
        dimensions=fields.take("dimensions", int),
        inputs=fields.prompts("input"),
        prompt_name=fields.take("prompt_name", str),
        truncate=fields.take("truncate_prompt_tokens", int),
        **_scheduling(fields),
    )


def read_rerank(fields: Fields) -> RerankRequest:
    """In the shape that Jina, Cohere and vLLM share."""
    documents = fields.need("documents", str | _Documents)
    if isinstance(documents, str):
        documents = [documents]
    return RerankRequest(
        query=fields.need("query", str),
        documents=[each if isinstance(each, str) else each.text for each in documents],
        top_n=fields.take("top_n", Annotated[int, msgspec.Meta(ge=0)]) or None,
        with_documents=fields.take("return_documents", bool, True),
        truncate=fields.take("truncate_prompt_tokens", int),
        **_scheduling(fields),
    )


def _scheduling(fields: Fields) -> dict[str, Any]:
    """What embeddings and rankings share with `SamplingParams`."""
    params = SamplingParams(
        priority=fields.take("priority", Any, 0), cache_salt=fields.take("cache_salt", Any)
    )
    check_params(params)
    return {"priority": params.priority, "cache_salt": params.cache_salt}


READERS: dict[str, Callable[[Fields], AnyRequest]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/embeddings": read_embedding,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], read_rerank),
    **audio.READERS,
}


def _generation(
    fields: Fields, params: SamplingParams, field_names: dict[str, str], **rest: Any
) -> CompletionRequest:
    """Adds the fields that both kinds of completion have."""
    n = params.n or 1
    if fields.take("best_of", int, n) != n:
        raise InvalidRequestError("best_of: only a value equal to n is supported")
    field_names |= read_constraint(fields, params)
    stream_options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    return CompletionRequest(
        params=params,
        stream=fields.take("stream", bool, False),
        stream_usage=bool(stream_options.include_usage),
        continuous_usage=bool(stream_options.continuous_usage_stats),
        id=fields.take("request_id", _RequestId),
        with_token_ids=fields.take("return_token_ids", bool, False),
        ids_as_tokens=fields.take("return_tokens_as_token_ids", bool, False),
        field_names=field_names,
        **rest,
    )
