"""The rules of one grammar, and the Lark for a format's phrases and for the text between them."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import regex_to_lark

from hocket.chat.phrases import ID, INDEX, KEY, TAG
from hocket.grammar.demand import check_chars, json_rule
from hocket.grammar.document import Budget

TokenOf = Callable[[str], int | None]

_COPIES = 16  # of the largest grammar
_SLOTS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,4}/", KEY: "/[A-Za-z0-9_.-]{1,64}/"}
_SLOT = re.compile(f"({'|'.join(map(re.escape, _SLOTS))})")
# DeepSeek's tags have a token inside them.
_CANDIDATES = re.compile(rf"({TAG.pattern})"), re.compile(r"(\uff5c\w+\uff5c)")


class Rules:
    def __init__(self, token_of: TokenOf) -> None:
        self.lines: list[str] = []
        self._token_of = token_of
        self._names: dict[tuple[str, str, str], str] = {}
        self._chars = 0
        self._copied = 0
        self.budget = Budget()  # one for all the schemas of a request

    def add(self, kind: str, body: str, options: str = "") -> str:
        """Returns its name. In Lark's way, that is a terminal's if `kind` is in upper case."""
        if (kind, body, options) not in self._names:
            name = self._names[kind, body, options] = f"{kind}_{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
            self._chars += len(body)
            if kind != "answer":
                check_chars("tools", self._chars)
        return self._names[kind, body, options]

    def json(self, schema: dict[str, Any]) -> str:
        return self.add("json", json_rule("tools", schema, budget=self.budget))

    def copy(self, chars: int) -> None:
        """Counts work on a schema's text that may leave nothing in the grammar."""
        self._copied += chars
        check_chars("tools", self._copied // _COPIES)

    def is_token(self, text: str) -> bool:
        return self._token_of(text) is not None

    def has_token(self, text: str) -> bool:
        return any(map(self.is_token, self.pieces(text)))

    def pieces(self, text: str) -> list[str]:
        """Its tokens, its slots, and the text between them."""
        parts = _SLOT.split(text)
        for candidates in _CANDIDATES:
            parts = [
                piece
                for part in parts
                for piece in ([part] if self.is_token(part) else candidates.split(part))
            ]
        pieces = [""]
        for part in parts:
            if part in _SLOTS or self.is_token(part):
                pieces += [part, ""]
            else:
                pieces[-1] += part
        return list(filter(None, pieces))

    def text(self, phrase: str) -> str:
        return " ".join(map(self._piece, self.pieces(phrase)))

    def text_up_to(self, closer: str) -> str:
        """Any text, and then the first `closer`."""
        first, *rest = self.pieces(closer)
        if not any(map(self.is_token, [first, *rest])):
            # It closes with or without the white space before it, as it does for the parser.
            return self.add("text", f"/(?s:.*)/ {json.dumps(closer.lstrip())}", "[lazy]")
        free = self.text_without([closer.strip()])
        if self.is_token(first):
            return f"{free}? {self.text(closer)}"
        # The lexer is greedy, so text before the token is one lexeme with the free text.
        lead = self.add("LEAD", f"{free}? {json.dumps(first)}")
        return " ".join([lead, *map(self._piece, rest)])

    def text_without(self, anywhere: Iterable[str], at_start: Iterable[str] = ()) -> str:
        """A terminal of one character or more."""
        barred = [
            *(f"(?s:.*){_escaped(text)}(?s:.*)" for text in anywhere),
            *(rf"\s*{_escaped(text)}(?s:.*)" for text in at_start),
        ]
        return self.add("TEXT", " & ".join(["/(?s:.+)/", *(f"~/{each}/" for each in barred)]))

    def _piece(self, piece: str) -> str:
        if piece in _SLOTS:
            return _SLOTS[piece]
        token = self._token_of(piece)
        return json.dumps(piece, ensure_ascii=False) if token is None else f"<[{token}]>"


def _escaped(text: str) -> str:
    return regex_to_lark(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text))
