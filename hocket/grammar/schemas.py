"""Mends or refuses the parts of a JSON schema that llguidance would get wrong.

Every change narrows: what fits the new schema fits the given one.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

from hocket.grammar.numbers import NUMBER_KEYWORDS, Spelled, mend_numbers
from hocket.grammar.strings import FORMATS, LONGEST_HOSTNAME, Pattern, has_rare_control

Schema = dict[str, Any]

_DATA = {"const", "default", "enum", "examples"}
_BY_NAME = {"$defs", "definitions", "patternProperties", "properties"}
_MENDED = NUMBER_KEYWORDS | {
    *("additionalItems", "format", "minProperties", "pattern"),
    *("patternProperties", "properties", "required", "uniqueItems"),
}
_MOST_LISTED = 8192
# With `\u`, a key of the model's own could spell a declared one, and escape that one's schema.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


@dataclass(frozen=True)
class Layout:
    # Given free white space, a model can write it until its tokens run out.
    space: str = " ?"  # the regex for what follows a comma or a colon
    closed: bool = False  # Objects that declare keys get no others, unless they say so.


USUAL_LAYOUT = Layout()


def write_schema(schema: Schema, layout: Layout) -> str:
    """The JSON for llguidance. It changes `schema`, and raises `ValueError` to refuse it."""
    parts = [part for part in _subschemas(schema) if not part.keys().isdisjoint(_MENDED)]
    for part in parts if layout.closed else ():
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)
    needs_escapes = any(_names_control(part) for part in parts)
    listed_numbers = 0
    for part in parts:
        if (listed := mend_numbers(part)) is not None:
            listed_numbers += len(listed)
            if listed_numbers > _MOST_LISTED:
                raise ValueError("too many numbers have a very large or very small multipleOf")
            others = {"type": ["null", "boolean", "string", "array", "object"]}
            _require(part, {"anyOf": [{"enum": listed}, others]})
        _mend_string(part)
        _mend_array(part)
        _mend_object(part, needs_escapes)
    # A schema's own options could let invalid output through.
    schema["x-guidance"] = {
        "whitespace_flexible": False,
        "item_separator": "," + layout.space,
        "key_separator": ":" + layout.space,
        **({} if needs_escapes else _SHORT_ESCAPES),
    }
    json.dumps(schema, allow_nan=False)  # This refuses NaN, for which msgspec would write null.
    return msgspec.json.encode(schema, enc_hook=_digits).decode()


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Each one once. An unknown keyword may hold schemas too, which a `$ref` leads to."""
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        waiting.append(_target(root, part.get("$ref")))
        for name, value in part.items():
            if name in _BY_NAME and isinstance(value, dict):
                waiting += value.values()
            elif name not in _DATA:
                waiting.append(value)


def _target(root: Schema, reference: Any) -> Schema | None:
    """A pointer may lead to a schema whose name is a keyword, as in `#/models/default`."""
    if isinstance(reference, str) and reference.startswith("#/"):
        with suppress(LookupError, TypeError, ValueError):
            found: Any = root
            for step in unquote(reference).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
            return found if isinstance(found, dict) else None
    return None


def _names_control(schema: Schema) -> bool:
    """Whether it asks for a character that only a `\\u` escape can write."""
    names = [*_field(schema, "properties", dict), *_field(schema, "required", list)]
    patterns = [_field(schema, "pattern", str), *_field(schema, "patternProperties", dict)]
    texts = _texts([names, schema.get("const"), schema.get("enum")])
    return any(map(has_rare_control, texts)) or any(Pattern(p).names_control for p in patterns if p)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(part)


def _mend_string(schema: Schema) -> None:
    if pattern := _field(schema, "pattern", str):
        schema["pattern"] = Pattern(pattern).text
    kind = _field(schema, "format", str)
    if kind in FORMATS:
        del schema["format"]
        if "pattern" in schema:
            _require(schema, {"pattern": FORMATS[kind]})
        else:
            schema["pattern"] = FORMATS[kind]
    elif kind == "hostname":
        schema["maxLength"] = min(schema.get("maxLength", LONGEST_HOSTNAME), LONGEST_HOSTNAME)


def _mend_array(schema: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if "additionalItems" in schema and isinstance(schema.get("items"), list):
        # llguidance reads the two as a pair only if no `allOf` or the like stands between them.
        schema["items"] = schema.pop("items")
        schema["additionalItems"] = schema.pop("additionalItems")
    elif "prefixItems" in schema:  # It would be ignored beside the older keyword.
        schema.pop("additionalItems", None)


def _mend_object(schema: Schema, has_escapes: bool) -> None:
    properties = _field(schema, "properties", dict)
    required = _field(schema, "required", list)
    by_pattern = _field(schema, "patternProperties", dict)
    others = schema.get("additionalProperties", True)
    # A key of the model's own may repeat another.
    invents = others is not False or by_pattern
    if invents and _field(schema, "minProperties", int) > max(1, len(required)):
        raise ValueError("minProperties above 1 needs additionalProperties to be false")
    if invents and any(letter < " " for name in properties for letter in name):
        raise ValueError("a property's name has a control character")
    patterns = {given: Pattern(given) for given in by_pattern}
    if by_pattern:
        schema["patternProperties"] = {patterns[p].text: part for p, part in by_pattern.items()}
    # Where a key could pass for another kind of key, the model may invent none.
    by_dialect = any(pattern.depends_on_dialect for pattern in patterns.values())
    if others is not False and (by_dialect or (has_escapes and (properties or by_pattern))):
        undeclared = {name: others for name in required if name not in properties}
        schema["properties"] = properties | undeclared
        schema["additionalProperties"] = False


def _require(schema: Schema, also: Schema) -> None:
    schema["allOf"] = [*schema.get("allOf", []), also]


def _field(schema: Schema, name: str, kind: type) -> Any:
    """Empty if it is absent, or of the wrong type, which llguidance will report."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def _digits(number: Spelled) -> msgspec.Raw:
    return msgspec.Raw(number.text)
