"""A reply's text as its pieces come, for a parser that is written as a generator.

What a method decides never depends on where the pieces were cut: it waits until it is certain.
"""

import re
from collections.abc import Generator
from typing import NamedTuple, TypeVar

from hocket.chat.phrases import Found, Phrases

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # yields while it waits for the next piece

_SPACE = re.compile(r"\s*")


class Span(NamedTuple):
    start: int  # in characters, from the start of the reply
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Lexer:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # in `_text`, of the first character that has not been taken
        self._ended = False
        self._taken: list[str] = []
        self._position = 0  # the same place, in the reply

    def feed(self, text: str, last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = last

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters. There are fewer only at the end of the reply."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def take(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._taken.append(text)
        self._at += len(text)
        self._position += len(text)
        return text

    def take_run(self, run: re.Pattern[str]) -> str:
        """As much of it as has come."""
        match = run.match(self._text, self._at)
        return self.take(len(match[0])) if match and match[0] else ""

    def is_next(self, expected: str) -> Reading[bool]:
        while not self._text.startswith(expected, self._at):
            begun = self._text[self._at : self._at + len(expected)]
            if self._ended or not expected.startswith(begun):
                return False
            yield
        return True

    def take_if(self, expected: str) -> Reading[bool]:
        found = yield from self.is_next(expected)
        if found:
            self.take(len(expected))
        return found

    def take_space(self) -> Reading[str]:
        """Returns the character after the white space."""
        while (following := (yield from self.peek())).isspace():
            self.take_run(_SPACE)
        return following

    def match(self, phrases: Phrases) -> Reading[Found | None]:
        """The one that is next. It is not taken."""
        if not (yield from self.peek()):
            return None
        for phrase in phrases.each:
            while phrase.begun.match(self._text, self._at):
                whole = phrase.whole.match(self._text, self._at)
                if whole and (self._ended or not phrase.needs_end):
                    return phrase.found(whole)
                if self._ended:
                    break
                yield
        return None

    def take_text(self, stops: Phrases) -> Reading[Found | None]:
        """Takes some of the text that has come, unless one of `stops` is next."""
        begun = stops.begun.search(self._text, self._at)
        count = (begun.start() if begun else len(self._text)) - self._at
        found = None if count else (yield from self.match(stops))
        if found is None:
            self.take(count or 1)
        return found

    def drop(self, count: int) -> None:
        """Forgets so many characters, with all that has been taken."""
        self.take(count)
        self._taken.clear()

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
        """All that has not been taken, and then `text`."""
        span = Span(self._position, self._text[self._at :] + text)
        self._text = ""
        self._at = 0
        self._position = span.end
        return span
