"""What a tool's schema says of each argument, for formats whose text does not show its type."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from hocket.chat.phrases import TAG
from hocket.chat.tools import Function

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
)
_MOST_PARTS = 256  # of one argument's schema, which references can make endless
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str] = frozenset()  # empty if any will do
    is_json: bool = False  # Even a string is written as JSON, in quotes.


class Parameters:
    def __init__(self, function: Function | None = None, is_held: bool = False) -> None:
        """`is_held` says that a grammar holds the arguments to the schema."""
        self.root = (function and function.parameters) or {}
        self.is_held = is_held

    @cached_property
    def keys(self) -> list[str]:
        """Those that it lists, the longest first."""
        return sorted({key for each in self._listed for key in each}, key=len, reverse=True)

    def of(self, key: str) -> Parameter:
        schemas = self._schemas(key)
        parts = [part for schema in schemas for part in self._parts(schema)]
        types = frozenset(name for part in parts for name in _own_types(part))
        is_text = len(schemas) == 1 and self.texts(schemas[0]) != []
        return Parameter(types, self.is_held and not is_text)

    def texts(self, schema: Any) -> list[str] | None:
        """The strings that a grammar can offer as plain text. None stands for every string."""
        schema = self.resolved(schema)
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if rules in _ANY_STRING:
            return None
        listed = rules.pop("enum") if "enum" in rules else [rules.pop("const", None)]
        if rules in ({}, {"type": "string"}) and isinstance(listed, list):
            return listed if all(map(_is_plain, listed)) else []
        return []

    def resolved(self, schema: Any) -> Schema:
        """Follows references that have no rule beside them."""
        for _ in range(_MOST_PARTS):
            if not isinstance(schema, dict):
                return {}
            if schema.keys() - ANNOTATIONS - {"$defs", "definitions"} != {"$ref"}:
                return schema
            schema = self._target(schema["$ref"])
        return {}

    @cached_property
    def _listed(self) -> list[Schema]:
        listed = (part.get("properties") for part in self._parts(self.root))
        return [each for each in listed if isinstance(each, dict)]

    def _schemas(self, key: str) -> list[Any]:
        found = [each[key] for each in self._listed if key in each]
        others = (part.get("additionalProperties") for part in self._parts(self.root))
        return found or [each for each in others if isinstance(each, dict)]

    def _parts(self, schema: Any) -> list[Schema]:
        """It, and those that it refers to or combines."""
        parts = [schema] if isinstance(schema, dict) else []
        for part in parts:
            inner = [self._target(part.get("$ref"))]
            for keyword in "anyOf", "oneOf", "allOf":
                inner += part[keyword] if isinstance(part.get(keyword), list) else []
            parts += [each for each in inner[: _MOST_PARTS - len(parts)] if isinstance(each, dict)]
        return parts

    def _target(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        return pointed(self.root, reference)


def pointed(found: Any, pointer: str) -> Any:
    """What a JSON pointer names in a document, or None."""
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
        return found
    return None


_ANY_STRING = [
    {"type": "string"},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
]


def _is_plain(value: Any) -> bool:
    """Whether a phrase can have it, with no part of it taken for a marker or a slot."""
    if not isinstance(value, str) or "<" in value or "{" in value or TAG.search(value):
        return False
    return value == value.strip() != ""


def _own_types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    types: list[Any] = declared if isinstance(declared, list) else [declared]
    if declared is None:
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        types = [_TYPES.get(type(value)) for value in listed] if isinstance(listed, list) else []
    if schema.get("nullable") is True:  # OpenAPI's way
        types = [*types, "null"]
    return [name for name in types if name in _TYPES.values()]
