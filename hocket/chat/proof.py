"""Finds how a model writes a call: by parsing back its template's own rendering of a known one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hocket.chat.messages import Message
from hocket.chat.replies import ReplyForm, ReplyParser
from hocket.chat.tools import ARGUMENT_KEYS, END_THINK, FORMATS, THINK, CallFormat
from hocket.runtime.errors import InvalidRequestError

Render = Callable[[list[Message], list[dict[str, Any]]], str]  # messages and tools, to text

_QUESTION = "Which way is the harbour?"
_ANSWER = "The harbour is due north."
_NAME = "find_way"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where to."},
        "stops": {"type": "integer", "description": "How many."},
    },
    "required": ["place", "stops"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "Finds a way.", "parameters": _PARAMETERS},
}
_ARGUMENTS = [{"place": "harbour", "stops": 1}, {"place": "market", "stops": 2}]
_EMPTY_THOUGHT = re.compile(rf"({THINK}\s*)?{END_THINK}")
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


@dataclass(frozen=True)
class Proof:
    format: CallFormat
    parallel: bool  # a message may have several calls
    wants_text: bool  # the template takes arguments as JSON text, not as an object


def prove(render: Render) -> Proof | None:
    for wants_text in False, True:
        if found := _format_of(render, _ARGUMENTS[:1], wants_text):
            parallel = _format_of(render, _ARGUMENTS, wants_text) == found
            return Proof(found, parallel, wants_text)
    return None


def _format_of(render: Render, arguments: list[Any], wants_text: bool) -> CallFormat | None:
    """A turn of plain text shows what the template puts around whatever the model writes."""
    calls = [
        {
            "id": f"call0000{index}",  # Some templates insist on nine letters and digits.
            "type": "function",
            "function": {"name": _NAME, "arguments": json.dumps(own) if wants_text else own},
        }
        for index, own in enumerate(arguments)
    ]
    try:
        before, _, after = _turn(render, {"content": _ANSWER}).partition(_ANSWER)
        turn = _turn(render, {"content": "", "tool_calls": calls})
    except InvalidRequestError:
        return None
    if not turn.startswith(before := before.rstrip()):
        return None
    reply = turn.removeprefix(before)
    for known in FORMATS:
        parser = ReplyParser(ReplyForm(calls=known, names=frozenset([_NAME])))
        piece = parser.push(reply, last=True)
        try:
            parsed = [(call.name, json.loads(call.arguments)) for call in piece.calls]
        except ValueError:
            continue
        if parsed == [(_NAME, own) for own in arguments] and _same_ending(piece.answer, after):
            keys = (key for key in ARGUMENT_KEYS if f'"{key}"' in reply)
            return replace(known, key=next(keys, known.key))
    return None


def _turn(render: Render, reply: Message) -> str:
    """All that follows the question."""
    messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", **reply}]
    return _EMPTY_THOUGHT.sub("", render(messages, [_TOOL]).rpartition(_QUESTION)[2])


def _same_ending(ours: str, theirs: str) -> bool:
    """A call may end its turn with a token of its own, as Llama's `<|eom_id|>` is."""
    return _SPECIAL_TOKEN.sub("<>", ours).split() == _SPECIAL_TOKEN.sub("<>", theirs).split()
