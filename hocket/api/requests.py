"""Reads OpenAI's request bodies. Every field is honoured, known to change nothing, or refused."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from hocket.api.errors import NotFoundError
from hocket.params import MAX_LOGPROBS, MAX_SEQUENCES, Prompt, SamplingParams
from hocket.runtime.errors import InvalidRequestError

# These label or route a request at OpenAI, and have no bearing on its result.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are not implemented, but clients send them with a value that asks for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


def decode(body: bytes | str) -> dict[str, Any]:
    try:
        text = body.decode("utf-8-sig") if isinstance(body, bytes) else body
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"expected a JSON object in UTF-8: {error}") from None


class Fields:
    """A body's fields, each taken once. A null is the same as a field left out."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        try:
            return msgspec.convert(self._left.pop(name), kind) if name in self._left else default
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{name}: {error}") from None

    def need(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{name}: is required")
        return self.take(name, kind)

    def check_model(self, *names: str) -> None:
        if (model := self.take("model", str, names[0])) not in names:
            raise NotFoundError(f"model: {model!r} is not served here; {names[0]!r} is")

    def prompts(self, name: str) -> list[Prompt]:
        """One text, one list of ids, or a list of either."""
        given = self.need(name, str | list)
        prompts = (
            given
            if isinstance(given, list) and given and isinstance(given[0], str | list)
            else [given]
        )
        if len(prompts) > MAX_SEQUENCES:
            raise InvalidRequestError(f"{name}: at most {MAX_SEQUENCES} fit in one request")
        return prompts

    def params(self) -> SamplingParams:
        """The validator checks the values."""
        given = {name: self.take(name, Any) for name in SamplingParams.__struct_fields__}
        given["stop"] = None if given["stop"] == "" else given["stop"]
        given["logprobs"] = None if given["logprobs"] is False else given["logprobs"]
        return SamplingParams(**given)

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in _IGNORED and value not in _NEUTRAL.get(name, []):
                raise InvalidRequestError(f"{name}: is not supported")


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


@dataclass(frozen=True)
class Generation:
    """A request for completions, or for a chat completion if it has `messages`."""

    params: SamplingParams
    stream: bool
    stream_usage: bool
    prompts: list[Prompt]
    messages: list[Any] | None = None
    echo: bool = False


def read_completion(fields: Fields) -> Generation:
    prompts, params, echo = (
        fields.prompts("prompt"),
        fields.params(),
        fields.take("echo", bool, False),
    )
    if fields.take("best_of", int, params.n or 1) != (params.n or 1):
        raise InvalidRequestError("best_of: only a value equal to n is supported")
    if isinstance(params.n, int) and len(prompts) * params.n > MAX_SEQUENCES:
        raise InvalidRequestError(f"n: at most {MAX_SEQUENCES} choices fit in one request")
    return Generation(params, *_streaming(fields), prompts, echo=echo)


def read_chat(fields: Fields) -> Generation:
    messages, wanted = fields.need("messages", list), fields.take("logprobs", bool, False)
    params, top = fields.params(), fields.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS or (top and not wanted):
        raise InvalidRequestError(f"top_logprobs: must be 0 to {MAX_LOGPROBS}, with logprobs true")
    params.logprobs = top if wanted else None
    params.max_tokens = fields.take("max_completion_tokens", int, params.max_tokens)
    return Generation(params, *_streaming(fields), [], messages)


def _streaming(fields: Fields) -> tuple[bool, bool]:
    options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    return fields.take("stream", bool, False), bool(options.include_usage)


@dataclass(frozen=True)
class Embedding:
    inputs: list[Prompt]
    base64: bool
    dimensions: int | None
    cache_salt: str | None


def read_embedding(fields: Fields) -> Embedding:
    encoding = fields.take("encoding_format", Literal["float", "base64"])
    extras = fields.take("dimensions", int), fields.take("cache_salt", str)
    return Embedding(fields.prompts("input"), encoding == "base64", *extras)
