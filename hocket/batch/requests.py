"""The input file. It is read twice, and never held in memory."""

import hashlib
import io
import itertools
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import fsspec
import msgspec
import numpy as np

from hocket.wire import MAX_BODY_BYTES


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # among the rows, from 0; blank lines are not rows
    line: int
    data: bytes | None  # None if the line is too long


class _Named(msgspec.Struct):
    custom_id: str


class RequestFile:
    def __init__(self, location: str) -> None:
        """Counts the rows, and finds those that repeat a `custom_id`."""
        self._filesystem, self._path = fsspec.url_to_fs(location)
        if not self._filesystem.isfile(self._path):
            raise FileNotFoundError(f"the input {location} is not a file")
        whole, names = hashlib.blake2b(digest_size=8), bytearray()
        self._sums = array("I")
        for row in self._read():
            if row.number == 0 and b"\0" in (row.data or b""):
                raise ValueError(f"{location} is not UTF-8 text; it may be UTF-16, or compressed")
            whole.update((row.data or b"") + b"\n")
            self._sums.append(zlib.crc32(row.data or b""))
            try:
                name = b"=" + msgspec.json.decode(row.data or b"", type=_Named).custom_id.encode()
            except (ValueError, RecursionError):
                name = b"%d" % row.number  # It will be refused for that, not as a repeat.
            names += hashlib.blake2b(name, digest_size=16).digest()
        self.fingerprint, self.count = whole.hexdigest(), len(names) // 16
        self.repeats = np.ones(self.count, bool)
        self.repeats[np.unique(np.frombuffer(names, "S16"), return_index=True)[1]] = False

    def rows(self) -> Iterator[Row]:
        """The same rows again: a result must never come from a row that was edited since."""
        for row, expected in itertools.zip_longest(self._read(), self._sums):
            if row is None or zlib.crc32(row.data or b"") != expected:
                raise ValueError("the input changed while the job ran")
            yield row

    def _read(self) -> Iterator[Row]:
        with self._filesystem.open(self._path, "rb") as file:
            # Bytes that are not UTF-8 pass through, to be refused with their own row.
            text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
            number = 0
            for line, content in enumerate(iter(lambda: text.readline(MAX_BODY_BYTES), ""), 1):
                whole = len(content) < MAX_BODY_BYTES or content.endswith("\n")
                rest = content
                while len(rest) == MAX_BODY_BYTES and not rest.endswith("\n"):
                    rest = text.readline(MAX_BODY_BYTES)
                # Files joined with `cat` have a byte-order mark in the middle.
                if content := content.removeprefix("\ufeff").strip():
                    data = content.encode(errors="surrogateescape") if whole else None
                    yield Row(number, line, data)
                    number += 1
