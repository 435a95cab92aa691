"""Decodes audio to one channel at 16 kHz, and cuts it where it is quiet into windows."""

import hashlib
import io
import math
from itertools import pairwise

import numpy as np
import soundfile
import soxr

from hocket.media.messages import MAX_SAMPLES, MAX_SECONDS, SAMPLE_RATE, Audio, BadFileError
from hocket.runtime.messages import EncoderInput

_SAMPLES_A_POSITION = 320
_BLOCK_SAMPLES = 1 << 20
_UNKNOWN_FRAMES = 1 << 62  # or more, in the header of a file that was written as a stream
_LEEWAY = 12  # A cut is sought within this fraction of a window, on each side of an even one.
_QUIET_SAMPLES = SAMPLE_RATE // 10


def read_audio(data: bytes, positions: int) -> Audio:
    samples = _decode(data)
    edges = _edges(samples, positions * _SAMPLES_A_POSITION)
    windows = []
    for start, stop in pairwise(edges):
        window = samples[start:stop].tobytes()
        windows.append(EncoderInput(0, positions, hashlib.sha256(window).digest(), window))
    return Audio([edge / SAMPLE_RATE for edge in edges], windows)


def _decode(data: bytes) -> np.ndarray:
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.frames < _UNKNOWN_FRAMES:
                _check_length(file, file.frames)
            samples = _read(file)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise BadFileError(f"it is not sound WAV, FLAC, MP3 or Ogg audio ({reason})") from None
    if not len(samples):
        raise BadFileError("the audio has no samples")
    if not np.isfinite(samples).all():
        raise BadFileError("the audio has samples that are NaN or infinite")
    return samples


def _read(file: soundfile.SoundFile) -> np.ndarray:
    """A block at a time, since a header may lie."""
    resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
    block_frames = min(_BLOCK_SAMPLES // file.channels, 60 * file.samplerate)
    parts = []
    frames = 0
    while True:
        block = file.read(block_frames, "float32", always_2d=True)
        frames += len(block)
        _check_length(file, frames)
        mono = block.mean(1)
        if file.samplerate != SAMPLE_RATE:
            mono = resampler.resample_chunk(mono, last=not len(block))
        parts.append(mono)
        if not len(block):
            return np.concatenate(parts)


def _check_length(file: soundfile.SoundFile, frames: int) -> None:
    if frames > MAX_SECONDS * file.samplerate:
        raise BadFileError(f"the audio is longer than {MAX_SECONDS} seconds")
    if frames * file.channels > MAX_SAMPLES:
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
