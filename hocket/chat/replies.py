"""Parts a reply's text into thinking, answer and tool calls, however it is cut into pieces."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from hocket.chat.tools import END_THINK, PYTHON_TAG, THINK, CallFormat

_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_SIGNS = re.compile(r'\\.?|["{}<\n]', re.DOTALL)


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may have in it. By default it is all answer."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thought already
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    one_call: bool = False


@dataclass
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str = ""


@dataclass
class Piece:
    thinking: str = ""
    answer: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """Each state is a method that takes what it can of `_rest`, and gives the next state or None.

    Text is held back while it may be a marker, or white space before one. What only looks like a
    call stays in the answer.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._rest, self._last, self._piece = form, "", False, Piece()
        self._state: Callable[[], object] = self._opening if form.may_think else self._answer
        self._skipped = ""  # characters to drop until another comes
        self._depth, self._quoted = 0, False
        self.calls = 0
        if form.is_thinking:
            self._state, self._skipped = self._thinking, "\n"

    @property
    def called(self) -> bool:
        """Whether there are calls, and all are whole."""
        return self.calls > 0 and not self._depth

    def push(self, text: str, last: bool) -> Piece:
        self._rest, self._last, self._piece = self._rest + text, last, Piece()
        while True:
            self._rest = self._rest.lstrip(self._skipped)
            self._skipped = "" if self._rest else self._skipped
            following = self._state() if self._rest else None
            if not callable(following):
                return self._piece
            self._state = following

    def _opening(self) -> object:
        start = self._rest.lstrip()
        if start.startswith(THINK):
            self._rest, self._skipped = start.removeprefix(THINK), "\n"
            return self._thinking
        return None if THINK.startswith(start) and not self._last else self._answer

    def _thinking(self) -> object:
        text, found = self._until(END_THINK)
        self._piece.thinking += text
        if not found:
            return None
        self._rest = self._rest.lstrip().removeprefix(END_THINK)
        return self._gap

    def _gap(self) -> object:
        """One blank line parts thought and answer. Any more is the answer's own."""
        if self._rest == "\n" and not self._last:
            return None
        self._rest = self._rest.removeprefix("\n").removeprefix("\n")
        return self._answer

    def _answer(self) -> object:
        calls = self._form.calls
        if calls is None:
            return self._plain
        if not calls.opener:  # With no marker, a call can only come first.
            return self._call
        text, found = self._until(calls.opener)
        self._piece.answer += text
        return self._call if found else None

    def _plain(self) -> None:
        self._piece.answer += self._take(len(self._rest))

    def _call(self) -> object:
        assert self._form.calls is not None
        opener = self._form.calls.opener
        body = self._rest.lstrip().removeprefix(opener or PYTHON_TAG).lstrip()
        if (header := _HEADER.match(body)) and self._is_tool(header[1]):
            self._rest = body[header.end() :]
            self._open(header[1])
            return self._arguments
        try:
            call, end = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            if not self._last and not header and (body[:1] == "{" or PYTHON_TAG.startswith(body)):
                return None
            call, end = None, 0
        match call:
            case {"name": str(name)} if opener or (self._is_tool(name) and "parameters" in call):
                given = call.get("arguments") or call.get("parameters") or {}
                self._open(name)
                self._add(given if isinstance(given, str) else json.dumps(given))
                self._rest = body[end - 1 :]
                return self._closing
        if not opener:
            return self._plain
        self._piece.answer += self._take(self._rest.index(opener) + len(opener))
        return self._answer

    def _arguments(self) -> object:
        """Broken JSON ends at the next marker, and is passed on as it is."""
        end, whole = len(self._rest), False
        for sign in _SIGNS.finditer(self._rest):
            if sign[0] == "\\" and not self._last:  # What it escapes is still to come.
                end = sign.start()
            self._quoted = self._quoted != (sign[0] == '"') and sign[0] != "\n"
            if not self._quoted:
                self._depth += (sign[0] == "{") - (sign[0] == "}")
                self._depth *= sign[0] != "<"
            if whole := not self._depth:
                end = sign.start() if sign[0] == "<" else sign.end()
                break
        self._add(self._take(end))
        return self._closing if whole else None

    def _closing(self) -> object:
        assert self._form.calls is not None
        opener, closer = self._form.calls.opener, self._form.calls.closer
        # A model may forget the closer, or put two calls before one.
        found = re.search(
            rf'{closer}|(?={opener})|(?=(\{{\s*"name"))' if opener else "()}", self._rest
        )
        if not found:
            return None
        self._rest, self._skipped = opener * bool(found[1]) + self._rest[found.end() :], " \n;"
        return self._answer

    def _is_tool(self, name: str) -> bool:
        """A marked call of an unknown tool is still a call, which its caller can answer."""
        return name in self._form.names or bool(self._form.calls and self._form.calls.opener)

    def _open(self, name: str) -> None:
        if not (self.calls and self._form.one_call):
            self._piece.calls.append(CallPiece(self.calls, name))
        self.calls += 1

    def _add(self, arguments: str) -> None:
        pieces, index = self._piece.calls, self.calls - 1
        if index and self._form.one_call:
            return
        if not pieces or pieces[-1].index != index:
            pieces.append(CallPiece(index, None))
        pieces[-1].arguments += arguments

    def _until(self, marker: str) -> tuple[str, bool]:
        """Take the text up to `marker`, less the white space before it. Say if it is there."""
        rest, at = self._rest, self._rest.find(marker)
        if at < 0 and self._last:
            return self._take(len(rest)), False
        begun = next(n for n in range(len(marker) - 1, -1, -1) if rest.endswith(marker[:n]))
        return self._take(len(rest[: at if at >= 0 else len(rest) - begun].rstrip())), at >= 0

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken
