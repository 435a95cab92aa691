"""Reads the fields that hold a reply to a form: `response_format`, and vLLM's older `guided_*`."""

from typing import Any, Literal

import msgspec

from hocket.api.body import Fields, Json
from hocket.params import GRAMMAR_FIELDS, SamplingParams
from hocket.runtime.errors import InvalidRequestError

_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _Schema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


def read_constraint(fields: Fields, params: SamplingParams) -> dict[str, str]:
    """Adds it to `params`. Returns the body's name for it, by the engine's."""
    given = {
        name: {kind: value}
        for name, kind in _GUIDED.items()
        if (value := fields.take(name, Any)) is not None
    }
    if constraint := _read_response_format(fields):
        given["response_format"] = constraint
    whitespace = fields.take("guided_whitespace_pattern", str)
    if not given:
        if whitespace is not None:
            raise InvalidRequestError(
                "guided_whitespace_pattern: needs guided_json or response_format"
            )
        return {}

    name, *others = [*given, *(own for own in GRAMMAR_FIELDS if getattr(params, own) is not None)]
    if others:
        raise InvalidRequestError(f"{name}: cannot be combined with {others[0]}")
    constraint = given[name]
    if whitespace is not None:
        constraint["whitespace_pattern"] = whitespace
    if constraint.keys() == {"json"}:
        params.json_schema = constraint["json"]
        return {"json_schema": name}
    params.structured_outputs = constraint
    return {"structured_outputs": name}


def _read_response_format(fields: Fields) -> Json | None:
    """As `structured_outputs` would have it."""
    as_sent = fields.peek("response_format")
    response_format = fields.take("response_format", _ResponseFormat)
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "structural_tag":
        return {"structural_tag": msgspec.json.encode(as_sent).decode()}
    if response_format.schema is not None and response_format.json_schema is None:
        return {"json": response_format.schema}
    if response_format.type == "json_object":
        return {"json": {"type": "object"}}
    if response_format.json_schema is None:
        raise InvalidRequestError("response_format: json_schema is required")
    return {"json": response_format.json_schema.schema}
