"""Restates the keywords that llguidance lacks in those that it has, or refuses them.

What fits the result fits the given schema. The result may allow less, but a schema is refused
where a whole alternative would be lost.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from hocket.grammar.complement import Complement, either
from hocket.grammar.cycles import DEFS, untangle
from hocket.grammar.document import DEPENDENCIES, KINDS, NOTHING, Document, Schema
from hocket.grammar.facts import Facts, all_values, facts_of
from hocket.grammar.formats import BUILT_IN, FORMATS

_MOST_ARRAYS = 256  # llguidance takes a millisecond for each
_MOST_CONTAINED = 64
_PLAIN = {
    *("type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
_UNSUPPORTED = {
    "$dynamicRef": "use $ref",
    "$recursiveRef": "use $ref",
    "unevaluatedItems": "use items",
    "unevaluatedProperties": "use additionalProperties",
}
_LOGIC = {"not", "if", "uniqueItems", "contains", "propertyNames", *DEPENDENCIES}
_OF_NAMES = {"$ref", "allOf", "type", "pattern", "format", "minLength", "maxLength"}


def restated(document: Document) -> Schema:
    """A new schema. `$ref`, `allOf` and `anyOf` each stand alone, but for the root's `$defs`."""
    logic = _Logic(document)
    root = logic.narrow(document.root, []) or {"allOf": [False]}
    root = {} if root is True else root
    targets = {}
    while logic.wanted:
        name = logic.wanted.pop()
        if name not in targets:
            targets[name] = logic.narrow(document.targets[name], [])
    untangle(targets, document.spend)
    return root | {"$defs": targets}


class _Logic:
    """`around` is the other schemas that the same value is held to."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._complement = Complement(document)
        self.wanted: list[str] = []  # the targets of references

    def narrow(self, schema: Schema, around: list[Schema]) -> Any:
        if schema is NOTHING or not schema:
            return not schema
        self._document.spend(1 + len(around) // 8)
        around = [*around, schema]
        own: Schema = {}
        # Keys come in the order of `parts`.
        parts: list[Any] = []
        for name, value in schema.items():
            if name in _PLAIN:
                self._document.spend(len(repr(value)) // 16)
                own[name] = value
            elif name in ("items", "additionalProperties"):
                own[name] = self.narrow(value, [])
            elif name == "prefixItems":
                own[name] = [self.narrow(part, []) for part in value]
            elif name in ("properties", "patternProperties"):
                self._document.spend(len(repr(list(value))) // 16)
                own[name] = {key: self.narrow(part, []) for key, part in value.items()}
                parts += [own] if name == "properties" else []
            elif name == "$ref":
                self.wanted.append(value)
                parts.append({name: DEFS + value})
            elif name in ("allOf", "$also"):
                parts += [self.narrow(part, around) for part in value]
            elif name == "anyOf":
                parts.append({name: [self.narrow(part, around) for part in value]})
            elif name == "oneOf":
                parts.append({"anyOf": list(self._one_of(schema, around))})
            elif name in _UNSUPPORTED and value != {}:
                raise self._document.refusal(
                    schema, f"{name} cannot be enforced; {_UNSUPPORTED[name]}"
                )
        if own and "properties" not in own:
            parts.insert(0, own)
        if not schema.keys().isdisjoint(_LOGIC):
            parts += [self.narrow(part, around) for part in self._implied(schema, around)]
        parts = [part for part in parts if part is not True]
        return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True

    def _implied(self, schema: Schema, around: list[Schema]) -> Iterator[Schema]:
        known = self._known(around)
        if "not" in schema:
            advice = "not cannot be enforced; list what is allowed instead"
            yield self._without(known, [schema["not"]], schema, advice)
        if "if" in schema and (schema.get("then") or schema.get("else")):
            advice = "if cannot be enforced; write the cases under anyOf"
            otherwise = self._without(known, [schema["if"]], schema, advice)
            cases = [[schema["if"], schema.get("then", {})], [otherwise, schema.get("else", {})]]
            yield {"anyOf": [{"allOf": case} for case in cases]}
        for facts in known:
            if facts.kind == "array":
                yield from self._unique(schema, facts)
                yield from self._contains(schema)
            elif facts.kind == "object":
                yield from self._dependencies(schema, facts)
                yield from self._names(schema)

    def _known(self, around: list[Schema]) -> list[Facts]:
        blanks = (Facts(self._document, kind) for kind in KINDS)
        return list(filter(None, (blank.plus(around, branching=False) for blank in blanks)))

    def _without(
        self, known: list[Facts], others: list[Schema], holder: Schema, advice: str
    ) -> Schema:
        ways = {}
        lost = []
        for facts in known:
            gaps = self._complement.gaps
            ways[facts.kind] = self._complement.breaking(facts, others)
            if not ways[facts.kind] and self._complement.gaps > gaps:
                lost.append(facts.kind)
        # A schema that names no type is seldom meant for all of them.
        if lost and (len(known) < len(KINDS) or "object" in lost or not any(ways.values())):
            raise self._document.refusal(holder, advice)
        return either(ways)

    def _one_of(self, schema: Schema, around: list[Schema]) -> Iterator[Any]:
        branches = schema["oneOf"]
        outer = self._known(around)
        known = [list(filter(None, (facts.plus([each]) for facts in outer))) for each in branches]
        tagged = self._tagged(schema, known)
        for i, branch in enumerate(branches):
            if not known[i]:
                continue
            advice = (
                f"oneOf cannot be enforced, as a value of its schema {i} may fit another too; "
                "use anyOf, or give each a required property with an enum of its own"
            )
            only = tagged
            if only is None:
                only = self._without(known[i], branches[:i] + branches[i + 1 :], schema, advice)
            yield self.narrow({"allOf": [branch, only]}, around)

    def _tagged(self, schema: Schema, known: list[list[Facts]]) -> Schema | None:
        """What a union needs if constants tell its schemas apart. This takes linear time."""
        if _are_apart(known):
            return {}
        if not known or any([facts.kind for facts in each] != ["object"] for each in known):
            return None
        objects = [each[0] for each in known]
        # Pydantic needs its tag even where a default keeps it out of `required`.
        keys = [schema["discriminator"]] if "discriminator" in schema else []
        keys += sorted(frozenset.intersection(*(facts.required for facts in objects)))
        for key in keys:
            if _are_apart([facts_of(self._document, facts.at(key)) for facts in objects]):
                is_sure = all(key in facts.required for facts in objects)
                return {} if is_sure else {"required": [key]}
        return None

    def _dependencies(self, schema: Schema, facts: Facts) -> Iterator[Schema]:
        for name in DEPENDENCIES:
            for key, part in schema.get(name, {}).items():
                if part.keys() <= {"required"} and facts.required >= set(part.get("required", ())):
                    continue
                present = {"type": "object", "required": [key], "allOf": [part]}
                yield {"anyOf": [{"properties": {key: NOTHING}}, present]}

    def _names(self, schema: Schema) -> Iterator[Schema]:
        if not (names := schema.get("propertyNames")):
            return
        facts = Facts(self._document, "string").plus([names])
        closed = {"additionalProperties": NOTHING}
        if facts is None:
            yield closed
            return
        keywords = {name for part in facts.parts for name in part}
        patterns = facts.each("pattern")
        patterns += [FORMATS[name] for name in facts.each("format") if name in FORMATS]
        least, most = facts.span
        if least or most < math.inf:
            patterns.append(rf"^[\s\S]{{{least},{most if most < math.inf else ''}}}$")
        is_listed = facts.values is not None
        readable = _OF_NAMES | {"const", "enum"} if is_listed else _OF_NAMES
        is_built_in = any(name in BUILT_IN for name in facts.each("format"))
        if is_built_in or len(patterns) + is_listed > 1 or not keywords <= readable:
            advice = "propertyNames can be enforced only as an enum, one pattern, or lengths"
            raise self._document.refusal(schema, advice)
        if facts.values:
            yield {"properties": {key: {} for key in facts.values.values()}} | closed
        elif patterns:
            yield {"patternProperties": {patterns[0]: {}}} | closed

    def _unique(self, schema: Schema, facts: Facts) -> Iterator[Schema]:
        least, most = facts.span
        if not schema.get("uniqueItems") or most <= 1:
            return
        places = range(1 + max(map(len, facts.each("prefixItems")), default=0))
        found = [each for i in places for each in facts_of(self._document, facts.at(i))]
        if (listed := all_values(found)) is not None:
            values = list(listed.values())
            sizes = range(int(least), int(min(most, len(values))) + 1)
            # In any order if those are few, and otherwise in the schema's.
            for arrange in itertools.permutations, itertools.combinations:
                arrays = (list(each) for size in sizes for each in arrange(values, size))
                first = list(itertools.islice(arrays, _MOST_ARRAYS + 1))
                self._document.spend(sum(map(len, first)) // 4)
                if len(first) <= _MOST_ARRAYS:
                    self._document.spend(len(first) * len(repr(values)) // 64)
                    others = {"type": [kind for kind in KINDS if kind != "array"]}
                    yield {"anyOf": [{"enum": first}, others]}
                    return
        raise self._document.refusal(
            schema,
            "uniqueItems can be enforced only for an enum of up to 8 items; "
            "leave it out (in Pydantic, use a list for a set), and drop repeats from the reply",
        )

    def _contains(self, schema: Schema) -> Iterator[Schema]:
        if "contains" not in schema:
            return
        count = schema.get("minContains", 1)
        if "maxContains" in schema or count > _MOST_CONTAINED:
            advice = f"maxContains, or minContains above {_MOST_CONTAINED}, cannot be enforced"
            raise self._document.refusal(schema, f"{advice}; use prefixItems")
        yield {"minItems": count, "prefixItems": [schema["contains"]] * count}


def _are_apart(known: list[list[Facts]]) -> bool:
    """Whether each has listed values, and no two share one."""
    lists = [all_values(each) for each in known]
    keys = [key for values in lists for key in values or ()]
    return None not in lists and len(keys) == len(set(keys))
