"""Many templates skip a message that they have no place for. It is then put where they do show it.

What a template does with an ordinary chat, such as stripping a past thought, is its own choice.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from hocket.chat.messages import Message, call_as_text, functions
from hocket.chat.reshaping import (
    INSTRUCTING,
    has_unusual_instructions,
    one_system_message,
    shapes,
    text_before_calls,
)
from hocket.runtime.errors import InvalidRequestError

Render = Callable[[list[Message]], str]

_TAG = "7301958246{}0"  # digits, which no filter of a template changes
_TAGS = re.compile(_TAG.format(r"\d{8}"))


def all_shown(messages: list[Message], render: Render) -> list[Message]:
    """The messages in a shape of which the template leaves out no instruction, call or result."""
    refusals = []
    for shape in shapes(messages):
        try:
            return _with_omissions_mended(shape, render)
        except InvalidRequestError as refusal:
            refusals.append(refusal)
    raise refusals[0]  # The others are about messages that nobody sent.


def _with_omissions_mended(messages: list[Message], render: Render) -> list[Message]:
    left_out = _left_out(messages, render)
    if not left_out:
        return messages
    reshaped = [
        part
        for index, message in enumerate(messages)
        for part in _reshaped(message, left_out.get(index))
    ]
    if any(messages[index]["role"] in INSTRUCTING for index in left_out):
        reshaped = one_system_message(reshaped)
    with suppress(InvalidRequestError):  # Its words would be about messages that nobody sent.
        if not _left_out(reshaped, render):
            return reshaped
    index = min(left_out)
    raise InvalidRequestError(
        f"messages: the model's chat template would leave out the {left_out[index]} of this "
        f"{messages[index]['role']} message (in messages[{index}])"
    )


def _reshaped(message: Message, left_out: str | None) -> list[Message]:
    if left_out is None:
        return [message]
    if message["role"] == "tool":
        return [{"role": "user", "content": message["content"]}]
    if "tool_calls" not in message:
        return [message]
    if left_out == "text":  # Llama's and Hermes' templates show a message's text or its calls.
        return text_before_calls(message)
    no_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    calls = [call_as_text(**function) for function in functions([message])]
    return [no_calls | {"content": "\n".join(filter(None, [message["content"], *calls]))}]


def _left_out(messages: list[Message], render: Render) -> dict[int, str]:
    """By index. Each text and call in doubt gets a tag, which is looked for in the prompt."""
    owners: dict[str, tuple[int, str]] = {}

    def tag(text: str, index: int, what: str) -> str:
        new = _TAG.format(f"{len(owners):08}")
        owners[new] = (index, what)
        return text + new

    in_doubt = {"tool"}
    if has_unusual_instructions(messages):
        in_doubt.update(INSTRUCTING)
    tagged = [dict(message) for message in messages]
    for index, message in enumerate(tagged):
        if (message["role"] in in_doubt or "tool_calls" in message) and message["content"].strip():
            message["content"] = tag(message["content"], index, "text")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": dict(call["function"])} for call in message["tool_calls"]
            ]
            for call in message["tool_calls"]:
                name = call["function"]["name"]
                call["function"]["name"] = tagged_name = tag(name, index, "calls")
                # Kimi's templates show a name only as a part of its id.
                call["id"] = call["id"].replace(f".{name}:", f".{tagged_name}:")
    if not owners:
        return {}
    shown = set(_TAGS.findall(render(tagged)))
    return dict(owner for known, owner in owners.items() if known not in shown)
