"""Reads a multipart form, in which OpenAI's clients upload audio, as if it were a JSON body."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from hocket.runtime.errors import InvalidRequestError
from hocket.wire import MAX_FILE_BYTES

MAX_FORM_BYTES = MAX_FILE_BYTES + (1 << 20)
_MAX_FIELDS = 64
_PIECE_BYTES = 16 << 10


class _InMemory(MultiPartParser):
    spool_max_size = MAX_FORM_BYTES


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def decode_form(headers: Headers, body: bytes) -> dict[str, Any]:
    """A file becomes its bytes, and the fields that are named `name[]` a list."""
    try:
        form = await _InMemory(headers, _pieces(body), max_files=1, max_fields=_MAX_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequestError(f"expected a multipart form: {error}") from None
    fields: dict[str, Any] = {}
    for name in form:
        values = [
            each if isinstance(each, str) else await each.read() for each in form.getlist(name)
        ]
        fields[name.removesuffix("[]")] = values if name.endswith("[]") else values[-1]
    await form.close()
    return fields


async def _pieces(body: bytes) -> AsyncGenerator[bytes, None]:
    for first in range(0, len(body), _PIECE_BYTES):
        yield body[first : first + _PIECE_BYTES]
        await asyncio.sleep(0)  # The parser is in Python, and other callers' streams go on.
