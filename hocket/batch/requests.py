"""The input file. It is read twice, and never held in memory."""

import hashlib
import itertools
import json
import math
import re
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np

from hocket.batch.arrays import read_items
from hocket.wire import MAX_BODY_BYTES

_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,4096}"|-?\d{1,100}(?=\s*[,}]))')
_OPENS_ROWS = re.compile(r"\[\s*(\{|$)")


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # among the rows, from 0; blank lines are not rows
    line: int
    data: bytes | None  # None if the line is too long
    excerpt: str = ""  # of such a line: what looks like its `custom_id`

    def readable_id(self) -> str | float | None:
        """The `custom_id` of a row that is refused, however broken the rest of it is."""
        text = self.excerpt if self.data is None else self.data.decode(errors="replace")
        if isinstance(whole := _parsed(text), dict):
            found = whole.get("custom_id")
        else:
            match = _CUSTOM_ID.search(text)
            found = _parsed(match[1]) if match else None
        if isinstance(found, float):
            return found if math.isfinite(found) else None
        return found if isinstance(found, str | int) else None


class _Named(msgspec.Struct):
    custom_id: str


class RequestFile:
    def __init__(self, location: str, path: Path | None = None) -> None:
        """Counts the rows, and finds those that repeat a `custom_id`.

        `location` is the input as the user wrote it, and `path` is where it can be read.
        """
        self._location = location
        self._path = path or Path(location)
        if not self._path.is_file():
            raise FileNotFoundError(f"the input {location} is not a file")
        whole = hashlib.blake2b(digest_size=8)
        names = bytearray()
        self._sums = array("I")
        for row in self._read():
            whole.update((row.data or b"") + b"\n")
            self._sums.append(zlib.crc32(row.data or b""))
            try:
                name = b"=" + msgspec.json.decode(row.data or b"", type=_Named).custom_id.encode()
            except (ValueError, RecursionError):
                name = b"%d" % row.number  # It will be refused for that, not as a repeat.
            names += hashlib.blake2b(name, digest_size=16).digest()
        if not self._sums:
            raise ValueError(f"the input {location} has no rows")
        self.fingerprint = whole.hexdigest()
        self.count = len(self._sums)
        self.repeats = np.ones(self.count, bool)
        self.repeats[np.unique(np.frombuffer(names, "S16"), return_index=True)[1]] = False

    def rows(self) -> Iterator[Row]:
        """The same rows again: a result must never come from a row that was edited since."""
        for row, expected in itertools.zip_longest(self._read(), self._sums):
            if row is None or zlib.crc32(row.data or b"") != expected:
                raise ValueError("the input changed while the job ran")
            yield row

    def _read(self) -> Iterator[Row]:
        # Bytes that are not UTF-8 pass through, to be refused with their own row.
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as text:
            try:
                spans_lines = _spans_lines(text)
                text.seek(0)
                if spans_lines:
                    for number, (line, item) in enumerate(read_items(text, MAX_BODY_BYTES)):
                        yield Row(number, line, item.encode(errors="surrogateescape"))
                else:
                    yield from _lines(text)
            except ValueError as error:
                raise ValueError(f"the input {self._location} {error}") from None


def _spans_lines(text: TextIO) -> bool:
    """Whether the file is an array or indented JSON, and not a row to a line."""
    lines = filter(None, (piece.strip() for piece in _pieces(text)))
    first = next(lines, "")
    if "\0" in first:
        raise ValueError("is not UTF-8 text; it may be UTF-16, or compressed")
    # A first line that the second does not continue is only a bad row.
    second = next(lines, "")
    if not first.startswith("["):
        return first == "{" and not second.startswith("{")
    if _parsed(first) is None and _OPENS_ROWS.match(first):
        return True
    return not second or second.startswith("[")


def _lines(text: TextIO) -> Iterator[Row]:
    numbers = itertools.count()
    pieces = _pieces(text)
    for line, piece in enumerate(pieces, 1):
        if _ends_line(piece):
            # Files joined with `cat` have a byte-order mark in the middle.
            if content := piece.removeprefix("\ufeff").strip():
                yield Row(next(numbers), line, content.encode(errors="surrogateescape"))
            continue
        match = _CUSTOM_ID.search(piece)
        for rest in pieces:
            match = match or _CUSTOM_ID.search(rest)
            if _ends_line(rest):
                break
        if piece.strip():
            yield Row(next(numbers), line, None, f"{match[0]}," if match else "")


def _pieces(text: TextIO) -> Iterator[str]:
    """Lines, with those that are too long for a row cut up."""
    return iter(lambda: text.readline(MAX_BODY_BYTES), "")


def _ends_line(piece: str) -> bool:
    return len(piece) < MAX_BODY_BYTES or piece.endswith("\n")


def _parsed(text: str) -> object:
    """None if it is not JSON even to Python, which takes NaN and half an emoji."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
