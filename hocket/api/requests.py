"""Reads OpenAI's request bodies. Every field is honoured, known to change nothing, or refused."""

import codecs
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from hocket.api.errors import NotFoundError
from hocket.chat.tools import MAX_TOOLS, ChatOptions, Tool
from hocket.params import MAX_LOGPROBS, MAX_SEQUENCES, SamplingParams
from hocket.prompts import Prompt
from hocket.runtime.errors import InvalidRequestError

# These label or route a request at OpenAI, and have no bearing on its result.
_IGNORED = {
    "metadata",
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
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
}

MAX_BODY_VALUES = 1 << 19  # strings, arrays and objects; numbers are cheap, and prompts have many
_NOT_OPENING = bytes(byte for byte in range(256) if byte not in b'"[{')
_BULKY_FIELDS = (
    *("chat_template_kwargs", "input", "json_schema", "logit_bias", "messages", "prompt"),
    *("response_format", "stop", "stop_token_ids", "tools"),
)
_Bulky = msgspec.defstruct("_Bulky", [(name, msgspec.Raw, msgspec.Raw()) for name in _BULKY_FIELDS])


def decode(body: bytes) -> dict[str, Any]:
    try:
        body = body.removeprefix(codecs.BOM_UTF8)
        _check_values(body)
        return msgspec.json.decode(body, type=dict[str, Any])
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"expected a JSON object in UTF-8: {error}") from None


def _check_values(body: bytes) -> None:
    """Decoding holds the interpreter's lock, so what it would build is counted first."""
    if len(body) <= MAX_BODY_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(unescaped.translate(None, _NOT_OPENING), np.uint8)
    quotes = signs == ord('"')
    in_string = np.logical_xor.accumulate(quotes)
    if np.count_nonzero(quotes == in_string) <= MAX_BODY_VALUES:  # An opening quote is both.
        return
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Bulky))
    blamed = next((f"{name}: " for name, raw in fields.items() if 2 * len(raw) > len(body)), "")
    raise InvalidRequestError(
        f"{blamed}a request may have {MAX_BODY_VALUES} strings, arrays and objects"
    )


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
    options: ChatOptions = field(default_factory=ChatOptions)
    formatted: bool = False  # its schema came as `response_format`


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Name(msgspec.Struct):
    name: str


class _NamedChoice(msgspec.Struct):
    type: Literal["function"]
    function: _Name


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
    formatted = _read_format(fields, params)
    return Generation(params, *_streaming(fields), prompts, echo=echo, formatted=formatted)


def read_chat(fields: Fields) -> Generation:
    messages, wanted = fields.need("messages", list), fields.take("logprobs", bool, False)
    params, top = fields.params(), fields.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS or (top and not wanted):
        raise InvalidRequestError(f"top_logprobs: must be 0 to {MAX_LOGPROBS}, with logprobs true")
    params.logprobs = top if wanted else None
    params.max_tokens = fields.take("max_completion_tokens", int, params.max_tokens)
    options, formatted = _read_options(fields), _read_format(fields, params)
    return Generation(params, *_streaming(fields), [], messages, False, options, formatted)


def _read_format(fields: Fields, params: SamplingParams) -> bool:
    """Puts the schema of `response_format` in `params`, if it has one."""
    given = fields.take("response_format", _ResponseFormat, _ResponseFormat("text"))
    if given.type == "text":
        return False
    if params.json_schema is not None or params.regex is not None:
        raise InvalidRequestError("response_format: cannot be combined with json_schema or regex")
    if given.type == "json_object":
        params.json_schema = {"type": "object"}
    elif given.json_schema is None:
        raise InvalidRequestError("response_format: json_schema is required")
    else:
        params.json_schema = given.json_schema.schema
    return True


def _read_options(fields: Fields) -> ChatOptions:
    tools = fields.take(
        "tools", Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_TOOLS)], []
    )
    functions = [tool.function for tool in Fields({"tools": tools}).need("tools", list[Tool])]
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequestError("tools: two have the same name")
    choice = fields.take("tool_choice", Literal["auto", "none", "required"] | _NamedChoice, "auto")
    named, must_call = isinstance(choice, _NamedChoice), choice not in ("auto", "none")
    if named or choice == "none":
        functions = [f for f in functions if named and f.name == choice.function.name]
    if must_call and not functions:
        raise InvalidRequestError("tool_choice: asks for a tool that is not in tools")
    one_call = not fields.take("parallel_tool_calls", bool, True) or named
    extras = fields.take("chat_template_kwargs", dict[str, Any], {})
    return ChatOptions(tools, functions, must_call, one_call, extras)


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
