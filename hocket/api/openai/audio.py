"""Reads OpenAI's requests for a transcription or a translation, and writes their replies."""

import math
from functools import partial
from typing import Any, Literal

import msgspec

from hocket.api.body import Fields, Json
from hocket.api.requests import TranscriptionRequest
from hocket.outputs import Transcription
from hocket.params import TranscriptionParams
from hocket.runtime.errors import InvalidRequestError

_Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
_UNTIMED = ("json", "text")


def _read(translate: bool, fields: Fields) -> TranscriptionRequest:
    file = fields.need("file", Any)
    if not (isinstance(file, bytes) or (isinstance(file, str) and ":" in file)):
        raise InvalidRequestError("file: expected an upload or a URL; the server reads no files")
    if set(fields.take("timestamp_granularities", list[str], [])) - {"segment"}:
        raise InvalidRequestError('timestamp_granularities: only "segment" is supported')
    response_format = fields.take("response_format", _Format, "json")
    stream = fields.take("stream", bool, False, strict=False)
    if stream and response_format not in _UNTIMED:
        raise InvalidRequestError(f"stream: gives only text, and no {response_format}")
    params = TranscriptionParams(
        language=fields.take("language", str),
        prompt=fields.take("prompt", str),
        temperature=fields.take("temperature", float, strict=False),
        seed=fields.take("seed", int, strict=False),
        translate=translate,
        timestamps=fields.take("timestamps", bool, response_format not in _UNTIMED, strict=False),
    )
    return TranscriptionRequest(
        file=file,
        params=params,
        response_format=response_format,
        stream=stream,
    )


READERS = {
    "/v1/audio/transcriptions": partial(_read, False),
    "/v1/audio/translations": partial(_read, True),
}


def write_transcription(request: TranscriptionRequest, whole: Transcription) -> Json | str:
    usage = {"type": "duration", "seconds": math.ceil(whole.duration)}
    match request.response_format:
        case "json":
            return {"text": whole.text, "usage": usage}
        case "text":
            return whole.text + "\n"
        case "srt":
            return "".join(f"{number}\n{cue}" for number, cue in enumerate(_cues(whole, ","), 1))
        case "vtt":
            return "WEBVTT\n\n" + "".join(_cues(whole, "."))
    reply = msgspec.to_builtins(whole)
    for number, segment in enumerate(reply["segments"]):
        segment["id"] = number
    return reply | {
        "task": "translate" if request.params.translate else "transcribe",
        "usage": usage,
    }


def write_delta(text: str) -> Json:
    return {"type": "transcript.text.delta", "delta": text} | _chunk(text, None)


def write_done(text: str) -> Json:
    return {"type": "transcript.text.done", "text": text} | _chunk("", "stop")


def _chunk(text: str, finish_reason: str | None) -> Json:
    """vLLM's clients read an event so."""
    choice = {"delta": {"content": text}, "finish_reason": finish_reason, "stop_reason": None}
    return {"object": "transcription.chunk", "choices": [choice]}


def _cues(whole: Transcription, point: str) -> list[str]:
    """A blank line or an arrow in a cue's text would end it."""
    cues = []
    for segment in whole.segments:
        if text := " ".join(segment.text.split()).replace("-->", "- ->"):
            cues.append(
                f"{_time(segment.start, point)} --> {_time(segment.end, point)}\n{text}\n\n"
            )
    return cues


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
