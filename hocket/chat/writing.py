"""Writes calls in a format, for a prompt whose template would not."""

import json
from typing import Any

from hocket.chat.formats import ARGUMENTS, CallFormat, JsonCall, Literals, Tags
from hocket.chat.phrases import ID, INDEX, KEY, NAME
from hocket.runtime.errors import InvalidRequestError


def write_calls(calls: CallFormat, functions: list[dict[str, Any]]) -> str:
    """Each function has a `name`, and `arguments` that are text only if they are no JSON."""
    texts = []
    for index, function in enumerate(functions):
        opener = calls.next_opener if index else calls.opener
        layout = calls.body.layout if isinstance(calls.body, JsonCall) else ARGUMENTS
        frame = opener + layout + calls.call_end
        for slot, text in (ID, f"{index:09}"), (INDEX, str(index)), (NAME, function["name"]):
            frame = frame.replace(slot, text)
        texts.append(frame.replace(ARGUMENTS, _arguments(calls, function["arguments"])))
    return "".join(texts) + calls.closer


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"messages: {error}") from None


def _arguments(calls: CallFormat, arguments: Any) -> str:
    body = calls.body
    if isinstance(arguments, dict) and isinstance(body, Tags):
        return body.separator.join(_tagged(body, *pair) for pair in arguments.items())
    if isinstance(arguments, dict) and isinstance(body, Literals):
        pairs = (f"{key}{body.equals}{_literal(body, value)}" for key, value in arguments.items())
        return body.opener + body.separator.join(pairs) + body.closer
    return arguments if isinstance(arguments, str) else as_json(arguments)


def _tagged(tags: Tags, key: str, value: Any) -> str:
    if isinstance(value, str):
        return tags.opener.replace(KEY, key) + value + tags.closer
    return (tags.other_opener or tags.opener).replace(KEY, key) + as_json(value) + tags.closer


def _literal(literals: Literals, value: Any) -> str:
    if literals.has_tag_quotes:
        return literals.quote + value + literals.quote if isinstance(value, str) else as_json(value)
    return as_json(value) if isinstance(value, str) else repr(value)
