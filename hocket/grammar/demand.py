"""Reads what a request demands of its reply."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from llguidance import regex_to_lark

from hocket.chat.bulk import check_bulk
from hocket.chat.tools import ChatOptions
from hocket.grammar.document import Budget
from hocket.grammar.gbnf import lark_string
from hocket.grammar.nested import nested_rule
from hocket.grammar.schemas import USUAL_LAYOUT, Layout, write_schema
from hocket.grammar.structured_outputs import StructuredOutputs
from hocket.prompts import check_text
from hocket.runtime.errors import InvalidRequestError

MAX_GRAMMAR_CHARS = 500_000


@dataclass(frozen=True)
class Demand:
    blame: str  # the field that its faults are of
    answer: str | None  # the rule for an answer; None leaves it free
    options: ChatOptions = field(default_factory=ChatOptions)
    after_space: bool = False  # The model begins with one, which its text leaves out.

    @property
    def binds_all(self) -> bool:
        """Whether the reply has no free text."""
        return self.answer is not None or self.options.must_call


def read_demand(given: dict[str, Any], options: ChatOptions) -> Demand | None:
    fields = [name for name in _FIELDS if name in given]
    if len(fields) > 1:
        other = "a JSON schema" if fields[0] == "json_schema" else fields[0]
        raise InvalidRequestError(f"{fields[1]}: cannot be combined with {other}")
    if options.must_call:
        return Demand("tools", None, options)
    for name in fields:
        with _blaming(name):
            return Demand(name, _FIELDS[name](name, given[name]), options)
    strict = any(function.strict for function in options.callable)
    return Demand("tools", None, options) if strict else None


def check_length(field: str, text: str) -> str:
    check_chars(field, len(text))
    return text


def check_chars(field: str, chars: int) -> None:
    if chars > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(f"{field}: is too large; {MAX_GRAMMAR_CHARS} characters fit")


def json_rule(
    field: str,
    schema: dict[str, Any] | str,
    layout: Layout = USUAL_LAYOUT,
    budget: Budget | None = None,
) -> str:
    """The schemas of one request should share a `budget`."""
    check_bulk(field, schema, MAX_GRAMMAR_CHARS // 2, sys.getrecursionlimit())
    with _blaming(field):
        text = schema if isinstance(schema, str) else json.dumps(schema)
        if not isinstance(parsed := json.loads(check_length(field, text)), dict):
            raise ValueError("expected a JSON object")
        return "%json " + write_schema(parsed, layout, budget or Budget())


def _regex_rule(field: str, regex: str) -> str:
    check_text(field, check_length(field, regex))
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise ValueError("ends in the middle of an escape")
    return f"/{regex_to_lark(regex, 'dws')}/"


def _choice_rule(field: str, choices: list[str]) -> str:
    check_chars(field, sum(map(len, choices)) + len(choices))
    check_text(field, "".join(choices))
    # As one terminal, thousands of choices cost the parser no more than one does.
    listed = " | ".join(map(lark_string, choices))
    return f"%lark {{\nstart: CHOICE\nCHOICE: {listed}\n}}"


def _structured_rule(field: str, given: dict[str, Any]) -> str:
    check_bulk(field, given, MAX_GRAMMAR_CHARS // 2, sys.getrecursionlimit())
    outputs = msgspec.convert(given, StructuredOutputs)
    kind = outputs.kind()
    value = getattr(outputs, kind)
    write_json = partial(json_rule, field, layout=outputs.layout(), budget=Budget())
    match kind:
        case "json":
            return write_json(value)
        case "json_object":
            return write_json({"type": "object"})
        case "regex":
            return _regex_rule(field, value)
        case "choice":
            return _choice_rule(field, value)
        case "grammar":
            check_text(field, check_length(field, value))
            return nested_rule(value, write_json)
    raise ValueError(f"{kind} is not supported; for calls within text, use tools with strict")


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{field}: {error}") from None


_FIELDS: dict[str, Callable[[str, Any], str]] = {
    "json_schema": json_rule,
    "regex": _regex_rule,
    "structured_outputs": _structured_rule,
}
