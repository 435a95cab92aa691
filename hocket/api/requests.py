"""What the service is asked to do, whichever format it was asked in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hocket.chat.tools import ChatOptions
from hocket.params import SamplingParams, TranscriptionParams
from hocket.prompts import Prompt


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Completions of `prompts`, or a chat completion if it has `messages`."""

    params: SamplingParams
    prompts: list[Prompt] = field(default_factory=list)
    messages: list[Any] | None = None
    options: ChatOptions = field(default_factory=ChatOptions)
    clamps: bool = False  # its `max_tokens` to what fits
    drops_turns: bool = False  # the oldest, if the chat does not fit
    echo: bool = False
    stream: bool = False
    stream_usage: bool = False
    field_names: dict[str, str] = field(default_factory=dict)  # the body's, by the engine's


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest:
    inputs: list[Prompt]
    base64: bool
    dimensions: int | None
    cache_salt: str | None
    prompt_name: str | None
    truncate: int | None
    priority: int = 0
    lora: str | None = None


@dataclass(frozen=True, kw_only=True)
class RerankRequest:
    query: str
    documents: list[str]
    top_n: int | None
    with_documents: bool
    truncate: int | None
    cache_salt: str | None = None
    priority: int = 0
    lora: str | None = None


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest:
    file: bytes | str  # its content, or its URL
    params: TranscriptionParams
    response_format: str
    stream: bool


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest:
    prompt: str | list[Any]  # a text, or a chat's messages
    options: ChatOptions
    add_special_tokens: bool | None
    with_pieces: bool


@dataclass(frozen=True)
class DetokenizeRequest:
    token_ids: list[int]


@dataclass(frozen=True)
class CountRequest:
    """For the number of a chat's prompt tokens."""

    chat: GenerationRequest
    write: Callable[[int], dict[str, Any]]


AnyRequest = (
    GenerationRequest
    | EmbeddingRequest
    | RerankRequest
    | TranscriptionRequest
    | TokenizeRequest
    | DetokenizeRequest
    | CountRequest
)
