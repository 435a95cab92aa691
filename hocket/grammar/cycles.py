"""Lets a recursive `$ref` stand beside other keywords.

llguidance intersects an `allOf` at once, which it cannot do with a target that it is still reading.
So such an `allOf` becomes a target itself, and holds copies of what it referred to.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from hocket.grammar.document import LISTED, Schema

DEFS = "#/$defs/"


def subschemas(root: Any) -> Iterator[Schema]:
    """Of a schema that was restated for llguidance; each one once."""
    waiting = [root]
    seen = set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, bool) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        for name, value in part.items():
            if name in ("$defs", "patternProperties", "properties"):
                waiting += value.values()
            elif name in LISTED:
                waiting += value
            elif name in ("additionalProperties", "items"):
                waiting.append(value)


def untangle(targets: Schema, spend: Callable[[int], None]) -> None:
    """In place."""
    parts = {name: list(subschemas(target)) for name, target in targets.items()}
    uses = {name: {_name(part) for part in parts[name] if "$ref" in part} for name in parts}

    @cache
    def reached(start: str) -> set[str]:
        found = {start}
        waiting = [start]
        while waiting:
            used = uses[waiting.pop()]
            spend(1 + len(used) // 8)
            waiting += used - found
            found |= used
        return found

    def names(part: Any) -> Iterator[str]:
        """The targets that it holds its own value to."""
        spend(1)
        if isinstance(part, dict):
            yield from [_name(part)] if "$ref" in part else []
            for each in [*part.get("allOf", ()), *part.get("anyOf", ())]:
                yield from names(each)

    def copied(part: Any) -> Any:
        if isinstance(part, bool):
            return part
        if "$ref" in part:
            spend(1)
            return copied(targets[_name(part)])
        for name in "allOf", "anyOf":
            if name in part:
                return {name: [copied(each) for each in part[name]]}
        spend(1 + len(repr(part)) // 16)
        return part

    tangled = [
        part
        for holder in parts
        for part in parts[holder]
        if "allOf" in part and any(holder in reached(name) for name in names(part))
    ]
    moved = [f"allOf-{i}" for i in range(len(tangled))]
    for name, part in zip(moved, tangled, strict=True):
        targets[name] = {"allOf": part.pop("allOf")}
        part["$ref"] = DEFS + name
    targets |= {name: copied(targets[name]) for name in moved}


def _name(part: Schema) -> str:
    return str(part["$ref"]).removeprefix(DEFS)
