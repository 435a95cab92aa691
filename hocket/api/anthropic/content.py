"""Reads the blocks of Anthropic's `system` and `messages` into a conversation."""

from typing import Any, Literal

from msgspec import Struct

from hocket.api.conversation import Conversation, Part, read_typed, refusal

# Claude Code opens with a block that is meant for Anthropic's accounts. It differs with each
# request, so no prefix would ever be found in the cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
_NO_FILES = "the server stores nothing, so send the content itself"
_NO_PDF = "send a PDF's text, or its pages as images"


class Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Any]
    tool_calls: Any = None  # a chat's, which must not be dropped


class _Text(Struct):
    text: str


class _Image(Struct):
    source: Any


class _Document(Struct):
    source: Any
    title: str | None = None
    context: str | None = None
    citations: dict[str, Any] | None = None


class _SearchResult(Struct):
    title: str
    source: str
    content: list[_Text]
    citations: dict[str, Any] | None = None


class _ToolReference(Struct):
    tool_name: str


class _Thinking(Struct):
    thinking: str


class _Redacted(Struct):
    """Only its maker can read it."""


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Any] | None = None
    is_error: bool | None = None


class _Base64(Struct):
    media_type: str
    data: str


class _Url(Struct):
    url: str


class _PlainText(Struct):
    data: str


class _Content(Struct):
    content: str | list[Any]


_Kinds = dict[str, type | str]
_IMAGE_SOURCES: _Kinds = {"base64": _Base64, "url": _Url, "file": _NO_FILES}
_DOCUMENT_SOURCES: _Kinds = {
    "text": _PlainText,
    "content": _Content,
    "base64": _NO_PDF,
    "url": _NO_PDF,
    "file": _NO_FILES,
}
_PLAIN: _Kinds = {"text": _Text, "image": _Image}
_SHOWN = _PLAIN | {"document": _Document, "search_result": _SearchResult}
_IN_RESULTS = _SHOWN | {"tool_reference": _ToolReference}
_BY_ROLE: dict[str, _Kinds] = {
    "system": {"text": _Text},
    "user": _SHOWN | {"tool_result": _ToolResult},
    "assistant": {
        "text": _Text,
        "thinking": _Thinking,
        "redacted_thinking": _Redacted,
        "tool_use": _ToolUse,
    },
}


def read_system(content: str | list[Any], place: str, conversation: Conversation) -> None:
    parts = _parts(content, _BY_ROLE["system"], place)
    if parts and parts[0].text.startswith(_BILLING_BLOCK):
        parts[0] = Part(parts[0].place, parts[0].text.partition("\n")[2])
    if parts := [part for part in parts if part.text]:
        conversation.say("system", parts, place, joins=True)


def read_message(message: Message, place: str, conversation: Conversation) -> None:
    """As at Anthropic, messages of one role in a row make one turn."""
    if message.tool_calls:
        raise refusal(place, "tool_calls is not supported: send each as a tool_use block")
    if message.role == "system":
        read_system(message.content, f"{place}.content", conversation)
        return
    if not message.content and message.role == "user" and isinstance(message.content, list):
        raise refusal(place, "content is an empty list")
    said: list[Part] = []  # A call's results must follow it, so these come after them.
    for block, within in _blocks(message.content, _BY_ROLE[message.role], f"{place}.content"):
        match block:
            case _Thinking():
                conversation.think(block.thinking, place)
            case _ToolUse():
                conversation.call(block.id, block.name, block.input, place)
            case _ToolResult():
                conversation.result(block.tool_use_id, _result(block, within), place)
            case _Redacted():
                pass
            case _:
                said += _shown(block, within)
    if said:
        conversation.say(message.role, said, place, joins=True)


def _blocks(content: str | list[Any], kinds: _Kinds, place: str) -> list[tuple[Any, str]]:
    if isinstance(content, str):
        return [(_Text(content), place)]
    places = [f"{place}[{index}]" for index in range(len(content))]
    return [(read_typed(each, kinds, at), at) for each, at in zip(content, places, strict=True)]


def _parts(content: str | list[Any], kinds: _Kinds, place: str) -> list[Part]:
    return [part for block, at in _blocks(content, kinds, place) for part in _shown(block, at)]


def _result(block: _ToolResult, place: str) -> list[Part]:
    parts = _parts(block.content or "", _IN_RESULTS, f"{place}.content")
    return [Part(place, "Error:"), *parts] if block.is_error else parts


def _shown(block: Any, place: str) -> list[Part]:
    if isinstance(block, _Text):
        return [Part(place, block.text)]
    if isinstance(block, _ToolReference):
        return [Part(place, block.tool_name)]
    if isinstance(block, _Image):
        source = read_typed(block.source, _IMAGE_SOURCES, f"{place}.source")
        if isinstance(source, _Url):
            return [Part(place, image_url=source.url)]
        return [Part(place, image_url=f"data:{source.media_type};base64,{source.data}")]
    if (block.citations or {}).get("enabled"):
        raise refusal(place, "citations are not supported")
    if isinstance(block, _SearchResult):
        texts = [block.title, block.source, *(each.text for each in block.content)]
        return [Part(place, text) for text in texts]
    source = read_typed(block.source, _DOCUMENT_SOURCES, f"{place}.source")
    content = source.data if isinstance(source, _PlainText) else source.content
    headings = [Part(place, text) for text in (block.title, block.context) if text]
    return headings + _parts(content, _PLAIN, f"{place}.source.content")
