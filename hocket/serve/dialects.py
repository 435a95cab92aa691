"""How each API frames a stream and writes an error. A request's path says which it speaks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hocket import wire
from hocket.api.anthropic.write import write_error
from hocket.api.body import Json
from hocket.api.responses.write import write_failure
from hocket.api.routes import MESSAGES_PATH, RESPONSES_PATH


@dataclass(frozen=True)
class Dialect:
    media_type: bytes  # of a stream
    item: Callable[[Any], bytes]
    failure: Callable[[int, Json, int], bytes]  # given a status, an error and the items sent
    keep_alive: bytes
    end: bytes
    error_body: Callable[[int, Json], Json] = lambda _, error: {"error": error}
    id_header: bytes | None = None  # where its clients look for a request's id, if not as usual


def _event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def _named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def count_named_events(stream: bytes) -> int:
    return stream.count(b"\ndata: ")


OPENAI = Dialect(
    b"text/event-stream",
    _event,
    lambda _, error, __: _event({"error": error}),
    b": keep-alive\n\n",
    b"data: [DONE]\n\n",
)
RESPONSES = replace(
    OPENAI,
    item=_named_event,
    failure=lambda _, error, sent: _named_event(write_failure(error, sent)),
    end=b"",
)
ANTHROPIC = replace(
    RESPONSES,
    failure=lambda status, error, _: _named_event(write_error(status, error)),
    error_body=write_error,
    id_header=b"request-id",
)
CLIENT = Dialect(
    wire.MSGPACK.encode(),
    lambda chunk: wire.frame([chunk]),
    lambda status, error, _: wire.frame(wire.Failure(status, error["message"], error["code"])),
    wire.frame([]),
    wire.frame(wire.End()),
)
_BY_PREFIX = {RESPONSES_PATH: RESPONSES, MESSAGES_PATH: ANTHROPIC, wire.PREFIX: CLIENT}


def dialect_of(path: str) -> Dialect:
    return next((each for prefix, each in _BY_PREFIX.items() if path.startswith(prefix)), OPENAI)
