"""Makes a chat's messages of another API's items, and remembers where each one was sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from hocket.api.body import Json
from hocket.runtime.errors import InvalidRequestError

_SHOWN_CHARS = 64


class Part(NamedTuple):
    place: str  # in the body, as in `input[2].content[0]`
    text: str = ""
    image_url: str | None = None


@dataclass
class _Turn:
    role: str
    place: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None  # of the call that it answers


class Conversation:
    """The assistant's items in a row make one message, since templates expect that."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._result_images: list[Part] = []

    @property
    def ends_with_assistant(self) -> bool:
        """With a message that could go on, which one with calls cannot."""
        return (
            bool(self._turns) and self._turns[-1].role == "assistant" and not self._turns[-1].calls
        )

    def say(self, role: str, parts: list[Part], place: str, joins: bool = False) -> None:
        """If it `joins`, it goes on from a last message of the same role."""
        self._turn(role, place, joins or role == "assistant").parts += parts

    def think(self, text: str, place: str) -> None:
        if text:
            self._turn("assistant", place, joins=True).thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | Json, place: str) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._turn("assistant", place, joins=True).calls.append(call)

    def result(self, call_id: str, parts: list[Part], place: str) -> None:
        """Few templates show a tool's images, so the user sends them after the last result."""
        texts = [part for part in parts if part.image_url is None]
        self._turns.append(_Turn("tool", place, texts, call_id=call_id))
        self._result_images += [part for part in parts if part.image_url is not None]

    def finish(self) -> tuple[list[Json], dict[str, str]]:
        """The messages, and each one's place in the body by its place among them."""
        self._send_result_images()
        places = {}
        for index, turn in enumerate(self._turns):
            places[f"messages[{index}]"] = turn.place
            for within, part in enumerate(turn.parts):
                places[f"messages[{index}].content[{within}]"] = part.place
        return list(map(_message, self._turns)), places

    def _turn(self, role: str, place: str, joins: bool) -> _Turn:
        self._send_result_images()
        if not (joins and self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role, place))
        return self._turns[-1]

    def _send_result_images(self) -> None:
        if images := self._result_images:
            self._turns.append(_Turn("user", images[0].place, images))
            self._result_images = []


def _message(turn: _Turn) -> Json:
    message: Json = {"role": turn.role, "content": list(map(_part, turn.parts)) or ""}
    if turn.thoughts:
        message["reasoning"] = "\n".join(turn.thoughts)
    if turn.calls:
        message["tool_calls"] = turn.calls
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    return message


def _part(part: Part) -> Json:
    if part.image_url is None:
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.image_url}}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    """As a chat's `tools` has it."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function}


def refusal(place: str, reason: object) -> InvalidRequestError:
    name = place.partition("[")[0].partition(".")[0]
    return InvalidRequestError(f"{name}: {reason}" + (f" (in {place})" if place != name else ""))


def read_typed(
    given: Any, kinds: Mapping[str, type | str], place: str, default: str | None = None
) -> Any:
    """An object as the struct that its `type` names. A text in `kinds` is a reason to refuse it."""
    if not isinstance(given, dict):
        raise refusal(place, f"Expected `object`, got `{type(given).__name__}`")
    name = given.get("type") or default
    kind = kinds.get(name) if isinstance(name, str) else None
    if isinstance(kind, str):
        raise refusal(place, f"{name} is not supported: {kind}")
    if kind is None:
        known = ", ".join(each for each in kinds if not isinstance(kinds[each], str))
        raise refusal(place, f"type {repr(name)[:_SHOWN_CHARS]} is not supported, only {known}")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise refusal(place, error) from None
