"""What the engine and a decoding process say to each other, and the limits that both keep."""

from msgspec import Struct

from hocket.runtime.messages import EncoderInput
from hocket.wire import MAX_FILE_BYTES

MAX_PIXELS = 64 << 20
MAX_SECONDS = 3600
MAX_SAMPLES = 1 << 29  # of all channels: an hour and a half of stereo at 48 kHz
SAMPLE_RATE = 16000
TOO_LARGE = f"a file may have at most {MAX_FILE_BYTES} bytes"


class BadFileError(ValueError):
    """Its message is for whoever sent the file."""


class File(Struct):
    data: bytes
    base64: bool = False


class ImageQuestion(Struct, tag=True):
    file: File


class AudioQuestion(Struct, tag=True):
    file: File
    positions: int  # of the encoder, which one window fills


class Image(Struct, tag=True):
    placeholder: str  # what a chat template writes for an image
    text: str  # what takes its place
    token: int  # of which that text has one for each of the inputs' rows
    inputs: list[EncoderInput]

    @property
    def nbytes(self) -> int:
        return sum(len(each.data) for each in self.inputs)


class Audio(Struct, tag=True):
    edges: list[float]  # seconds at which the windows begin, and the end
    windows: list[EncoderInput]


class Refusal(Struct, tag=True):
    reason: str
