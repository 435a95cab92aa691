"""What the engine and a decoding process say to each other, and the limits that both keep."""

import hashlib

from msgspec import Struct

from hocket.runtime.messages import EncoderInput
from hocket.wire import MAX_FILE_BYTES

MAX_PIXELS = 64 << 20
MAX_SECONDS = 3600
MAX_SAMPLES = 1 << 29  # of all channels: an hour and a half of stereo at 48 kHz
SAMPLE_RATE = 16000
SAMPLES_A_POSITION = 320  # of the encoder, and so between two timestamps
TOO_LARGE = f"a file may have at most {MAX_FILE_BYTES} bytes"
_SAMPLE_BYTES = 4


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


class Window(Struct):
    """As much of a file's sound as the encoder takes at once, or less."""

    start: int  # in samples
    source: EncoderInput

    @classmethod
    def of(cls, start: int, data: bytes, positions: int) -> "Window":
        return cls(start, EncoderInput(0, positions, hashlib.sha256(data).digest(), data))

    @property
    def samples(self) -> int:
        return len(self.source.data) // _SAMPLE_BYTES

    @property
    def end(self) -> float:
        return self.time(self.samples)

    def time(self, sample: int) -> float:
        """Of one of its own samples, in seconds from the file's start."""
        return (self.start + sample) / SAMPLE_RATE

    def after(self, sample: int) -> "Window":
        data = self.source.data[sample * _SAMPLE_BYTES :]
        return Window.of(self.start + sample, data, self.source.rows)


class Audio(Struct, tag=True):
    duration: float
    windows: list[Window]  # Silence may lie between them.


class Refusal(Struct, tag=True):
    reason: str
