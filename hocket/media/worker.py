"""The program of a decoding process. Its arguments are a processor's folder and its options.

It hides torch, which transformers would otherwise spend seconds and memory on.
"""

import base64
import binascii
import os
import resource
import signal
import sys
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from hocket.media.messages import (
    TOO_LARGE,
    Audio,
    AudioQuestion,
    BadFileError,
    File,
    Image,
    ImageQuestion,
    Refusal,
)
from hocket.wire import MAX_FILE_BYTES, frame

_BYTES = 6 << 30
_CPU_SECONDS = 60  # for one file, and then the process ends


@cache
def _processor() -> Any:
    """Or else why there is none."""
    try:
        from hocket.media.images import Processor

        return Processor(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:  # transformers raises every kind.
        said = " ".join(str(error).replace(sys.argv[1], "the checkpoint").split())
        return f"the model's image processor does not load: {said[:300]}"


def _content(file: File) -> bytes:
    data = file.data
    if file.base64:
        try:
            # People wrap its lines, and leave its padding out.
            bare = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(bare + b"=" * (-len(bare) % 4), b"-_", validate=True)
        except binascii.Error as error:
            raise BadFileError(f"the data URL is not valid base64: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadFileError(TOO_LARGE)
    return data


def _answer(question: ImageQuestion | AudioQuestion) -> Image | Audio | Refusal:
    try:
        if isinstance(question, AudioQuestion):
            from hocket.media.audio import read_audio

            return read_audio(_content(question.file), question.positions)
        processor = _processor()
        return (
            Refusal(processor) if isinstance(processor, str) else processor(_content(question.file))
        )
    except BadFileError as error:
        return Refusal(str(error))


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library may print.
    questions = msgspec.msgpack.Decoder(ImageQuestion | AudioQuestion)
    while size := int.from_bytes(sys.stdin.buffer.read(4)):
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        answers.write(frame(_answer(questions.decode(sys.stdin.buffer.read(size)))))
        answers.flush()


if __name__ == "__main__":
    main()
