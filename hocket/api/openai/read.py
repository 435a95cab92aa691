"""Reads OpenAI's request bodies."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from hocket.api.body import Fields
from hocket.api.openai import audio
from hocket.api.requests import AnyRequest, EmbeddingRequest, GenerationRequest, RerankRequest
from hocket.chat.tools import ChatArguments, ChatOptions, read_options
from hocket.params import MAX_LOGPROBS, MAX_SEQUENCES, SamplingParams
from hocket.runtime.errors import InvalidRequestError


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Document(msgspec.Struct):
    text: str


_Documents = Annotated[
    list[str | _Document], msgspec.Meta(min_length=1, max_length=MAX_SEQUENCES - 1)
]


def read_completion(fields: Fields) -> GenerationRequest:
    prompts = fields.prompts("prompt")
    params = fields.params()
    echo = fields.take("echo", bool, False)
    n = params.n or 1
    if fields.take("best_of", int, n) != n:
        raise InvalidRequestError("best_of: only a value equal to n is supported")
    if isinstance(params.n, int) and len(prompts) * params.n > MAX_SEQUENCES:
        raise InvalidRequestError(f"n: at most {MAX_SEQUENCES} choices fit in one request")
    return _generation(fields, params, prompts=prompts, echo=echo)


def read_chat(fields: Fields) -> GenerationRequest:
    messages = fields.need("messages", list)
    wants_logprobs = fields.take("logprobs", bool, False)
    params = fields.params()
    top = fields.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS or (top and not wants_logprobs):
        raise InvalidRequestError(f"top_logprobs: must be 0 to {MAX_LOGPROBS}, with logprobs true")
    params.logprobs = top if wants_logprobs else None
    params.max_tokens = fields.take("max_completion_tokens", int, params.max_tokens)
    return _generation(fields, params, messages=messages, options=read_chat_options(fields))


def read_chat_options(fields: Fields) -> ChatOptions:
    return read_options({name: fields.take(name, Any) for name in ChatArguments.__annotations__})


def read_embedding(fields: Fields) -> EmbeddingRequest:
    encoding = fields.take("encoding_format", Literal["float", "base64"])
    return EmbeddingRequest(
        base64=encoding == "base64",
        dimensions=fields.take("dimensions", int),
        cache_salt=fields.take("cache_salt", str),
        inputs=fields.prompts("input"),
        prompt_name=fields.take("prompt_name", str),
        truncate=fields.take("truncate_prompt_tokens", int),
    )


def read_rerank(fields: Fields) -> RerankRequest:
    """In the shape that Jina, Cohere and vLLM share."""
    documents = fields.need("documents", _Documents)
    return RerankRequest(
        query=fields.need("query", str),
        documents=[each if isinstance(each, str) else each.text for each in documents],
        top_n=fields.take("top_n", Annotated[int, msgspec.Meta(ge=0)]) or None,
        with_documents=fields.take("return_documents", bool, True),
        truncate=fields.take("truncate_prompt_tokens", int),
    )


READERS: dict[str, Callable[[Fields], AnyRequest]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/embeddings": read_embedding,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], read_rerank),
    **audio.READERS,
}


def _generation(fields: Fields, params: SamplingParams, **rest: Any) -> GenerationRequest:
    """Adds the fields that both kinds of completion have."""
    field_names = {}
    response_format = fields.take("response_format", _ResponseFormat)
    if response_format and response_format.type != "text":
        if params.json_schema is not None or params.regex is not None:
            raise InvalidRequestError(
                "response_format: cannot be combined with json_schema or regex"
            )
        params.json_schema = _schema_of(response_format)
        field_names["json_schema"] = "response_format"
    stream_options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    return GenerationRequest(
        params=params,
        stream=fields.take("stream", bool, False),
        stream_usage=bool(stream_options.include_usage),
        field_names=field_names,
        **rest,
    )


def _schema_of(response_format: _ResponseFormat) -> dict[str, Any]:
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise InvalidRequestError("response_format: json_schema is required")
    return response_format.json_schema.schema
