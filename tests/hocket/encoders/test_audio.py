"""Whisper gives transformers' tokens, from any file of a stated kind."""

import asyncio
import itertools
import struct

import numpy as np
import pytest
import torch

from hocket import InvalidRequestError, TranscriptionParams
from hocket.media.audio import read_audio
from hocket.media.messages import BadFileError
from tests.support import encoders
from tests.support.checkpoints import EOS
from tests.support.encoders import audio_file, sound, transcribed
from tests.support.engines import cases, running

LAYOUTS = {
    "whole": {},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on", "max_num_batched_tokens": 300},
    "small steps": {"max_num_batched_tokens": 3, "enable_prefix_caching": False},
    "hand-off": {"prefill_replicas": 1, "decode_replicas": 1, "speculative_model": "ngram"},
}


def tokens_of(segment):
    return [token for token in segment.token_ids if token != EOS]


def assert_transcribed(folder, samples, result, **options):
    """transformers' `max_length` leaves its prompt out, so its reply may go on for longer."""
    for segment in result.segments:
        window = samples[round(segment.start * 16000) : round(segment.end * 16000)]
        tokens = tokens_of(segment)
        expected = transcribed(folder, window, **options)
        assert len(tokens) > 8 or tokens == expected
        assert tokens == expected[: len(tokens)]


@pytest.mark.parametrize("layout", cases(list(LAYOUTS), quick=["split"]))
async def test_alone_and_in_a_mixed_batch(layout, device):
    folder = encoders.checkpoint("whisper")
    sounds = [sound(seconds, seed) for seed, seconds in enumerate([1, 0.3, 0.01, 0.8, 0.55])]
    async with running(folder, device=device, **LAYOUTS[layout]) as engine:
        results = await asyncio.gather(*(engine.transcribe(audio_file(each)) for each in sounds))
        for samples, result in zip(sounds, results, strict=True):
            assert_transcribed(folder, samples, result)

        params = TranscriptionParams(language="DE", translate=True, prompt="Names ")
        result = await engine.transcribe(audio_file(sounds[0]), params)
        prompt_ids = [encoders.BEFORE, *engine.validator.tokenizer.encode_now(" Names", False)]
        options = {"language": "de", "task": "translate", "prompt_ids": torch.tensor(prompt_ids)}
        assert_transcribed(folder, sounds[0], result, **options)

        long = sound(4.3)
        result = await engine.transcribe(audio_file(long))
        assert (len(result.segments), result.duration) == (5, 4.3)
        assert_transcribed(folder, long, result, language=result.language)
        assert result.text == "".join(segment.text for segment in result.segments).strip()

        for field, wrong in {"language": "xx", "temperature": -1, "prompt": "<|de|>"}.items():
            with pytest.raises(InvalidRequestError, match=f"^{field}"):
                await engine.transcribe(audio_file(long), TranscriptionParams(**{field: wrong}))
        with pytest.raises(InvalidRequestError, match="only audio"):
            await engine.complete(["a"])


def samples_of(audio):
    return np.concatenate([np.frombuffer(window.data, np.float32) for window in audio.windows])


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels", "error"),
    [
        ("WAV", "PCM_16", 44100, 2, 1e-3),
        ("WAV", "PCM_U8", 8000, 1, 1e-2),
        ("WAV", "PCM_24", 96000, 6, 1e-3),
        ("FLAC", "PCM_16", 22050, 1, 1e-3),
        ("MP3", None, 48000, 2, 2e-2),
        ("OGG", "VORBIS", 32000, 1, 2e-2),
        ("OGG", "OPUS", 48000, 2, 5e-2),
    ],
)
def test_each_format_at_any_rate_gives_the_same_sound(format, subtype, rate, channels, error):
    stored = np.repeat(sound(2, rate=rate)[:, None], channels, 1)
    found = samples_of(read_audio(audio_file(stored, rate, format, subtype), 1500))
    assert len(found) == 32000
    assert np.abs(found - sound(2)).mean() < error


@pytest.mark.parametrize("seconds", [30, 30.01, 59, 61, 200])
def test_a_long_file_is_cut_in_its_pauses_and_loses_nothing(seconds):
    samples = np.random.default_rng(0).normal(0, 0.1, int(seconds * 16000)).astype(np.float32)
    samples[np.arange(len(samples)) % 48000 < 4000] = 0
    audio = read_audio(audio_file(samples), 1500)
    assert np.array_equal(samples_of(audio), samples)
    assert all(10 < end - start <= 30 for start, end in itertools.pairwise(audio.edges))
    assert all(edge % 3 < 0.25 for edge in audio.edges[:-1])


def at_rate(rate):
    file = bytearray(audio_file(sound(1), subtype="PCM_16"))
    struct.pack_into("<II", file, 24, rate, 2 * rate)
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not sound WAV"),
        (b"RIFF" + bytes(40), "not sound WAV"),
        (audio_file(sound(0)), "no samples"),
        (audio_file(np.array([0, np.nan], np.float32)), "NaN"),
        (at_rate(1), "longer than 3600 seconds"),
        (audio_file(sound(1), format="FLAC")[:-900], "not sound WAV"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(BadFileError, match=cause):
        read_audio(file, 1500)
