"""Finds rows that may span lines: the items of JSON arrays, and indented objects."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

_CHUNK_CHARS = 1 << 16
_BETWEEN = re.compile(r"[ \t\n,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # A fault inside a row is that row's alone.


def read_items(text: TextIO, most_chars: int) -> Iterator[tuple[int, str]]:
    """Each row's first line, and its text. Only a row at a time is held in memory."""
    window = _Window(text)
    in_array = False
    while sign := window.next_sign():
        if sign == ("]" if in_array else "["):
            in_array = not in_array
            window.take(1)
        else:
            line = window.line
            yield line, window.take(window.value_length(most_chars))
    if in_array:
        raise ValueError(f"ends at line {window.line}, before the `]` of its JSON array")


class _Window:
    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._held = ""
        self._at = 0
        self.line = 1

    def take(self, count: int) -> str:
        taken = self._held[self._at : self._at + count]
        self._at += count
        self.line += taken.count("\n")
        return taken

    def next_sign(self) -> str:
        """Skips to the next value or bracket, and gives its first character; none at the end."""
        while True:
            between = _BETWEEN.match(self._held, self._at)
            assert between is not None
            self.take(len(between[0]))
            if self._at < len(self._held) or not self._extend():
                return self._held[self._at : self._at + 1]

    def value_length(self, most_chars: int) -> int:
        while True:
            try:
                end = _DECODER.raw_decode(self._held, self._at)[1]
            except json.JSONDecodeError as error:
                line = self.line + self._held.count("\n", self._at, error.pos)
                # No token spans lines, so only a fault in the last one can be the window's edge.
                in_last_line = "\n" not in self._held[error.pos :]
                if in_last_line and len(self._held) - self._at > most_chars:
                    raise ValueError(
                        f"has a row at line {self.line} that is broken, "
                        f"or longer than {most_chars} characters"
                    ) from None
                if not in_last_line or not self._extend():
                    raise ValueError(f"is not valid JSON at line {line}: {error.msg}") from None
            except RecursionError:
                raise ValueError(f"is nested too deeply at line {self.line}") from None
            else:
                length = end - self._at
                if end < len(self._held) or not self._extend():  # A number may go on.
                    return length

    def _extend(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        more = self._text.read(max(_CHUNK_CHARS, len(self._held) - self._at))
        self._held = self._held[self._at :] + more
        self._at = 0
        return bool(more)
