"""Decodes audio to one channel at 16 kHz, and cuts it where it is quiet into windows."""

import io
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import groupby, pairwise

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
_ID3_HEADER = 10
_ROUNDING_SECONDS = 1
_LEEWAY = 12  # A cut is sought within this fraction of a window, on each side of an even one.
_LOUDEST = 1e12  # The power of more would overflow.
_QUIET_SAMPLES = SAMPLE_RATE // 10
_SILENT = 1e-4  # of the file's peak, 80 dB below it: a muted microphone, and no distant voice
_MARGIN = SAMPLE_RATE // 2  # of silence that stays beside a sound
# Bare streams may have tags or cut frames anywhere in them, and WAV can end within a sample.
_MAY_BE_CUT = ("mp3", "aac", "wav")


def read_audio(data: bytes, positions: int) -> Audio:
    samples = _decode(_without_id3(data))
    spans = list(pairwise(_edges(samples, positions * SAMPLES_A_POSITION)))
    if len(spans) > 1:  # A file of one window is heard as it is, as in transformers.
        spans = list(_sounding(samples, spans))
    windows = [Window.of(start, samples[start:stop].tobytes(), positions) for start, stop in spans]
    return Audio(len(samples) / SAMPLE_RATE, windows)


def _without_id3(data: bytes) -> bytes:
    """FFmpeg takes whatever follows a tag with large cover art for MP3."""
    if not data.startswith(b"ID3") or len(data) < _ID3_HEADER:
        return data
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:_ID3_HEADER])))
    has_footer = data[5] & 0x10
    return data[_ID3_HEADER + size + (_ID3_HEADER if has_footer else 0) :]


def _decode(data: bytes) -> np.ndarray:
    try:
        with _open(data) as file:
            _check_packets(file)
        with _open(data) as file:
            parts = list(_resampled(_frames(file)))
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


def _check_packets(file: InputContainer) -> None:
    """Uses the file up. A header may give no length, or that of a recording that it is cut from."""
    if not file.streams.audio:
        raise BadFileError("the file has no audio")
    stream = file.streams.audio[0]
    if stream.cctx is None:
        raise BadFileError("the audio is in a codec that FFmpeg does not decode")
    samples_a_second = stream.cctx.rate * stream.cctx.channels
    tick = float(stream.time_base)
    is_flac = file.format.name == "flac"
    seconds = 0.0
    for packet in file.demux(stream):
        # Bytes that are no frame get no time. They are damage, or the header of a joined file.
        if is_flac and packet.size and packet.pts is None and b"fLaC" not in bytes(packet):
            raise BadFileError(f"the audio is damaged after {seconds:.1f} seconds")
        seconds += tick * (packet.duration or 0)
        _check_length(seconds, seconds * samples_a_second)


def _frames(file: InputContainer) -> Iterator[av.AudioFrame]:
    """The limits are checked again as frames come, since packets may lie about their lengths."""
    decoder = file.streams.audio[0].cctx
    if decoder.name == "flac":
        decoder.options = {"err_detect": "crccheck+explode"}
    may_be_cut = file.format.name in _MAY_BE_CUT
    seconds = 0.0
    samples = 0
    for packet in file.demux(audio=0):
        with suppress(av.InvalidDataError) if may_be_cut else nullcontext():
            for frame in packet.decode():
                seconds += frame.samples / frame.rate
                samples += frame.samples * frame.layout.nb_channels
                _check_length(seconds, samples)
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
