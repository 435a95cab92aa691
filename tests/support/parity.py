"""Asks a server, and finds where Hocket's reply differs from vLLM's."""

import json
import urllib.error
import urllib.request

import pytest
from urllib3 import encode_multipart_formdata

# Each server makes up its own, so only their types are compared.
_OWN = {
    *("id", "item_id", "call_id", "created", "created_at", "system_fingerprint", "owned_by"),
    *("root", "version", "sequence_number", "cached_tokens"),
}
# vLLM's users read these even when they are null.
_READ_WHEN_NULL = {"stop_reason", "finish_reason", "logprobs", "token_strs"}
_READ_WHEN_NULL_IF_WHOLE = {"token_ids", "prompt_token_ids", "prompt_logprobs", "reasoning"}
# In a stream, each event has a piece of these.
_PIECES = {"text", "content", "arguments", "reasoning", "delta", "partial_json"}


def ask(url, path, body):
    """The status, and the reply or the list of its events. Without a body it is a GET."""
    if body and "file" in body:
        data, kind = encode_multipart_formdata(body | {"file": ("speech.ogg", body["file"])})
    else:
        data, kind = body and json.dumps(body).encode(), "application/json"
    request = urllib.request.Request(url + path, data, {"Content-Type": kind})
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        text = response.read().decode()
    if response.headers.get_content_type() == "application/json":
        return response.status, json.loads(text)
    if response.headers.get_content_type() != "text/event-stream":
        return response.status, text or {}
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return response.status, [json.loads(line) for line in lines if line != "[DONE]"]


def differences(theirs, ours):
    """Of two replies: vLLM's value and Hocket's, by a path that leaves out places in lists."""
    if isinstance(theirs, list):
        join = _joined_by_type if "type" in theirs[0] else _joined_by_choice
        return dict(_differences(join(theirs), join(ours), "", _READ_WHEN_NULL))
    return dict(_differences(theirs, ours, "", _READ_WHEN_NULL | _READ_WHEN_NULL_IF_WHOLE))


def _differences(theirs, ours, path, read_when_null):
    if type(theirs) is not type(ours) and {type(theirs), type(ours)} != {int, float}:
        yield path, (theirs, ours)
    elif isinstance(theirs, dict):
        for key, value in theirs.items():
            place = f"{path}.{key}".lstrip(".")
            if value is None and key not in read_when_null:
                continue
            if key not in ours:
                yield place, (value, "missing")
            elif key not in _OWN or type(value) is not type(ours[key]):
                yield from _differences(value, ours[key], place, read_when_null)
    elif isinstance(theirs, list) and len(theirs) == len(ours):
        for pair in zip(theirs, ours, strict=True):
            yield from _differences(*pair, path, read_when_null)
    elif ours != (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs):
        yield path, (theirs, ours)


def _joined_by_choice(events):
    """A stream as one value, whichever way its server cut the text into events."""
    whole = {}
    choices = {}
    for event in events:
        head = {key: value for key, value in event.items() if key != "choices"}
        for choice in event["choices"]:
            own = choice | {"usage": head.pop("usage", None)}
            index = choice.get("index", 0)
            choices[index] = _join(choices.get(index), own)
        whole = _join(whole, head)
    return whole | {"choices": [choices[index] for index in sorted(choices)]}


def _joined_by_type(events):
    by_type = {}
    for event in events:
        by_type[event["type"]] = _join(by_type.get(event["type"]), event)
    return by_type | {"order": " ".join(by_type)}


def _join(before, later, key=None):
    if before is None or later is None:
        return later if before is None else before
    if isinstance(before, dict):
        return before | {name: _join(before.get(name), later[name], name) for name in later}
    if key == "tool_calls":
        calls = {call["index"]: call for call in before}
        for call in later:
            calls[call["index"]] = _join(calls.get(call["index"]), call)
        return list(calls.values())
    if key in _PIECES or (isinstance(before, list) and key != "prompt_token_ids"):
        return before + later
    return later
