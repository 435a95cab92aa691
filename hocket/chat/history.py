"""Past calls and their results, in the shape that a template has been proved to take."""

import hashlib
import re
from collections import defaultdict, deque
from typing import Any

from hocket.chat.messages import Message, parse_arguments
from hocket.chat.proof import Proof
from hocket.chat.writing import as_json

_NINE = re.compile("[A-Za-z0-9]{9}")


def shape_past_calls(messages: list[Message], proof: Proof) -> list[Message]:
    """It changes the messages. A result gets its call's name, and follows its call's id."""
    unanswered: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
    answers: dict[int, Message] = {}  # by the identity of its call
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered.clear()
        for call in message.get("tool_calls", ()):
            unanswered[call["id"]].append(call)
            call["id"] = _call_id(call, count, proof)
            count += 1
            function = call["function"]
            arguments = function["arguments"]
            if not proof.wants_text:
                function["arguments"] = parse_arguments(arguments)
            elif not isinstance(arguments, str):
                function["arguments"] = as_json(arguments)
        if message["role"] == "tool" and (waiting := unanswered[message.get("tool_call_id", "")]):
            call = waiting.popleft()
            answers[id(call)] = message
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
    return messages if proof.parallel else _one_call_a_turn(messages, answers)


def _call_id(call: dict[str, Any], index: int, proof: Proof) -> str:
    given: str = call["id"]
    if proof.ids == "named":
        return f"functions.{call['function']['name']}:{index}"
    if proof.ids == "nine" and not _NINE.fullmatch(given):
        return hashlib.blake2b(f"{index} {given}".encode(errors="replace")).hexdigest()[:9]
    return given


def _one_call_a_turn(messages: list[Message], answers: dict[int, Message]) -> list[Message]:
    shaped: list[Message] = []
    moved = set()
    for message in messages:
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            shaped += [] if id(message) in moved else [message]
            continue
        for index, call in enumerate(calls):
            rest = {"role": "assistant", "content": ""} if index else message
            shaped.append(rest | {"tool_calls": [call]})
            if answer := answers.get(id(call)):
                shaped.append(answer)
                moved.add(id(answer))
    return shaped
