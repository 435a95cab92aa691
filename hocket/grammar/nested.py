"""Makes a caller's grammar, in GBNF or Lark, one rule of a reply's grammar."""

import json
import re
from collections.abc import Callable
from typing import Any

from hocket.grammar.gbnf import gbnf_to_lark

_START = re.compile(r"^[ \t]*+[?!]?start[ \t]*+:(?!:=)", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?://|\#).*+ | "(?:[^"\\\n]|\\.)*+" | /(?:[^/\\]|\\.)++/
    | (?P<directive>%(?:json|regex|llguidance))\s*+
    | (?P<unenforced><[^\s<>]++> | \b(?:max_tokens|stop|temperature)(?=\s*+=))
    | (?P<unclosed>["/])
    | \w++ | (?s:.)""",
    re.VERBOSE,
)
_DEPTHS = {"{": 1, "}": -1}


def nested_rule(grammar: str, json_rule: Callable[[Any], str]) -> str:
    """`json_rule` writes the schemas within it. Raises `ValueError` to refuse it."""
    grammar = grammar.removeprefix("\ufeff")
    lark = _checked(grammar, json_rule) if _START.search(grammar) else gbnf_to_lark(grammar)
    return f"%lark {{\n{lark}\n}}"


def _checked(lark: str, json_rule: Callable[[Any], str]) -> str:
    parts = []
    depth = 0
    at = 0
    while depth >= 0 and (token := _TOKEN.match(lark, at)):
        at = token.end()
        if token["unenforced"]:
            raise ValueError(f"{token[0][:40]!r} is not supported in a grammar")
        if token["unclosed"]:
            raise ValueError(f"a {token[0]} is never closed")
        if not token["directive"]:
            depth += _DEPTHS.get(token[0], 0)
            parts.append(token[0])
            continue
        value, at = json.JSONDecoder().raw_decode(lark, at)
        if token["directive"] == "%json":
            parts.append(json_rule(value))
        elif token["directive"] == "%regex":
            parts.append(lark[token.start() : at])
        elif value:  # They would hold for the whole reply, and one allows invalid UTF-8.
            raise ValueError("%llguidance options are not supported")
    if depth:
        raise ValueError("its braces do not match")
    return "".join(parts)
