"""Mends or refuses the parts of a JSON schema that llguidance would get wrong.

Every change narrows: what fits the new schema fits the given one.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec

from hocket.grammar.cycles import DEFS, subschemas
from hocket.grammar.document import Budget, Document, Schema
from hocket.grammar.formats import BUILT_IN, FORMATS, LONGEST_HOSTNAME
from hocket.grammar.logic import restated
from hocket.grammar.numbers import NUMBER_KEYWORDS, Spelled, mend_numbers
from hocket.grammar.strings import Pattern, has_rare_control

_MENDED = NUMBER_KEYWORDS | {
    *("format", "maxProperties", "minProperties", "pattern"),
    *("patternProperties", "properties", "required"),
}
_MOST_LISTED = 8192
# With `\u`, a key of the model's own could spell a declared one, and escape that one's schema.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# The older llguidance that vLLM requires ignores that option.
_ALWAYS_ESCAPES = tuple(map(int, version("llguidance").split(".")[:2])) < (1, 9)


@dataclass(frozen=True)
class Layout:
    # Given free white space, a model can write it until its tokens run out.
    space: str = " ?"  # the regex for what follows a comma or a colon
    closed: bool = False  # Objects that declare keys get no others, unless they say so.


USUAL_LAYOUT = Layout()


def write_schema(given: Schema, layout: Layout, budget: Budget) -> str:
    """The JSON for llguidance. Raises `ValueError` to refuse the schema."""
    schema = restated(Document(given, layout.closed, budget))
    parts = [part for part in subschemas(schema) if not part.keys().isdisjoint(_MENDED)]
    targets = schema["$defs"]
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
        _mend_counts(part, targets)
        _mend_object(part, targets, needs_escapes or _ALWAYS_ESCAPES)
    schema["x-guidance"] = {
        "whitespace_flexible": False,
        "item_separator": "," + layout.space,
        "key_separator": ":" + layout.space,
        **({} if needs_escapes else _SHORT_ESCAPES),
    }
    json.dumps(schema, allow_nan=False)  # This refuses NaN, for which msgspec would write null.
    return msgspec.json.encode(schema, enc_hook=_digits).decode()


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
    kind = schema.pop("format", "")
    if kind in FORMATS:
        if "pattern" in schema:
            _require(schema, {"pattern": FORMATS[kind]})
        else:
            schema["pattern"] = FORMATS[kind]
    elif kind in BUILT_IN:
        schema["format"] = BUILT_IN[kind]
        if schema["format"] == "hostname":
            schema["maxLength"] = min(schema.get("maxLength", LONGEST_HOSTNAME), LONGEST_HOSTNAME)


def _mend_counts(schema: Schema, targets: Schema) -> None:
    """Beside optional properties, llguidance counts only to 1, and only in a closed object."""
    required = set(_field(schema, "required", list))
    declared = required.union(_field(schema, "properties", dict))
    if schema.get("minProperties", 0) <= len(required):
        schema.pop("minProperties", None)
    is_counted = "minProperties" in schema or "maxProperties" in schema
    if is_counted and declared != required and not schema.get("patternProperties"):
        _close(schema, targets)
        if schema.get("maxProperties", 0) >= len(declared):
            del schema["maxProperties"]


def _mend_object(schema: Schema, targets: Schema, has_escapes: bool) -> None:
    properties = _field(schema, "properties", dict)
    required = _field(schema, "required", list)
    by_pattern = _field(schema, "patternProperties", dict)
    others = schema.get("additionalProperties", True)
    # A key of the model's own may repeat another.
    invents = others is not False or by_pattern
    if invents and _field(schema, "minProperties", int) > max(1, len(set(required))):
        raise ValueError("minProperties above 1 needs additionalProperties to be false")
    # Python's `$` matches before a last line break, so such a name may or may not fit a pattern.
    names = [*properties, *required] if by_pattern else properties
    if invents and any(letter < " " for name in names for letter in name):
        raise ValueError("a property's name has a control character")
    patterns = {given: Pattern(given) for given in by_pattern}
    if by_pattern:
        schema["patternProperties"] = {patterns[p].text: part for p, part in by_pattern.items()}
    # Where a key could pass for another kind of key, the model may invent none.
    by_dialect = any(pattern.depends_on_dialect for pattern in patterns.values())
    if others is not False and (by_dialect or (has_escapes and (properties or by_pattern))):
        _close(schema, targets)


def _close(schema: Schema, targets: Schema) -> None:
    """The model may then invent no key but by a pattern."""
    others = schema.get("additionalProperties", True)
    properties = _field(schema, "properties", dict)
    undeclared = [key for key in _field(schema, "required", list) if key not in properties]
    if undeclared and isinstance(others, dict):  # Copies of copies would grow without bound.
        name = f"others-{len(targets)}"
        targets[name] = others
        others = {"$ref": DEFS + name}
    schema["properties"] = properties | dict.fromkeys(undeclared, others)
    schema["additionalProperties"] = False


def _require(schema: Schema, also: Schema) -> None:
    schema["allOf"] = [*schema.get("allOf", []), also]


def _field(schema: Schema, name: str, kind: type) -> Any:
    """Empty if it is absent."""
    return schema.get(name) or kind()


def _digits(number: Spelled) -> msgspec.Raw:
    return msgspec.Raw(number.text)
