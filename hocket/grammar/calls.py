"""The grammar of tool calls in a format, with their arguments held to their schemas."""

import json
import re
from functools import cached_property
from typing import Any

from hocket.chat.formats import ARGUMENTS, JsonCall, Literals, Tags, ThoughtFormat, is_bare
from hocket.chat.parameters import ANNOTATIONS, Parameters, Schema
from hocket.chat.phrases import KEY, NAME, TAG, fills
from hocket.chat.replies import ReplyForm
from hocket.chat.tools import ChatOptions, Function
from hocket.grammar.demand import json_rule
from hocket.grammar.rules import Rules
from hocket.runtime.errors import InvalidRequestError

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_LAYOUT = re.compile(r'"[^"]*"|\{arguments\}|\{index\}|\w+|\n\s*|\S')
_COMBINING = {
    *("anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "propertyNames"),
    *("minProperties", "maxProperties", "patternProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NULL = '"null"'
_ROOT = "#/$defs/parameters"


class CallRules:
    def __init__(self, rules: Rules, form: ReplyForm, options: ChatOptions) -> None:
        assert form.calls
        self._rules = rules
        self._calls = form.calls
        self._is_single = options.one_call or not form.parallel
        # Between tags, an object may have a line to itself, whatever the template shows.
        is_between = isinstance(form.calls.body, JsonCall) and form.calls.call_end.startswith("<")
        self._gap = '"\\n"?' if is_between else ""
        self._bodies = {
            function.name: rules.add("body", self._body(function, options.must_call))
            for function in options.callable
        }

    def forced(self) -> str:
        opener = self._calls.opener
        tags = [each.removesuffix(opener) for each in self._calls.other_openers]
        tokens = filter(self._rules.is_token, tags if is_bare(opener) else ())
        first = " | ".join(map(self._rules.text, tokens))
        return f"({first})? {self._from(opener)}" if first else self._from(opener)

    def among_text(self, header: str, thoughts: ThoughtFormat) -> list[str]:
        """The ways of a reply that may be text, calls or both. Its text can open no call."""
        rules = self._rules
        opener = self._calls.opener
        marked = [each for each in self._calls.openers if not is_bare(each)]
        starts = [
            start for each in self._calls.openers if is_bare(each) for start in self._of(each)
        ]
        talk = rules.text_without(dict.fromkeys(map(_trigger, marked)), starts)
        closer = thoughts.answer_closer if rules.is_token(thoughts.answer_closer) else ""
        answer = f"{header} {talk}?" + (f" {rules.text(closer)}?" if closer else "")
        if is_bare(opener) or thoughts.has_channels:
            return [self.forced(), answer]
        trigger = _trigger(opener)
        calls = rules.text_up_to(trigger) + " " + self._from(opener.partition(trigger)[2])
        if self._is_single or self._calls.next_opener.strip() != opener.strip():
            return [f"{calls} {talk}?", answer]
        # The free text before each call takes the place of the separator.
        one = f"{rules.text_up_to(trigger)} {self._call(opener.partition(trigger)[2])}"
        return [f"({one})+ {talk}?", answer]

    def _of(self, bare_opener: str) -> list[str]:
        """How a text may not start, since it would be read as a call."""
        if bare_opener.lstrip().startswith(NAME):
            return [name + bare_opener.lstrip()[len(NAME) :][:1] for name in self._bodies]
        return [bare_opener.strip()[:1] or "{"]

    def _from(self, opener: str) -> str:
        more = "" if self._is_single else f"({self._gap} {self._call(self._calls.next_opener)})*"
        return f"{self._call(opener)} {more} {self._rules.text(self._calls.closer)}"

    def _call(self, opener: str) -> str:
        text = self._rules.text
        end = self._calls.call_end
        gap = self._gap
        ways = (
            f"{text(opener.replace(NAME, name))} {gap} {body}"
            for name, body in self._bodies.items()
        )
        return self._rules.add("call", f"({' | '.join(ways)}) {gap} {text(end)}")

    def _body(self, function: Function, is_forced: bool) -> str:
        is_held = is_forced or bool(function.strict)
        schema = {"type": "object", **(function.parameters or _NO_PARAMETERS if is_held else {})}
        body = self._calls.body
        if isinstance(body, Tags | Literals):
            json_rule("tools", schema, budget=self._rules.budget)  # It refuses what is no schema.
            return _Pairs(self._rules, body, function.name, schema).rule()
        arguments = self._rules.json(schema)
        if not isinstance(body, JsonCall):
            return arguments
        # In JSON's own lexemes: the lexer is greedy, and a longer one would shut answers out.
        lexemes = {ARGUMENTS: arguments, ":": "/: ?/", ",": "/, ?/"}
        layout = _LAYOUT.findall(body.layout.replace(NAME, function.name))
        return " ".join(lexemes.get(each) or self._rules.text(each) for each in layout)


class _Pairs:
    """Arguments as keys and values, in the schema's order.

    A string with a rule such as a pattern is written as JSON, where its schema can be enforced.
    """

    def __init__(self, rules: Rules, body: Tags | Literals, name: str, root: Schema) -> None:
        self._rules = rules
        self._body = body
        self._root = root
        self._parameters = Parameters(Function(name, parameters=root))
        is_reference = "$ref" in root and "properties" not in root
        bare = {key: value for key, value in root.items() if key != "type"}
        self._object = self._parameters.resolved(bare) if is_reference else root
        self._name = name

    def rule(self) -> str:
        schema = self._object
        for keyword in sorted(schema.keys() & _COMBINING):
            raise self._refusal(f"{keyword} at the top of its parameters")
        if schema.get("properties") or schema.get("required"):
            pairs = self._listed(schema)
        elif (others := schema.get("additionalProperties", True)) is False:
            pairs = ""
        else:
            pair = self._rules.add("pair", self._any_pair(others))
            pairs = f"({pair} ({self._rules.text(self._body.separator)} {pair})*)?"
        if isinstance(self._body, Tags):
            return pairs or '""'
        return f"{json.dumps(self._body.opener)} {pairs} {json.dumps(self._body.closer)}"

    @cached_property
    def _moved_root(self) -> Schema:
        return {
            key: _moved(value) for key, value in self._root.items() if key not in ("$id", "$ref")
        }

    @cached_property
    def _root_chars(self) -> int:
        return len(json.dumps(self._root))

    def _refusal(self, what: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"tools: {self._name} has {what}, which this model's format of calls cannot enforce"
        )

    def _listed(self, schema: Schema) -> str:
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise InvalidRequestError("tools: properties must be an object, and required a list")
        others = schema.get("additionalProperties", True)
        properties = properties | {str(key): others for key in required if key not in properties}
        separator = self._rules.text(self._body.separator)
        slot = self._body.key if isinstance(self._body, Literals) else KEY
        rest = ""  # one pair or more, of those after this one
        may_end = True
        for key, own in reversed(properties.items()):
            if own is False and key not in required:
                continue
            if not fills(slot, key):
                raise self._refusal(f"the key {key[:128]!r}")
            ways = self._pair(key, own)
            if rest:
                ways += f" ({separator} {rest}){'?' if may_end else ''}"
            if rest and key not in required:
                ways += f" | {rest}"
            may_end &= key not in required
            rest = self._rules.add("pairs", ways)
        return f"{rest}?" if rest and may_end else rest

    def _any_pair(self, schema: Any) -> str:
        if schema is True:
            return f"{self._pair(KEY, {'type': 'string'})} | {self._pair(KEY, schema)}"
        return self._pair(KEY, schema)

    def _pair(self, key: str, schema: Any) -> str:
        rules = self._rules
        body = self._body
        texts = self._parameters.texts(schema)
        if isinstance(body, Tags):
            other = rules.text((body.other_opener or body.opener).replace(KEY, key))
            before = body.opener.replace(KEY, key)
            after = body.closer
            as_json = f"{other} {{}} {rules.text(after)}"
        else:
            before = key + body.equals + body.quote
            after = body.quote
            as_json = rules.text(key + body.equals) + " {}"
            if not body.has_tag_quotes:
                texts = []
        if texts:
            return "(" + " | ".join(rules.text(before + text + after) for text in texts) + ")"
        if texts is None:
            text = f"{rules.text(before)} {rules.text_up_to(after)}"
            is_nullable = self._parameters.resolved(schema).get("type") != "string"
            has_own_null = is_nullable and (isinstance(body, Literals) or body.other_opener)
            return f"({text} | {as_json.replace('{}', _NULL)})" if has_own_null else text
        before, _, after = as_json.rpartition("{}")
        return before + self._json(schema) + after

    def _json(self, schema: Any) -> str:
        if isinstance(self._body, Literals) and not self._body.has_tag_quotes:
            rules = self._parameters.resolved(schema).items()
            if [rule for rule in rules if rule[0] not in ANNOTATIONS] == [("type", "boolean")]:
                return '("True" | "False")'
        alone: Schema = {"allOf": [schema]} if not isinstance(schema, dict) else schema
        if '"$ref"' in json.dumps(schema):
            self._rules.copy(self._root_chars)
            alone = {"allOf": [_moved(schema)], "$defs": {"parameters": self._moved_root}}
        return self._rules.json(alone)


def _moved(schema: Any) -> Any:
    """With its references as they are once the root is a definition of another schema."""
    if isinstance(schema, list):
        return list(map(_moved, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = _ROOT + reference[1:]
    return moved


def _trigger(opener: str) -> str:
    """Its start, which is enough to say that a call follows."""
    opener = opener.strip()
    tag = TAG.match(opener)
    return tag[0] if tag else re.split(r"\{\w+\}|\s", opener)[0]
