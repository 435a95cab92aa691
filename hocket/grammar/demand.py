"""Reads what a request demands of its reply."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

from llguidance import regex_to_lark

from hocket.chat.bulk import check_bulk
from hocket.chat.tools import ChatOptions
from hocket.grammar.schemas import write_schema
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
    if "json_schema" in given and "regex" in given:
        raise InvalidRequestError("regex: cannot be combined with a JSON schema")
    if options.must_call:
        return Demand("tools", None, options)
    if "json_schema" in given:
        return Demand("json_schema", json_rule("json_schema", given["json_schema"]), options)
    if (regex := given.get("regex")) is not None:
        check_length("regex", regex)
        if (len(regex) - len(regex.rstrip("\\"))) % 2:
            raise InvalidRequestError("regex: ends in the middle of an escape")
        return Demand("regex", f"/{regex_to_lark(regex, 'dws')}/", options)
    strict = any(function.strict for function in options.callable)
    return Demand("tools", None, options) if strict else None


def check_length(field: str, text: str) -> str:
    check_chars(field, len(text))
    return text


def check_chars(field: str, chars: int) -> None:
    if chars > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(f"{field}: is too large; {MAX_GRAMMAR_CHARS} characters fit")


def json_rule(field: str, schema: dict[str, Any] | str) -> str:
    check_bulk(field, schema, MAX_GRAMMAR_CHARS // 2, sys.getrecursionlimit())
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        if not isinstance(parsed := json.loads(check_length(field, text)), dict):
            raise ValueError("expected a JSON object")
        return "%json " + write_schema(parsed)
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field}: {error}") from None
