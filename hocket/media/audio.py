"""Decodes audio to one channel at 16 kHz, and cuts it where it is quiet into windows."""

import io
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import accumulate, groupby, pairwise

import av
import numpy as np
import soxr
from av.container import InputContainer

from hocket.media.messages import (
    MAX_SAMPLES,
    MAX_SECONDS,
    SAMPLE_RATE,
    SAMPLES_A_POSITION,
    Audio,
    BadFileError,
    Window,
)

# Some of FFmpeg's other formats are playlists, which would have it open files and URLs.
_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac,aiff",
    "protocol_whitelist": "none",
}
_ROUNDING_SECONDS = 1
_LEEWAY = 12  # A cut is sought within this fraction of a window, on each side of an even one.
_LOUDEST = 1e12  # The power of more would overflow.
_QUIET_SAMPLES = SAMPLE_RATE // 10
_SILENT = 1e-4  # of the file's peak, 80 dB below it: a muted microphone, and no distant voice
_MARGIN = SAMPLE_RATE // 2  # of silence that stays beside a sound
# These may have no header to tell their length, and tags or cut frames anywhere in them.
_BARE_STREAMS = ("mp3", "aac")


def read_audio(data: bytes, positions: int) -> Audio:
    samples = _decode(data)
    spans = list(pairwise(_edges(samples, positions * SAMPLES_A_POSITION)))
    if len(spans) > 1:  # A file of one window is heard as it is, as in transformers.
        spans = list(_sounding(samples, spans))
    windows = [Window.of(start, samples[start:stop].tobytes(), positions) for start, stop in spans]
    return Audio(len(samples) / SAMPLE_RATE, windows)


def _decode(data: bytes) -> np.ndarray:
    try:
        with _open(data) as file:
            _check_stated_length(file)
        with _open(data) as file:
            frames = _flac_frames(file) if file.format.name == "flac" else _frames(file)
            parts = list(_resampled(frames))
    except av.FFmpegError as error:
        raise BadFileError(
            "it is damaged, or is not audio in WAV, FLAC, MP3, Ogg, M4A, WebM, AAC or AIFF: "
            f"{error.strerror}"
        ) from None
    samples = np.concatenate([np.zeros(0, np.float32), *parts])
    if not len(samples):
        raise BadFileError("the audio has no samples")
    if not -_LOUDEST < samples.min() <= samples.max() < _LOUDEST:
        raise BadFileError(f"the audio has samples that are NaN, or beyond {_LOUDEST:g}")
    return samples


def _open(data: bytes) -> InputContainer:
    return av.open(io.BytesIO(data), "r", options=_OPTIONS)


def _check_stated_length(file: InputContainer) -> None:
    """By the header, or else by the lengths that the packets give. This may use the file up."""
    if not file.streams.audio:
        raise BadFileError("the file has no audio")
    stream = file.streams.audio[0]
    if stream.cctx is None:
        raise BadFileError("the audio is in a codec that FFmpeg does not decode")
    samples_a_second = stream.cctx.rate * stream.cctx.channels
    if file.duration and file.format.name not in _BARE_STREAMS:
        lengths = iter([file.duration / av.time_base])
    else:
        tick = float(stream.time_base)
        lengths = (tick * (packet.duration or 0) for packet in file.demux(stream))
    for seconds in accumulate(lengths):
        _check_length(seconds, seconds * samples_a_second)


def _frames(file: InputContainer) -> Iterator[av.AudioFrame]:
    """The limits are checked again as frames come, since a file may lie about its length."""
    may_be_cut = file.format.name in (*_BARE_STREAMS, "wav")  # That can end within a sample.
    seconds = 0.0
    samples = 0
    for packet in file.demux(audio=0):
        with suppress(av.InvalidDataError) if may_be_cut else nullcontext():
            for frame in packet.decode():
                seconds += frame.samples / frame.rate
                samples += frame.samples * frame.layout.nb_channels
                _check_length(seconds, samples)
                yield frame


def _flac_frames(file: InputContainer) -> Iterator[av.AudioFrame]:
    """FFmpeg would skip a damaged frame, or play it as noise. Each has a checksum and a number."""
    file.streams.audio[0].cctx.options = {"err_detect": "crccheck+explode"}
    end = None  # A piece that was cut from a longer file starts late.
    for frame in _frames(file):
        start = frame.pts or 0
        if end is not None and start > end:
            raise BadFileError(f"the audio is damaged at {end / frame.rate:.1f} seconds")
        end = start + frame.samples
        yield frame


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Files that were joined may change their format half way."""
    for (rate, *_), alike in groupby(frames, lambda f: (f.rate, f.format.name, f.layout.name)):
        as_floats = av.AudioResampler("flt")
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        for frame in alike:
            for floats in as_floats.resample(frame):
                mono = floats.to_ndarray().reshape(floats.samples, -1).mean(1)
                yield mono if rate == SAMPLE_RATE else resampler.resample_chunk(mono)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _check_length(seconds: float, samples: float) -> None:
    if seconds > MAX_SECONDS + _ROUNDING_SECONDS:
        raise BadFileError(f"the audio is longer than {MAX_SECONDS} seconds")
    if samples > MAX_SAMPLES:
        raise BadFileError(f"the audio's channels have more than {MAX_SAMPLES} samples in all")


def _edges(samples: np.ndarray, window: int) -> list[int]:
    """The windows are of about one length: in a last scrap of silence, Whisper would hear words."""
    leeway = window // _LEEWAY
    quiet = min(_QUIET_SAMPLES, leeway)
    edges = [0]
    while (left := len(samples) - edges[-1]) > window:
        even = edges[-1] + left // math.ceil(left / (window - leeway))
        energy = np.square(samples[even - leeway : even + leeway], dtype=np.float64).cumsum()
        quietest = int((energy[quiet:] - energy[:-quiet]).argmin())
        edges.append(even - leeway + quietest + quiet // 2)
    return [*edges, len(samples)]


def _sounding(samples: np.ndarray, spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Without silence at their ends, in which Whisper invents words and loses the time."""
    peak = max(samples.max(), -samples.min())
    silent = _SILENT * min(peak, 1)  # One wild sample must not make all others silence.
    for start, stop in spans:
        heard = start + np.flatnonzero(np.abs(samples[start:stop]) > silent)
        if len(heard):
            yield max(int(heard[0]) - _MARGIN, start), min(int(heard[-1]) + _MARGIN, stop)
