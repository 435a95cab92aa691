"""The input file. It is read twice, and never held in memory."""

import hashlib
import itertools
import re
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np

from hocket.batch.arrays import read_items
from hocket.batch.forms import other_form
from hocket.batch.rows import CUSTOM_ID, Row, parsed
from hocket.wire import MAX_BODY_BYTES

_OPENS_ROWS = re.compile(r"\[\s*(\{|$)")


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
        has_ids = False
        for row in self._read():
            whole.update((row.data or b"") + b"\n")
            self._sums.append(zlib.crc32(row.data or b""))
            try:
                name = b"=" + msgspec.json.encode(row.custom_id())
                has_ids = True
            except (ValueError, RecursionError):
                name = b"%d" % row.number  # It will be refused for that, not as a repeat.
            names += hashlib.blake2b(name, digest_size=16).digest()
        if not self._sums:
            raise ValueError(f"the input {location} has no rows")
        if not has_ids and (form := other_form(self._path)):
            raise ValueError(f"the input {location} {form}")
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

    def models(self) -> set[str | None]:
        """Those that the rows name, with None if a row names none. It reads the file again."""
        names = set()
        for row in self.rows():
            with suppress(ValueError, RecursionError):  # The row will be refused.
                names.add(row.model())
        return names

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
                cause = other_form(self._path) or error
                raise ValueError(f"the input {self._location} {cause}") from None


def _spans_lines(text: TextIO) -> bool:
    """Whether the file is an array or indented JSON, and not a row to a line."""
    lines = filter(None, (piece.strip() for piece in _pieces(text)))
    first = next(lines, "")
    if "\0" in first:
        raise ValueError("is not UTF-8 text")
    # A first line that the second does not continue is only a bad row.
    second = next(lines, "")
    if not first.startswith("["):
        return first == "{" and not second.startswith("{")
    if parsed(first) is None and _OPENS_ROWS.match(first):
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
        match = CUSTOM_ID.search(piece)
        for rest in pieces:
            match = match or CUSTOM_ID.search(rest)
            if _ends_line(rest):
                break
        if piece.strip():
            yield Row(next(numbers), line, None, f"{match[0]}," if match else "")


def _pieces(text: TextIO) -> Iterator[str]:
    """Lines, with those that are too long for a row cut up."""
    return iter(lambda: text.readline(MAX_BODY_BYTES), "")


def _ends_line(piece: str) -> bool:
    return len(piece) < MAX_BODY_BYTES or piece.endswith("\n")
