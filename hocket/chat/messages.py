"""A caller's messages, in the shape that chat templates read."""

import json
import re
import secrets
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from hocket.runtime.errors import ContextLengthError, InvalidRequestError

Message = dict[str, Any]

# A message's content is one text until it is rendered. With images, these mark out its parts.
_EDGE = f"<{secrets.token_hex(16)}>"
_IMAGE = f"<{secrets.token_hex(16)}>"
_MARKS = re.compile(f"{_EDGE}|({_IMAGE})")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them


@dataclass(frozen=True)
class ImagePart:
    url: str
    place: str  # as a caller would name it


class _TextPart(Struct, tag="text"):
    text: str


class _InputTextPart(_TextPart, tag="input_text"):
    pass


class _OutputTextPart(_TextPart, tag="output_text"):
    pass


class _ThinkingPart(Struct, tag="thinking"):
    text: str = msgspec.field(name="thinking")


class _ToolReferencePart(Struct, tag="tool_reference"):
    text: str = msgspec.field(name="name")


class _RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class _Url(Struct):
    url: str


class _ImagePart(Struct, tag="image_url"):
    image_url: _Url | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class _InputImagePart(_ImagePart, tag="input_image"):
    pass


_Part = (
    str
    | _TextPart
    | _InputTextPart
    | _OutputTextPart
    | _ThinkingPart
    | _ToolReferencePart
    | _RefusalPart
    | _ImagePart
    | _InputImagePart
)


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None  # OpenAI's older form of one call
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    audio: None = None

    def __post_init__(self) -> None:
        """A misspelt key would otherwise be answered as an empty message."""
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ValueError(f"a {self.role} message needs `content`")


_Messages = Annotated[list[_Message], msgspec.Meta(min_length=1)]


def read_messages(
    given: Any, max_tokens: int, max_chars: int, knows_tools: bool
) -> tuple[list[Message], list[ImagePart]]:
    """Each has its text as `content`. Arguments stay as they were sent."""
    try:
        checked = msgspec.convert(given, _Messages)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(f"messages: {error}") from None
    messages = [_plain(*pair, knows_tools) for pair in zip(given, checked, strict=True)]
    chars = sum(len(message["content"]) for message in messages)
    chars += sum(len(function["arguments"]) for function in functions(messages))
    if chars > max_chars:
        raise too_long(f"{chars} characters", max_tokens)
    images = [
        ImagePart(part.url, f"messages[{i}].content[{j}]")
        for i, message in enumerate(checked)
        if isinstance(message.content, list)
        for j, part in enumerate(message.content)
        if isinstance(part, _ImagePart)
    ]
    return messages, images


def too_long(amount: str, max_tokens: int) -> ContextLengthError:
    return ContextLengthError(
        f"messages: This model's maximum context length is {max_tokens} tokens. "
        f"{amount} cannot fit it"
    )


def in_parts(message: Message, always: bool) -> Message:
    """With its content as a processor's template reads it, if it has images or `always`."""
    content = message.get("content")
    if not isinstance(content, str) or not (always or _IMAGE in content):
        return message
    parts = [
        {"type": "image"} if piece == _IMAGE else {"type": "text", "text": piece}
        for piece in _MARKS.split(content)
        if piece
    ]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def has_image(message: Message) -> bool:
    return _IMAGE in message["content"]


def joined(*contents: str) -> str:
    return "\n\n".join(filter(None, contents))


def functions(messages: list[Message]) -> list[dict[str, Any]]:
    """The name and arguments of each past call."""
    return [call["function"] for message in messages for call in message.get("tool_calls", ())]


def parse_arguments(arguments: str | dict[str, Any]) -> Any:
    """Most templates want an object. What would not print as the same value stays text."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments, strict=False, parse_float=_exact, object_pairs_hook=_unique)
        if "\\u" in arguments:  # Half a surrogate pair cannot be tokenised.
            json.dumps(parsed, ensure_ascii=False).encode()
    except (ValueError, ArithmeticError, RecursionError):
        return arguments
    return parsed


def call_as_text(name: str, arguments: Any) -> str:
    return f"{name}({arguments})"


def _plain(given: Any, message: _Message, knows_tools: bool) -> Message:
    # Templates ask whether a key is there, so the empty ones go. Few know those two.
    plain = {
        key: value
        for key, value in given.items()
        if key not in ("refusal", "function_call") and value not in (None, [], ())
    }
    if thought := message.reasoning_content or message.reasoning or message.thinking:
        plain |= dict.fromkeys(THOUGHT_KEYS, thought)
    if isinstance(message.content, list):
        texts = list(map(_text, message.content))
    else:
        texts = [message.content] if message.content else []
    if message.refusal:
        texts.append(message.refusal)
    calls = message.tool_calls or []
    if (old_call := message.function_call) and knows_tools:
        calls = [*calls, _Call(old_call)]
    elif old_call:
        texts.append(call_as_text(old_call.name, old_call.arguments or ""))
    if calls:
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    role = "tool" if message.role == "function" else message.role
    return plain | {"role": role, "content": (_EDGE if _IMAGE in texts else "\n").join(texts)}


def _text(part: _Part) -> str:
    if isinstance(part, _ImagePart):
        return _IMAGE
    return part if isinstance(part, str) else part.text


def _plain_call(call: _Call) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments or "{}"}
    return {"id": call.id or "", "type": "function", "function": function}


def _exact(digits: str) -> float:
    number = float(digits)
    if Decimal(repr(number)) != Decimal(digits):
        raise ValueError("a float cannot hold it")
    return number


def _unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    if len(unique) < len(members):
        raise ValueError("a key is repeated")
    return unique
