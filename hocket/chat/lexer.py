"""Cuts a reply into lexemes as its pieces come, for a parser that is written as a generator.

A lexeme is a marker, one sign of JSON, a line break, or a run of other white space or of text.
Only runs depend on where the pieces were cut, and no character is looked at twice.
"""

import re
from collections import deque
from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # yields while it waits for the next piece

_SIGNS = r'<{}\[\]":,;\\\n'
_OTHERS = rf"[{_SIGNS}]|[^\S\n]+|[^{_SIGNS}]*[^{_SIGNS}\s]"


class Span(NamedTuple):
    start: int  # in characters, from the start of the reply
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Lexer:
    def __init__(self, markers: Iterable[str]) -> None:
        """Each marker has one `<`, at its start."""
        self._markers = sorted(markers)
        self._pattern = re.compile("|".join([*map(re.escape, self._markers), _OTHERS]))
        self._waiting: deque[str] = deque()
        self._undecided = ""  # the start of what may be a marker
        self._ended = False
        self._taken: list[str] = []
        self._position = 0

    def feed(self, text: str, last: bool) -> None:
        text = self._undecided + text
        self._undecided = ""
        self._ended = last
        if not last and (start := text.rfind("<")) >= 0:
            end = text[start:]
            if any(marker.startswith(end) and marker != end for marker in self._markers):
                self._undecided = end
                text = text[:start]
        self._waiting.extend(self._pattern.findall(text))

    def peek(self) -> Reading[str]:
        """The next lexeme, or "" at the end of the reply."""
        while not self._waiting and not self._ended:
            yield
        return self._waiting[0] if self._waiting else ""

    def take(self) -> None:
        lexeme = self._waiting.popleft()
        self._taken.append(lexeme)
        self._position += len(lexeme)

    def take_if(self, expected: str) -> Reading[bool]:
        found = (yield from self.peek()) == expected
        if found:
            self.take()
        return found

    def take_space(self) -> Reading[str]:
        """Returns the lexeme after the white space."""
        while (lexeme := (yield from self.peek())).isspace():
            self.take()
        return lexeme

    def mark(self) -> int:
        """A place for `since`, which holds until the next `release`."""
        return len(self._taken)

    def since(self, mark: int) -> Span:
        text = "".join(self._taken[mark:])
        return Span(self._position - len(text), text)

    def release(self) -> Span:
        """All that has been taken since the last call."""
        span = self.since(0)
        self._taken.clear()
        return span

    def rest(self, text: str = "") -> Span:
        """All that has not been taken, and then `text`, which is not cut into lexemes."""
        span = Span(self._position, "".join([*self._waiting, self._undecided, text]))
        self._waiting.clear()
        self._undecided = ""
        self._position = span.end
        return span
