"""One row of the input, and the request in it."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from hocket.api.body import Fields, Json, decode
from hocket.api.cells import with_numbers
from hocket.api.errors import TooLargeError
from hocket.api.routes import route_of
from hocket.runtime.errors import InvalidRequestError
from hocket.wire import MAX_BODY_BYTES

CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,4096}"|-?\d{1,100}(?=\s*[,}]))')
_NOT_FINITE = re.compile(rb":\s*(NaN|-?Infinity)\s*[,}]")
_QUOTED_CHARS = 40


class _Named(msgspec.Struct):
    custom_id: Any


class _Body(msgspec.Struct):
    model: str | None = None
    lora: str | None = None


class _Addressed(msgspec.Struct):
    body: _Body


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # among the rows, from 0; blank lines are not rows
    line: int
    data: bytes | None  # None if the line is too long
    excerpt: str = ""  # of such a line: what looks like its `custom_id`

    def custom_id(self) -> str | int:
        """It builds nothing of the body. Raises `ValueError` or `RecursionError`."""
        return _read_id(msgspec.json.decode(self._json, type=_Named).custom_id)

    def model(self) -> str | None:
        """Or its adapter. Like `custom_id`."""
        body = msgspec.json.decode(self._json, type=_Addressed).body
        return body.lora or body.model

    def request(self) -> tuple[str | int, str, Json]:
        """Its `custom_id`, route and body. Raises `InvalidRequestError`."""
        fields = Fields(self._decoded())
        custom_id = _read_id(fields.need("custom_id", Any))
        method = fields.take("method", str, "")
        if method.strip().upper() not in ("POST", ""):
            raise InvalidRequestError(f"method: must be POST, not {method[:_QUOTED_CHARS]!r}")
        path = fields.need("url", str).strip()
        route_of(path)  # Refuses one that no server has.
        body = with_numbers(fields.need("body", dict))
        if body.get("stream"):
            raise InvalidRequestError("stream: a batch cannot stream")
        return custom_id, path, body

    def readable_id(self) -> str | float | None:
        """The `custom_id` of a row that is refused, however broken the rest of it is."""
        text = self.excerpt if self.data is None else self._json.decode(errors="replace")
        if isinstance(whole := parsed(text), dict):
            found = whole.get("custom_id")
        else:
            match = CUSTOM_ID.search(text)
            found = parsed(match[1]) if match else None
        if isinstance(found, float):
            return found if math.isfinite(found) else None
        return found if isinstance(found, str | int) else None

    @property
    def _json(self) -> bytes:
        """Lines that were copied out of an array end in a comma."""
        return (self.data or b"").removesuffix(b",")

    def _decoded(self) -> Json:
        if self.data is None:
            raise TooLargeError(f"a row may have at most {MAX_BODY_BYTES} characters")
        try:
            return decode(self._json)
        except InvalidRequestError as error:
            if not self.data.startswith(b"{"):
                beginning = self.data[:_QUOTED_CHARS].decode(errors="replace")
                cause = f"a row must be a JSON object, and this begins {beginning!r}"
            elif "malformed" in str(error) and (number := _NOT_FINITE.search(self.data)):
                cause = f"{number[1].decode()} is not JSON; write null, as pandas' to_json does"
            else:
                raise
            raise InvalidRequestError(cause) from None


def parsed(text: str) -> object:
    """None if it is not JSON even to Python, which takes NaN and half an emoji."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _read_id(given: object) -> str | int:
    """A table's index is a whole number, which pandas may write as `7.0`."""
    if isinstance(given, str):
        return given
    try:
        return msgspec.convert(given, int, strict=False)
    except msgspec.ValidationError:
        raise InvalidRequestError("custom_id: must be a string or a whole number") from None
