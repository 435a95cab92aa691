"""What `Client` and the server say to each other: a JSON request, then msgpack frames."""

import zlib
from typing import Any, Self

import msgspec
import numpy as np

from hocket.outputs import Chunk
from hocket.runtime.errors import InvalidRequestError

PREFIX = "/hocket/v1"
UPDATE_PATH = f"{PREFIX}/update_weights"
LOAD_LORA_PATH = f"{PREFIX}/load_lora"
UNLOAD_LORA_PATH = f"{PREFIX}/unload_lora"
SLEEP_PATH = "/sleep"
WAKE_PATH = "/wake_up"
MSGPACK = "application/vnd.msgpack"  # of frames, and of a request that uploads tensors
FINGERPRINT_HEADER = "x-hocket-fingerprint"  # the request runs on no other
GROUP_HEADER = "x-hocket-group"  # requests with the same share the engine as one
MAX_BODY_BYTES = 16 << 20
MAX_FILE_BYTES = 25 << 20  # of an image or of audio
MAX_UPLOAD_BYTES = 1 << 30  # of tensors


class Embeds(msgspec.Struct):
    """A prompt of embeddings."""

    shape: tuple[int, int]
    data: bytes  # fp32, little-endian

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls((len(array), array.shape[1]), array.astype("<f4").tobytes())

    def array(self) -> np.ndarray:
        try:
            return np.frombuffer(self.data, "<f4").reshape(self.shape)
        except ValueError as error:
            raise InvalidRequestError(f"prompt: {error}") from None


class Failure(msgspec.Struct, tag=True):
    status: int
    message: str
    code: str | None = None  # as in OpenAI's error body


class End(msgspec.Struct, tag=True):
    """Without it, a stream was cut off."""


Frame = list[Chunk] | Failure | End  # An empty list keeps the connection open.
FRAMES = msgspec.msgpack.Decoder(Frame)


def frame(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


def prompt_checksum(ids: list[int]) -> int:
    """A chat template may write the date, so a stream's prompt may differ when it is resumed."""
    return zlib.crc32(msgspec.msgpack.encode(ids))
