"""Whisper's timestamps cut a transcription into phrases, and no sound goes unheard."""

import asyncio

import numpy as np
import pytest

from hocket import TranscriptionParams
from hocket.engine import transcription
from hocket.engine.segments import cut_segments
from hocket.media.messages import Window
from tests.support import encoders
from tests.support.encoders import audio_file, sound, transcribed
from tests.support.engines import cases, running

LAYOUTS = {
    "drafts": {"speculative_model": "ngram"},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on"},
    "hand-off": {"prefill_replicas": 1, "decode_replicas": 1},
}


def at(seconds):
    return 100 + round(seconds * 50)


@pytest.mark.parametrize(
    ("reply", "how", "segments", "rest"),
    [
        ([at(0)], "", [], None),
        ([at(0.5), 1, at(2), at(3), 2, 3, at(4)], "", [(10.5, 12, [1]), (13, 14, [2, 3])], None),
        ([at(0), 1, 2], "", [(10, 15, [1, 2])], None),
        ([at(0), 1, at(2)], "cut", [(10, 12, [1])], 12),
        ([at(0), 1, at(2), at(3)], "", [(10, 12, [1])], 12),
        ([at(0), 1, at(2), at(3), 2], "", [(10, 12, [1])], 12),
        ([at(0), 1, at(2), at(3), 2], "last", [(10, 12, [1]), (13, 15, [2])], None),
        ([at(0), 1, at(4.6), at(4.6)], "", [(10, 14.6, [1])], None),
        ([at(1), 1, at(6), at(6), 2, at(7), at(8), 3], "", [(11, 15, [1, 2, 3])], None),
        ([at(6), 1, at(7)], "", [(10, 15, [1])], None),
    ],
)
def test_a_reply_is_cut_at_its_times_and_what_it_left_is_heard_again(reply, how, segments, rest):
    samples = sound(5)
    window = Window.of(160000, samples.tobytes(), 1500)

    def text(tokens):
        return [token for token in tokens if token < at(0)]

    found, left = cut_segments(reply, window, at(0), text, how != "cut", how == "last")
    assert [(each.start, each.end, each.text) for each in found] == segments
    assert (left and left.time(0)) == rest
    if left:
        assert left.source.data == samples[(rest - 10) * 16000 :].tobytes()
        assert left.source.digest != window.source.digest


@pytest.mark.parametrize("layout", cases(list(LAYOUTS), quick=["drafts"]))
async def test_each_pass_has_transformers_tokens(layout, device, monkeypatch, random_drafts):
    folder = encoders.checkpoint("timed_whisper")
    passes = []

    def recorded(reply, window, *rest):
        passes.append((reply, window))
        return cut_segments(reply, window, *rest)

    monkeypatch.setattr("hocket.engine.segments._LEAST_SAMPLES", 1600)  # A window has only 1 s.
    monkeypatch.setattr(transcription, "cut_segments", recorded)
    params = TranscriptionParams(language="fr", timestamps=True)
    files = [audio_file(sound(seconds, seed)) for seed, seconds in enumerate([1, 0.7, 2.5])]
    async with running(folder, device=device, **LAYOUTS[layout]) as engine:
        results = await asyncio.gather(*(engine.transcribe(file, params) for file in files))
    assert len(passes) > 5  # the windows
    for reply, window in passes:
        samples = np.frombuffer(window.source.data, np.float32)
        expected = transcribed(folder, samples, language="fr", return_timestamps=True)
        assert reply == expected
    for result in results:
        times = [time for each in result.segments for time in (each.start, each.end)]
        assert times == sorted(times)
        assert times[-1] <= result.duration
