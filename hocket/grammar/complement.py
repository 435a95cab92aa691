"""Finds schemas whose values are sure to break another, as `oneOf`, `not` and `if` need.

A way is such a schema. It holds only together with the facts from which it was found.
"""

import json
import math
import operator
import re
import time
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher

from hocket.grammar.document import BOUNDS, DEPENDENCIES, NOTHING, Document, Schema
from hocket.grammar.facts import (
    SIZES,
    Facts,
    admits,
    facts_of,
    identity,
    lists_of_values,
    types_of,
)
from hocket.grammar.strings import other_than

ALWAYS: Schema = {}  # the way of a value that breaks the schema as it is

_MOST_WAYS = 8  # The parser follows them all at once.
_DEEPEST = 4
_OPPOSITE = dict(zip(BOUNDS, reversed(BOUNDS), strict=True))
_HOLDS = dict(zip(BOUNDS, (operator.ge, operator.le, operator.gt, operator.lt), strict=True))
_UNREAD = {
    "string": {"format"},
    "array": {"contains", "uniqueItems", "unevaluatedItems"},
    "object": {"patternProperties", "propertyNames", "unevaluatedProperties"}
    | {"minProperties", "maxProperties"},
}
# These patterns are compiled outside the trial's process, so they must be small and few.
_LONGEST_PATTERNS = 512
_STEPS_TO_COMPILE = 500
_STEPS_A_SECOND = 100_000  # of CPU, for a short pattern that is slow all the same
_BY_DIALECT = re.compile(r"\\[dDwWsSbB]")
_ASCII = {"pattern": "^[ -~]*$"}


class Complement:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._disjoint: dict[str, bool] = {}
        self.gaps = 0  # how often there may have been a way that was not found

    def breaking(self, facts: Facts, schemas: Iterable[Schema], depth: int = 0) -> list[Schema]:
        """The ways to break every one of `schemas`."""
        paths: list[tuple[Facts, list[Schema]]] = [(facts, [])]
        for schema in schemas:
            longer = []
            for known, taken in paths:
                for way in self._ways(known, schema, depth):
                    if not way:
                        longer.append((known, taken))
                    elif more := known.plus([way]):
                        longer.append((more, [*taken, way]))
            self.gaps += len(longer) > _MOST_WAYS
            if not (paths := longer[:_MOST_WAYS]):
                break
        return [{"allOf": taken} if taken else ALWAYS for _, taken in paths]

    def _ways(self, facts: Facts, schema: Schema, depth: int) -> list[Schema]:
        ways = []
        for way in self._each_way(facts, schema, depth):
            if not way:
                return [ALWAYS]
            ways.append(way)
        # To leave out a key that the model would have had to invent costs nothing.
        free = (way for way in ways if _only_bans(way, facts))
        return [way] if (way := next(free, ALWAYS)) else ways

    def _each_way(self, facts: Facts, schema: Schema, depth: int) -> Iterator[Schema]:
        self._document.spend(2)
        if schema is NOTHING or not admits(schema, facts.kind):
            yield ALWAYS
            return
        if facts.values is not None and facts.kind not in ("array", "object"):
            self._document.spend(len(facts.values))
            listed = [{identity(each) for each in values} for values in lists_of_values(schema)]
            self._document.spend(sum(map(len, listed)) // 4)
            outside = [
                value
                for key, value in facts.values.items()
                if any(key not in keys for keys in listed) or self._breaks(value, schema)
            ]
            if outside:
                yield ALWAYS if len(outside) == len(facts.values) else {"enum": outside}
        else:
            yield from self._unlisted(facts, schema)
            yield from self._by_size(facts, schema)
            if facts.kind == "string" and "pattern" in schema:
                yield from self._by_pattern(facts, schema["pattern"])
            elif facts.kind == "array":
                yield from self._by_item(facts, schema, depth)
            elif facts.kind == "object":
                yield from self._by_property(facts, schema, depth)
        self.gaps += "if" in schema or not schema.keys().isdisjoint(_UNREAD.get(facts.kind, ()))
        if "$ref" in schema:
            yield from self._each_way(facts, self._document.targets[schema["$ref"]], depth)
        for part in schema.get("allOf", ()):
            yield from self._each_way(facts, part, depth)
        for name in "anyOf", "oneOf":
            if name in schema:
                self.gaps += name == "oneOf"  # To fit two of its schemas is a way too.
                yield from self.breaking(facts, schema[name], depth)
        if "not" in schema:
            yield schema["not"]

    def _breaks(self, value: Any, schema: Schema) -> bool:
        if isinstance(value, str):
            if not schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value)):
                return True
            if "pattern" not in schema:
                return False
            if value.isascii() and value.isprintable():
                return self._never_matches([{"const": value}], schema["pattern"])
            self.gaps += 1
        elif isinstance(value, int | float) and not isinstance(value, bool):
            step = schema.get("multipleOf")
            return bool(
                ("number" not in types_of(schema) and value % 1)
                or any(name in schema and not _HOLDS[name](value, schema[name]) for name in BOUNDS)
                or (step and Fraction(repr(value)) % Fraction(repr(step)))
            )
        return False

    def _unlisted(self, facts: Facts, schema: Schema) -> Iterator[Schema]:
        for listed in lists_of_values(schema):
            own = Facts(self._document, facts.kind, ({"enum": listed},)).values or {}
            if not own or (facts.values is not None and own.keys().isdisjoint(facts.values)):
                yield ALWAYS
            elif facts.kind == "number":
                ends = [-math.inf, *sorted(own.values()), math.inf]
                self._document.spend(16 * len(ends))
                between = [
                    _range(facts, {"exclusiveMinimum": low, "exclusiveMaximum": high})
                    for low, high in pairwise(ends)
                    if not (facts.is_whole and high - low <= 1 and not low % 1)
                ]
                yield {"anyOf": between}
            elif facts.kind == "string" and (pattern := other_than(list(own.values()))):
                self._document.spend(len(pattern) // 8)
                yield {"pattern": pattern}
            else:
                self.gaps += 1

    def _by_size(self, facts: Facts, schema: Schema) -> Iterator[Schema]:
        low, high = facts.span
        if facts.kind == "number":
            self.gaps += "multipleOf" in schema or not (
                facts.is_whole or "number" in types_of(schema)
            )
            for name in BOUNDS:
                if name in schema:
                    inside = [_HOLDS[name](end, schema[name]) for end in (low, high)]
                    if not all(inside):
                        way = _range(facts, {_OPPOSITE[name]: schema[name]})
                        yield way if any(inside) else ALWAYS
        elif facts.kind != "object":  # A key that is repeated would count twice.
            least, most = SIZES[facts.kind]
            if low < schema.get(least, 0):
                yield ALWAYS if high < schema[least] else {most: schema[least] - 1}
            if high > schema.get(most, high):
                yield ALWAYS if low > schema[most] else {least: schema[most] + 1}

    def _by_pattern(self, facts: Facts, pattern: str) -> Iterator[Schema]:
        own = [{"pattern": each} for each in facts.each("pattern")]
        if own and self._never_matches(own, pattern):
            by_dialect = _BY_DIALECT.search(pattern + "".join(facts.each("pattern")))
            yield dict(_ASCII) if by_dialect else ALWAYS
        else:
            self.gaps += 1

    def _never_matches(self, own: list[Schema], pattern: str) -> bool:
        grammar = json.dumps({"type": "string", "allOf": [*own, {"pattern": pattern}]})
        self._document.spend(len(grammar) // 32)
        if len(grammar) > _LONGEST_PATTERNS:
            self.gaps += 1
            return False
        if grammar not in self._disjoint:
            began = time.thread_time()
            error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(grammar))
            seconds = time.thread_time() - began
            self._document.spend(max(_STEPS_TO_COMPILE, int(seconds * _STEPS_A_SECOND)))
            self._disjoint[grammar] = error.startswith("Unsatisfiable schema: Regex is empty")
        return self._disjoint[grammar]

    def _by_item(self, facts: Facts, schema: Schema, depth: int) -> Iterator[Schema]:
        for i, part in enumerate([*schema.get("prefixItems", ()), schema.get("items", {})]):
            inner = self._member(facts, i, part, depth)
            if inner is None:
                continue
            self._document.spend(i)
            if not inner and facts.span[0] > i:
                yield ALWAYS
            yield {"minItems": i + 1, "prefixItems": [*[ALWAYS] * i, inner]}

    def _by_property(self, facts: Facts, schema: Schema, depth: int) -> Iterator[Schema]:
        properties = schema.get("properties", {})
        for key in schema.get("required", ()):
            if key not in facts.required:
                is_absent = not facts_of(self._document, facts.at(key))
                yield ALWAYS if is_absent else {"properties": {key: NOTHING}}
        others = {} if schema.get("patternProperties") else schema.get("additionalProperties", {})
        self.gaps += bool(others) and NOTHING not in facts.each("additionalProperties")
        self._document.spend(len(facts.declared) // 8)
        # A required key may settle it at once. One that only `schema` names is the last resort.
        keys = sorted(facts.declared, key=lambda key: key not in facts.required)
        found = False
        for key in [*keys, *(key for key in properties if key not in facts.declared)]:
            if found and key not in facts.declared:
                self.gaps += 1
                break
            inner = self._member(facts, key, properties.get(key, others), depth)
            if inner is not None:
                found = True
                is_settled = not inner and key in facts.required
                yield ALWAYS if is_settled else {"required": [key], "properties": {key: inner}}
        for name in DEPENDENCIES[1:]:
            for key, part in schema.get(name, {}).items():
                for way in self._each_way(facts, part, depth):
                    yield {"required": [key], "allOf": [way]}
        self.gaps += DEPENDENCIES[0] in schema  # The newer drafts ignore it.

    def _member(self, facts: Facts, key: str | int, schema: Schema, depth: int) -> Schema | None:
        """What makes a property or an item break `schema`, if anything does."""
        if not schema:
            return None
        if depth == _DEEPEST:
            self.gaps += 1
            return None
        found = facts_of(self._document, facts.at(key))
        ways = {each.kind: self.breaking(each, [schema], depth + 1) for each in found}
        return either(ways) if any(ways.values()) else None


def either(ways: dict[str, list[Schema]]) -> Schema:
    """One schema, from the ways for each type that a value may have."""
    if all(each == [ALWAYS] for each in ways.values()):
        return ALWAYS
    return {"anyOf": [{"type": kind, **way} for kind, each in ways.items() for way in each]}


def _range(facts: Facts, bounds: Schema) -> Schema:
    finite = {name: bound for name, bound in bounds.items() if abs(bound) != math.inf}
    return {"type": "integer" if facts.is_whole else "number"} | finite


def _only_bans(way: Schema, facts: Facts) -> bool:
    return way.keys() == {"properties"} and all(
        part is NOTHING and key not in facts.declared for key, part in way["properties"].items()
    )
