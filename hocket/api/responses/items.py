"""Reads the items of a response's `input` into a conversation."""

from typing import Any, Literal

from msgspec import Struct

from hocket.api.conversation import Conversation, Part, read_typed, refusal
from hocket.api.responses.tools import CUSTOM_ARGUMENT, flat_name

STATELESS = "the server stores nothing, so send the whole conversation as input"
_UNFINISHED = ("in_progress", "incomplete")


class _Text(Struct):
    text: str


class _Refusal(Struct):
    refusal: str


class _Image(Struct):
    image_url: str | None = None
    file_id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]
    tool_calls: Any = None  # a chat's, which must not be dropped


class _Reasoning(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(Struct):
    call_id: str
    output: str | list[Any]


_PARTS: dict[str, type | str] = {
    "input_text": _Text,
    "output_text": _Text,
    "text": _Text,
    "refusal": _Refusal,
    "input_image": _Image,
    "input_file": "send the file's text, or its pages as images",
}
_ITEMS: dict[str, type | str] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
    "item_reference": STATELESS,
    "compaction": STATELESS,
}


def read_input(given: str | list[Any], conversation: Conversation) -> None:
    if isinstance(given, str):
        conversation.say("user", [Part("input", given)], "input")
        return
    for index, each in enumerate(given):
        place = f"input[{index}]"
        is_reference = isinstance(each, dict) and each.keys() - {"type"} == {"id"}
        item = read_typed(each, _ITEMS, place, "item_reference" if is_reference else "message")
        match item:
            case _Message() if item.tool_calls:
                raise refusal(place, "tool_calls is not supported: send each as a function_call")
            case _Message():
                conversation.say(item.role, _parts(item.content, f"{place}.content"), place)
            case _Reasoning():
                for part in item.content or item.summary or ():
                    conversation.think(part.text, place)
            case _FunctionCall():
                name = flat_name(item.namespace, item.name)
                conversation.call(item.call_id, name, item.arguments, place)
            case _CustomCall():
                name = flat_name(item.namespace, item.name)
                conversation.call(item.call_id, name, {CUSTOM_ARGUMENT: item.input}, place)
            case _Output():
                conversation.result(item.call_id, _parts(item.output, f"{place}.output"), place)


def ends_unfinished(given: str | list[Any]) -> bool:
    """Of an input that has been read."""
    return isinstance(given, list) and bool(given) and given[-1].get("status") in _UNFINISHED


def _parts(content: str | list[Any], place: str) -> list[Part]:
    if isinstance(content, str):
        return [Part(place, content)]
    return [_part(each, f"{place}[{index}]") for index, each in enumerate(content)]


def _part(given: Any, place: str) -> Part:
    part = read_typed(given, _PARTS, place)
    if isinstance(part, _Text):
        return Part(place, part.text)
    if isinstance(part, _Refusal):
        return Part(place, part.refusal)
    if part.file_id is not None:
        raise refusal(place, "file_id is not supported: the server stores nothing; use image_url")
    if part.image_url is None:
        raise refusal(place, "an input_image needs `image_url`")
    return Part(place, image_url=part.image_url)
