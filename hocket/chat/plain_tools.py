"""Tools, calls and results as the plain text of messages, for a template with no place for them."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from hocket.chat.messages import Message, functions, joined
from hocket.runtime.errors import InvalidRequestError

WriteCalls = Callable[[list[dict[str, Any]]], str]  # of names and arguments

_EXAMPLE = {"name": "tool_name", "arguments": {"argument_name": "value"}}


def with_tools_listed(
    messages: list[Message], tools: list[dict[str, Any]], write: WriteCalls
) -> list[Message]:
    """They go before the first user's text: not every template shows a system message."""
    try:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"tools: {error}") from None
    offer = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{write([_EXAMPLE])}"
    at = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    first = messages[at] | {"content": joined(offer, messages[at]["content"])}
    return [*messages[:at], first, *messages[at + 1 :]]


def with_calls_as_text(
    messages: list[Message], write: WriteCalls, keeps_results: bool
) -> list[Message]:
    """Results are the user's, in one turn with the text beside them, so that roles alternate."""
    if keeps_results:
        return [_without_calls(message, write) for message in messages]
    shaped = []
    for is_users, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if is_users and any(message["role"] == "tool" for message in run):
            shaped.append({"role": "user", "content": joined(*map(_users_text, run))})
        else:
            shaped += [_without_calls(message, write) for message in run]
    return shaped


def _users_text(message: Message) -> str:
    if message["role"] == "user":
        return str(message["content"])
    return f"Result of {message.get('name', 'the tool')}:\n{message['content']}"


def _without_calls(message: Message, write: WriteCalls) -> Message:
    if "tool_calls" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": joined(message["content"], write(functions([message])))}
