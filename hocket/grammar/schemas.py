"""Mends or refuses the parts of a JSON schema that llguidance would get wrong."""

import re
from collections.abc import Iterator
from typing import Any

_EXACT = 2**53 - 1  # llguidance reads numbers as doubles
_DATA = {"const", "default", "enum", "examples"}
_BY_NAME = {"$defs", "definitions", "patternProperties", "properties"}
_NEGATED = re.compile(r"(\\.)|\[\^\]?")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Given free white space, a model can write it until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def tighten(schema: dict[str, Any]) -> None:
    """In place. Raises `ValueError` for what cannot be enforced."""
    _tighten(schema)
    schema["x-guidance"] = _LAYOUT  # A schema's own options could let invalid output through.


def _tighten(schema: Any) -> None:
    if isinstance(schema, list):
        for part in schema:
            _tighten(part)
    if not isinstance(schema, dict):
        return
    if any(abs(number) > _EXACT for number in _integers([schema.get("const"), schema.get("enum")])):
        raise ValueError("integers in const and enum must be below 2**53")
    for name, sign in _BOUNDS.items():  # Such as the whole range of an int64.
        if isinstance(schema.get(name), int | float) and schema[name] * sign > _EXACT:
            schema[name] = sign * _EXACT
    if isinstance(schema.get("pattern"), str):
        # A class with every control character gets an escaped quote and backslash thrown in.
        schema["pattern"] = _NEGATED.sub(lambda m: m[1] or m[0] + r"\x00-\x00", schema["pattern"])
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        # A key of the model's own may repeat another, or spell a declared one with other escapes.
        if schema.get("minProperties", 0) > max(1, len(schema.get("required", ()))):
            raise ValueError("minProperties above 1 needs additionalProperties to be false")
        if any(letter < " " for name in schema.get("properties", ()) for letter in name):
            raise ValueError("a property's name has a control character")
    for name, part in schema.items():
        if name not in _DATA:
            _tighten([*part.values()] if name in _BY_NAME and isinstance(part, dict) else part)


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _integers(part)
