"""Reads a JSON schema of any draft into one plain form, so that nothing else need know the drafts.

That form has only keywords that constrain, each of the right type, as draft 2020-12 spells them.
A `$ref` is a key of `Document.targets`. Under `$also` stands what is enforced although some
validators ignore it: a reply obeys it, but breaking it does not prove a value invalid.
"""

import re
from typing import Any
from urllib.parse import urljoin

from hocket.chat.parameters import pointed

Schema = dict[str, Any]
NOTHING: Schema = {"enum": []}

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
KINDS = ("null", "boolean", "number", "string", "array", "object")
_OF_KIND: dict[str, dict[str, Any]] = {
    "number": dict.fromkeys((*BOUNDS, "multipleOf"), int | float),
    "string": {"minLength": int, "maxLength": int, "pattern": str, "format": str},
    "array": dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), int)
    | dict.fromkeys(("items", "contains", "unevaluatedItems"), dict | bool)
    | {"prefixItems": list, "uniqueItems": bool},
    "object": {"minProperties": int, "maxProperties": int, "required": list}
    | dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), dict | bool)
    | dict.fromkeys(("properties", "patternProperties", "dependencies"), dict)
    | dict.fromkeys(("dependentRequired", "dependentSchemas"), dict),
}
_KIND_OF = {name: kind for kind, names in _OF_KIND.items() for name in names}
_TYPES: dict[str, Any] = (
    {name: _OF_KIND[kind][name] for name, kind in _KIND_OF.items()}
    | dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), list)
    | dict.fromkeys(("not", "if", "then", "else"), dict | bool)
    | dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), str)
    | {"type": str | list}
)
SINGLE = {name for name, kind in _TYPES.items() if kind == dict | bool}
LISTED = {"allOf", "anyOf", "oneOf", "prefixItems"}
BY_NAME = {name for name, kind in _TYPES.items() if kind is dict}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")

_OLD_DRAFT = re.compile(r"json-schema\.org/draft-0(\d)/")
_DRAFT_2019 = 8
_NEWEST = 9
# The draft from which on a keyword means anything.
_SINCE = (
    {"contains": 6, "propertyNames": 6, "if": 7, "then": 7, "else": 7}
    | dict.fromkeys(("dependentRequired", "dependentSchemas", "$recursiveRef"), _DRAFT_2019)
    | dict.fromkeys(("minContains", "maxContains"), _DRAFT_2019)
    | dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _DRAFT_2019)
    | {"prefixItems": _NEWEST, "$dynamicRef": _NEWEST}
)
_DATA = {"const", "default", "enum", "examples"}
_MOST_STEPS = 400_000
_LONGEST_ID = 2048


class Budget:
    """All work on a request's schemas is counted here, which bounds its time and its result."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("is too large or too intricate; anyOf costs far less than oneOf")


class Document:
    """Raises `ValueError` to refuse a schema. `closed` forbids the keys that are not declared."""

    def __init__(self, given: Schema, closed: bool, budget: Budget) -> None:
        self._given = given
        self._draft = _draft_of(given)
        self.spend = budget.spend
        self._places: dict[int, str] = {}
        self._bases: dict[int, str] = {}
        self._by_uri: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._unread: list[tuple[str, Any, str]] = []
        self.targets: dict[str, Schema] = {}
        self.root = self._read(given, "#", closed)
        while self._unread:
            name, target, place = self._unread.pop()
            self.targets[name] = self._read(target, place, closed)

    def refusal(self, schema: Schema, reason: str) -> ValueError:
        return ValueError(f"at {self._places.get(id(schema), '#')!r}, {reason}")

    def _read(self, given: Any, place: str, closed: bool) -> Schema:
        if isinstance(given, bool):
            return {} if given else NOTHING
        if not isinstance(given, dict):
            raise ValueError(f"at {place!r}, a schema must be an object or a boolean")
        self.spend(1)
        place = place if len(place) <= 200 else "..." + place[-190:]
        schema: Schema = {}
        self._places[id(schema)] = place
        for name, value in self._keywords(given, place).items():
            here = f"{place}/{name}"
            if name == "$ref":
                value = self._name_of(given, value)
            elif name in SINGLE:
                value = self._read(value, here, closed and name not in ("if", "not"))
            elif name in LISTED:
                value = [self._read(part, f"{here}/{i}", closed) for i, part in enumerate(value)]
            elif name in BY_NAME:
                listing = name in DEPENDENCIES
                value = {
                    key: self._read(
                        {"required": part} if listing and isinstance(part, list) else part,
                        f"{here}/{key}",
                        closed,
                    )
                    for key, part in value.items()
                }
            schema[name] = value
        self._set_aside(schema, given, closed)
        return schema

    def _keywords(self, given: Schema, place: str) -> Schema:
        """Those that constrain a value of its types."""
        given = _respelled(given, self._draft)
        types = given.get("type", list(KINDS))
        types = types if isinstance(types, list) else [types]
        if not all(each in KINDS or each == "integer" for each in types):
            raise ValueError(f"at {place!r}, type must be one of integer, {', '.join(KINDS)}")
        if isinstance(given.get("type"), list):
            given["type"] = list(dict.fromkeys(types))
        kinds = {None, *("number" if each == "integer" else each for each in types)}
        found = {}
        for name, value in given.items():
            if name == "const":
                found[name] = value
            elif name in _TYPES and _KIND_OF.get(name) in kinds:
                if not _is_valid(name, value):
                    raise ValueError(f"at {place!r}, {name} has a value of the wrong type")
                found[name] = value
        return found

    def _set_aside(self, schema: Schema, given: Schema, closed: bool) -> None:
        doubtful = [name for name in schema if self._is_doubtful(name, given)]
        also = [{name: schema.pop(name) for name in doubtful}] if doubtful else []
        for part in also:
            self._places[id(part)] = self._places[id(schema)]
        for part in [schema, *also] if closed and "additionalProperties" not in given else ():
            keys = part.keys() & {"properties", "patternProperties"}
            declared: Schema = {name: {key: {} for key in part[name]} for name in sorted(keys)}
            if declared:
                also.append(declared | {"additionalProperties": NOTHING})
        if also:
            schema["$also"] = also
        tag = given.get("discriminator")
        if "oneOf" in schema and isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):
            schema["discriminator"] = tag["propertyName"]

    def _is_doubtful(self, name: str, given: Schema) -> bool:
        if "$ref" in given and self._draft < _DRAFT_2019:
            return name != "$ref"
        is_newer = name == "const" or (name in BOUNDS[2:] and given[name] is not True)
        return is_newer and self._draft <= 4

    def _name_of(self, holder: Schema, reference: str) -> str:
        if not self._bases:
            self._index()
        self.spend(len(reference) // 16)
        uri, _, fragment = _joined(self._bases.get(id(holder), ""), reference).partition("#")
        if uri not in self._by_uri:
            raise ValueError(f"$ref {reference[:200]!r} leads outside; put its target under $defs")
        target = self._by_uri.get(f"{uri}#{fragment}")
        if target is None and fragment[:1] in ("", "/"):
            target = pointed(self._by_uri[uri], fragment)
        if target is None:
            raise ValueError(f"$ref {reference[:200]!r} leads nowhere")
        if id(target) not in self._names:
            # llguidance's errors quote the name.
            hint = re.sub(r"[^A-Za-z0-9]", "", fragment.rpartition("/")[2])[:30]
            self._names[id(target)] = f"{hint}.{len(self._names)}"
            self._unread.append((self._names[id(target)], target, reference))
        return self._names[id(target)]

    def _index(self) -> None:
        """Finds ids and anchors. An unknown keyword may hold schemas too."""
        self._by_uri[""] = self._given
        waiting: list[tuple[Any, str]] = [(self._given, "")]
        while waiting:
            part, base = waiting.pop()
            if isinstance(part, list):
                waiting += [(each, base) for each in part]
            if not isinstance(part, dict):
                continue
            own = part.get("id" if self._draft <= 4 else "$id")
            is_hidden = "$ref" in part and self._draft < _DRAFT_2019 and part is not self._given
            if isinstance(own, str) and not is_hidden:
                self.spend(4)
                base, _, anchor = _joined(base, own).partition("#")
                self._by_uri.setdefault(base, part)
                if anchor[:1] not in ("", "/"):
                    self._by_uri.setdefault(f"{base}#{anchor}", part)
            if isinstance(anchor := part.get("$anchor", ()), str):
                self._by_uri.setdefault(f"{base}#{anchor}", part)
            self._bases[id(part)] = base
            for name, value in part.items():
                if isinstance(value, dict) and (
                    name in BY_NAME or name in ("$defs", "definitions")
                ):
                    waiting += [(each, base) for each in value.values()]
                elif name not in _DATA and isinstance(value, dict | list):
                    waiting.append((value, base))


def _draft_of(given: Schema) -> int:
    declared = str(given.get("$schema"))
    if old := _OLD_DRAFT.search(declared):
        return int(old[1])
    return _DRAFT_2019 if "2019-09" in declared else _NEWEST


def _respelled(given: Schema, draft: int) -> Schema:
    """Without the keywords of later drafts, and with tuples and bounds as the newest has them."""
    given = {name: value for name, value in given.items() if _SINCE.get(name, 0) <= draft}
    if isinstance(given.get("items"), list):
        given["prefixItems"] = given["items"]
        given["items"] = given.get("additionalItems", True)
    for inclusive, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and inclusive in given:
            given[exclusive] = given.pop(inclusive)
    for name in given.keys() & _KIND_OF.keys():
        if _TYPES[name] is int and isinstance(given[name], float) and given[name].is_integer():
            given[name] = int(given[name])
    return given


def _is_valid(name: str, value: Any) -> bool:
    if name == "required":
        return isinstance(value, list) and all(isinstance(key, str) for key in value)
    if isinstance(value, bool):
        return name == "uniqueItems" or name in SINGLE
    return isinstance(value, _TYPES[name]) and not (_TYPES[name] is int and value < 0)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base such as `urn:a`.
        return base + reference
    if len(joined := urljoin(base, reference)) > _LONGEST_ID:
        raise ValueError(f"an id or a $ref has more than {_LONGEST_ID} characters")
    return joined
