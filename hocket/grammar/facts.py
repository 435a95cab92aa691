"""What is certain of the values of one JSON type that fit some schemas.

It errs towards knowing less: a value that fits the schemas always fits the facts.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hocket.grammar.document import KINDS, NOTHING, Document, Schema

Values = dict[Hashable, Any]  # by `identity`

SIZES = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
_KIND_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_KIND_OF |= {list: "array", dict: "object"}
_FINITE: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


def identity(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    if isinstance(value, dict):
        return "object", frozenset((key, identity(part)) for key, part in value.items())
    return _KIND_OF[type(value)], value


def lists_of_values(schema: Schema) -> list[list[Any]]:
    const = [[schema["const"]]] if "const" in schema else []
    return [*const, schema["enum"]] if "enum" in schema else const


def types_of(schema: Schema) -> Any:
    types = schema.get("type", KINDS)
    return [types] if isinstance(types, str) else types


def admits(schema: Schema, kind: str) -> bool:
    types = types_of(schema)
    return kind in types or (kind == "number" and "integer" in types)


@dataclass(frozen=True)
class Facts:
    document: Document
    kind: str
    parts: tuple[Schema, ...] = ()  # All hold; only their own keywords are read.
    unions: tuple[tuple["Facts", ...], ...] = ()  # In each, one at least holds.

    def plus(self, schemas: Iterable[Schema], branching: bool = True) -> "Facts | None":
        """None if no value can fit. Without `branching`, unions go unread."""
        parts = list(self.parts)
        unions = list(self.unions)
        waiting = list(schemas)
        while waiting:
            part = waiting.pop()
            self.document.spend(1)
            if part is NOTHING or not admits(part, self.kind):
                return None
            parts.append(part)
            waiting += part.get("allOf", ())
            if "$ref" in part:
                waiting.append(self.document.targets[part["$ref"]])
            for name in ("anyOf", "oneOf") if branching else ():
                if name in part:
                    blank = Facts(self.document, self.kind)
                    union = tuple(filter(None, (blank.plus([each]) for each in part[name])))
                    if not union:
                        return None
                    if len(union) == 1:
                        parts += union[0].parts
                        unions += union[0].unions
                    else:
                        unions.append(union)
        self.document.spend(len(parts) // 4)
        facts = Facts(self.document, self.kind, tuple(parts), tuple(unions))
        return None if facts._is_empty() else facts

    @cached_property
    def values(self) -> Values | None:
        """All that may fit, if they are listed."""
        lists = [listed for part in self.parts for listed in lists_of_values(part)]
        for union in self.unions:
            if all(each.values is not None for each in union):
                lists.append([value for each in union for value in (each.values or {}).values()])
        if self.kind in _FINITE:
            lists.append(_FINITE[self.kind])
        found = None
        for listed in lists:
            self.document.spend(len(repr(listed)) // 32)
            own = {identity(each): each for each in listed if _KIND_OF[type(each)] == self.kind}
            found = own if found is None else {key: found[key] for key in found if key in own}
        return found

    @cached_property
    def span(self) -> tuple[float, float]:
        """The bounds of a number, or of another value's size, taken as inclusive."""
        if self.kind == "number":
            lows = self.each("minimum") + self.each("exclusiveMinimum")
            highs = self.each("maximum") + self.each("exclusiveMaximum")
            return max(lows, default=-math.inf), min(highs, default=math.inf)
        least, most = SIZES.get(self.kind, ("", ""))
        return max([0, *self.each(least)]), min(self.each(most), default=math.inf)

    @cached_property
    def required(self) -> frozenset[str]:
        own = [key for keys in self.each("required") for key in keys]
        self.document.spend(len(own) // 16)
        shared = [frozenset.intersection(*(e.required for e in union)) for union in self.unions]
        return frozenset(own).union(*shared)

    @cached_property
    def declared(self) -> dict[str, None]:
        """The keys that any of the schemas names, in their order."""
        keys = [key for keys in self.each("properties") + self.each("required") for key in keys]
        keys += [key for union in self.unions for each in union for key in each.declared]
        self.document.spend(len(keys) // 16)
        return dict.fromkeys(keys)

    @property
    def is_whole(self) -> bool:
        return any("number" not in types_of(part) for part in self.parts)

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def at(self, key: str | int) -> list[Schema]:
        """The schemas of a property or an item."""
        self.document.spend(1 + len(self.parts) // 4)
        found = [schema for part in self.parts if (schema := _member(part, key))]
        return found + [{"anyOf": [{"allOf": e.at(key)} for e in union]} for union in self.unions]

    def _is_empty(self) -> bool:
        if self.values == {} or self.span[0] > self.span[1]:
            return True
        return self.kind == "object" and any(NOTHING in self.at(key) for key in self.required)


def facts_of(document: Document, schemas: list[Schema]) -> list[Facts]:
    """One for each type that a value may have."""
    kinds = [kind for kind in KINDS if all(admits(schema, kind) for schema in schemas)]
    return list(filter(None, (Facts(document, kind).plus(schemas) for kind in kinds)))


def all_values(found: list[Facts]) -> Values | None:
    if any(facts.values is None for facts in found):
        return None
    return {key: value for facts in found for key, value in (facts.values or {}).items()}


def _member(schema: Schema, key: str | int) -> Schema | None:
    if isinstance(key, int):
        first = schema.get("prefixItems", ())
        return first[key] if key < len(first) else schema.get("items")
    if key in schema.get("properties", ()):
        return schema["properties"][key]
    return None if schema.get("patternProperties") else schema.get("additionalProperties")
