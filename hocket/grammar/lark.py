"""Writes what a request demands of its reply as one grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from hocket.chat.replies import ReplyForm
from hocket.chat.tools import END_THINK, PYTHON_TAG, THINK, Function
from hocket.grammar.demand import Demand, check_chars, check_length, json_rule

# Forced text would be tokenised, and where that gives an added token, the match would fail.
_OPTIONS = '%llguidance {"no_forcing": true}'
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

TokenOf = Callable[[str], int | None]


def write_grammar(demand: Demand, form: ReplyForm, token_of: TokenOf) -> str:
    """`token_of` finds the markers that have a token of their own."""
    rules: list[str] = []

    def marker(text: str) -> str:
        return json.dumps(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def free_text(name: str, end: str) -> None:
        """The terminal NAME is text without `end`. The rule `name` is any of that, then `end`."""
        rules.append(
            f"{name.upper()}: /(?s:.+)/ & ~/(?s:.*){regex_to_lark(re.escape(end))}(?s:.*)/"
        )
        if token_of(end) is None:
            rules.append(f"{name}[lazy]: /(?s:.*)/ {marker(end)}")
        else:
            rules.append(f"{name}: {name.upper()}? {marker(end)}")

    options = demand.options
    ways = []
    if demand.answer is not None:
        rules.append(f"answer: {demand.answer}")
        ways.append("answer")
    if calls := form.calls:
        size = 0
        for i, function in enumerate(options.callable):
            # In JSON's own lexemes: the lexer is greedy, and a longer one would shut answers out.
            key = json.dumps('"name"')
            name = json.dumps(f'"{function.name}"')
            arguments = json.dumps(f'"{calls.key}"')
            head = f'"{{" {key} /: ?/ {name} /, ?/ {arguments} /: ?/'
            rules.append(f'call_{i}: {head} {_arguments(function, options.must_call)} "}}"')
            size += len(rules[-1])
            check_chars("tools", size)
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(options.callable))))
        rest = f'"\\n" call "\\n" {marker(calls.closer)}'
        if not calls.opener:  # Llama's template takes only one call in a message.
            ways.append("call" if token_of(PYTHON_TAG) is None else f"{marker(PYTHON_TAG)}? call")
            if not demand.binds_all:
                rules.append(rf"TALK: /(?s:.+)/ & ~/\s*(\{{|{re.escape(PYTHON_TAG)})(?s:.*)/")
                ways.append("TALK?")
        elif demand.binds_all:
            rules.append(f"marked: {marker(calls.opener)} {rest}")
            ways.append("marked" if options.one_call else 'marked ("\\n" marked)*')
        else:
            free_text("talk", calls.opener)
            ways.append(f"(talk {rest}){'?' if options.one_call else '*'} TALK?")

    thought = ""
    if form.is_thinking or (form.may_think and (demand.binds_all or token_of(THINK) is not None)):
        free_text("thought", END_THINK)
        thought = 'thought "\\n\\n"' if demand.binds_all else "thought"
        thought = thought if form.is_thinking else f"({marker(THINK)} {thought})?"
    space = '" " ' if demand.after_space else ""
    start = f"start: {space}{thought} ({' | '.join(ways)})"
    return check_length(demand.blame, "\n".join([_OPTIONS, start, *rules]))


def _arguments(function: Function, forced: bool) -> str:
    schema = function.parameters or _NO_PARAMETERS if forced or function.strict else {}
    return json_rule("tools", {"type": "object", **schema})
