"""What `Client` and the server say to each other: a JSON request, then msgpack frames."""

from typing import Any

import msgspec

from hocket.outputs import Chunk

PREFIX = "/hocket/v1"
MAX_BODY_BYTES = 16 << 20


class Failure(msgspec.Struct, tag=True):
    status: int
    message: str


class End(msgspec.Struct, tag=True):
    """Without it, a stream was cut off."""


Frame = list[Chunk] | Failure | End


def frame(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body
