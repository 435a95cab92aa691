"""Whisper gives transformers' tokens, from any file of a stated kind."""

import asyncio
import io
import struct
from collections import Counter

import av
import numpy as np
import pytest
import torch

from hocket import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    Segment,
    Transcription,
    TranscriptionParams,
)
from hocket.media.audio import read_audio
from hocket.media.messages import BadFileError
from tests.support import encoders
from tests.support.checkpoints import EOS, edited
from tests.support.encoders import audio_file, sound, transcribed
from tests.support.engines import cases, running, until

LAYOUTS = {
    "whole": {},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on", "max_num_batched_tokens": 300},
    "small steps": {"max_num_batched_tokens": 3, "enable_prefix_caching": False},
    "hand-off": {"prefill_replicas": 1, "decode_replicas": 1, "speculative_model": "ngram"},
}


def tokens_of(segment):
    return [token for token in segment.token_ids if token != EOS]


def assert_transcribed(folder, samples, result, **options):
    for segment in result.segments:
        window = samples[round(segment.start * 16000) : round(segment.end * 16000)]
        tokens = tokens_of(segment)
        expected = transcribed(folder, window, **options)
        assert tokens == expected[: len(tokens)]
        # A language that is detected in the same sequence takes three tokens of `max_length`.
        assert len(tokens) >= min(len(expected), 21)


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

        refused = {"language": "xx", "temperature": -1, "prompt": "<|de|>", "timestamps": True}
        for field, wrong in refused.items():
            with pytest.raises(InvalidRequestError, match=f"^{field}"):
                await engine.transcribe(audio_file(long), TranscriptionParams(**{field: wrong}))
        with pytest.raises(InvalidRequestError, match="only audio"):
            await engine.complete(["a"])


@pytest.mark.parametrize(
    "keys",
    cases(
        [{"language": "<|fr|>"}, {"forced_decoder_ids": [[1, encoders.FRENCH]]}],
        quick=[{"language": "<|fr|>"}],
    ),
)
async def test_a_checkpoints_own_language_and_rules_hold(tmp_path, keys):
    source = encoders.checkpoint("whisper")
    folder = edited(source, tmp_path, "generation_config.json", no_repeat_ngram_size=1, **keys)
    async with running(folder) as engine:
        result = await engine.transcribe(audio_file(sound(1)))
    assert result.language == "fr"
    assert_transcribed(source, sound(1), result, language="fr", no_repeat_ngram_size=1)


async def test_the_language_is_never_sampled_and_a_whole_file_counts_as_held():
    async with running(encoders.checkpoint("whisper")) as engine:
        file = audio_file(sound(1))
        hot = (TranscriptionParams(temperature=seed % 4, seed=seed) for seed in range(8))
        results = await asyncio.gather(*(engine.transcribe(file, params) for params in hot))
        assert len({result.language for result in results}) == 1
        media = engine.validator._media
        async with engine._lifecycle.running.streams.paused():
            waiting = asyncio.create_task(engine.transcribe(audio_file(sound(5))))
            await until(lambda: media._held_bytes >= 5 * 16000 * 4)
        await waiting
        assert media._held_bytes == 0


async def test_an_admitted_file_runs_to_its_end_on_one_version_though_its_reader_stalls():
    folder = encoders.checkpoint("timed_whisper")
    file = audio_file(sound(6))
    params = TranscriptionParams(timestamps=True)
    async with running(folder, max_num_seqs=2, max_waiting_seqs=1) as engine:
        expected = await engine.transcribe(file, params)
        stages = engine.transcribing(file, params)
        whole = await anext(stages)
        assert await engine.update_weights(encoders.checkpoint("timed_whisper", 1)) == 1
        assert all([stage is whole async for stage in stages])
        assert whole == expected
        assert (await engine.transcribe(file, params)).weights_version == 1


async def test_a_burst_of_files_does_not_overfill_the_queue():
    file = audio_file(sound(1))
    folder = encoders.checkpoint("whisper")
    async with running(folder, max_num_seqs=2, max_waiting_seqs=1) as engine:
        burst = (Transcription.collect(engine.transcribing(file, None)) for _ in range(10))
        results = await asyncio.gather(*burst, return_exceptions=True)
    assert Counter(map(type, results)) == {Transcription: 3, OverloadedError: 7}


def test_a_space_at_a_segments_end_stays_in_the_text():
    whole = Transcription(language="en", duration=3)
    for start, text in enumerate([" One ", "two", " three "]):
        whole.add(Segment(start, start + 1, text, []))
    assert whole.text == "One two three"


async def test_silence_has_no_words_and_a_closed_engine_says_so():
    async with running(encoders.checkpoint("whisper")) as engine:
        result = await engine.transcribe(audio_file(np.zeros(48000, np.float32)))
        assert (result.text, result.segments, result.duration) == ("", [], 3)
        media = engine.validator._media
    with pytest.raises(EngineError, match="closed"):
        await media.audio(audio_file(sound(1)), 50)


def samples_of(audio):
    return np.concatenate(
        [np.frombuffer(window.source.data, np.float32) for window in audio.windows]
    )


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
    assert all(10 < window.samples / 16000 <= 30 for window in audio.windows)
    assert all(window.time(0) % 3 < 0.25 for window in audio.windows)


@pytest.mark.parametrize(("gain", "click"), [(1, 0), (1e-4, 0), (1, 1e6)])
def test_a_long_file_loses_its_silence_and_no_quiet_voice(gain, click):
    silence = np.zeros(40 * 16000, np.float32)
    samples = gain * np.concatenate([silence, sound(3), silence, 0.003 * sound(2), silence])
    samples[41 * 16000] = click
    audio = read_audio(audio_file(samples), 1500)
    spans = [time for window in audio.windows for time in (window.time(0), window.end)]
    assert spans == pytest.approx([39.5, 43.5, 82.5, 85.5], abs=0.1)
    assert audio.duration == 125


def test_files_as_recorders_and_pipes_leave_them_lose_nothing():
    def seconds(file):
        return read_audio(file, 1500).duration

    fading = np.concatenate([sound(1, rate=44100), np.zeros(4 * 44100, np.float32)])
    mp3 = audio_file(fading, 44100, "MP3")
    ogg = audio_file(fading, 44100, "OGG")
    assert seconds(mp3 + mp3) == pytest.approx(10, abs=0.2)
    assert seconds(ogg + audio_file(fading, 44100, "OGG")) == pytest.approx(10, abs=0.2)
    assert seconds(mp3[500:]) == pytest.approx(5, abs=0.2)  # no header, and a cut first frame
    wav = bytearray(audio_file(fading, 44100, subtype="PCM_16"))
    struct.pack_into("<I", wav, 40, 0)  # no length
    assert seconds(bytes(wav)) == pytest.approx(5, abs=0.01)
    wav = audio_file(sound(3), subtype="PCM_16")
    assert seconds(wav[: 44 + 40960 + 1]) == pytest.approx(1.28)  # within a sample
    aac = encoded(np.concatenate([np.zeros(160000, np.float32), sound(290)]), 16000, "adts", "aac")
    assert seconds(aac[:-50]) == pytest.approx(300, abs=0.2)  # Its first frames suggest an hour.


def encoded(samples, rate, format, codec, **options):
    file = io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        container.metadata["title"] = "Cafe au lait"
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate = rate
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "codec"), [("webm", "libopus"), ("ipod", "aac"), ("adts", "aac")]
)
def test_what_browsers_and_phones_record(format, codec):
    found = samples_of(read_audio(encoded(sound(2, rate=48000), 48000, format, codec), 1500))
    assert len(found) == pytest.approx(32000, abs=800)
    assert found.std() == pytest.approx(sound(2).std(), rel=0.1)


@pytest.mark.parametrize(
    ("format", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("ipod", "aac")]
)
def test_a_tag_need_not_be_utf8(format, codec):
    file = encoded(sound(1), 16000, format, codec)
    latin1 = file.replace(b"Cafe", "Café".encode("latin-1"))
    assert latin1 != file
    assert read_audio(latin1, 1500) == read_audio(file, 1500)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("flac", "flac", {}),
        ("mp3", "libmp3lame", {}),
        ("adts", "aac", {}),
        ("webm", "libopus", {"live": "1"}),  # with no length in its header
    ],
)
def test_too_long_a_file_is_refused_before_it_is_decoded(format, codec, options, monkeypatch):
    monkeypatch.setattr("hocket.media.audio.MAX_SECONDS", 3)
    fits, too_long = (
        encoded(sound(seconds), 16000, format, codec, **options) for seconds in (3, 5)
    )
    assert read_audio(fits, 1500).duration == pytest.approx(3, abs=0.1)
    monkeypatch.setattr("hocket.media.audio._frames", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadFileError, match="longer than 3 seconds"):
        read_audio(too_long, 1500)


def test_a_header_that_understates_the_length_does_not_lift_the_limit(monkeypatch):
    monkeypatch.setattr("hocket.media.audio.MAX_SECONDS", 3)
    flac = bytearray(audio_file(sound(5), format="FLAC"))
    struct.pack_into(">I", flac, 22, 16000)  # the count of samples
    with pytest.raises(BadFileError, match="longer than 3 seconds"):
        read_audio(bytes(flac), 1500)
    monkeypatch.setattr("hocket.media.audio._check_packets", lambda _: None)  # They may lie too.
    with pytest.raises(BadFileError, match="longer than 3 seconds"):
        read_audio(bytes(flac), 1500)


@pytest.mark.parametrize(
    ("format", "codec"), [("flac", "flac"), ("webm", "libopus"), ("ogg", "libopus")]
)
@pytest.mark.parametrize("start", [0, 8])
def test_a_piece_cut_from_too_long_a_recording_is_read(format, codec, start, monkeypatch):
    monkeypatch.setattr("hocket.media.audio.MAX_SECONDS", 3)
    recording = io.BytesIO(encoded(sound(10), 16000, format, codec))
    piece = io.BytesIO()
    with av.open(recording) as source, av.open(piece, "w", format) as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and start <= packet.pts * packet.time_base < start + 2:
                packet.stream = stream
                target.mux(packet)
    assert read_audio(piece.getvalue(), 1500).duration == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("byte", [0, 4, 5, 100, -1])  # from a frame's header to its checksum
def test_a_flac_file_with_a_damaged_frame_is_refused(byte):
    file = audio_file(sound(5), format="FLAC")
    with av.open(io.BytesIO(file)) as container:
        frames = [bytes(packet) for packet in container.demux() if packet.size]
    for frame in frames[5:-2]:
        damaged = bytearray(frame)
        damaged[byte] ^= 0xFF
        with pytest.raises(BadFileError, match="damaged"):
            read_audio(file.replace(frame, damaged), 1500)


def test_flac_files_that_were_joined_are_not_damaged_and_damage_has_its_time():
    first, second = (audio_file(sound(5, seed), format="FLAC") for seed in range(2))
    assert read_audio(first + second, 1500).duration == pytest.approx(10, abs=0.3)
    middle = len(first) // 2
    with pytest.raises(BadFileError, match=r"damaged after (1\.\d|2\.[0-5]) seconds"):
        read_audio(first[:middle] + bytes(1000) + first[middle + 1000 :], 1500)


@pytest.mark.parametrize("format", ["FLAC", "WAV", "MP3"])
def test_large_cover_art_does_not_hide_the_format(format):
    file = audio_file(sound(1), format=format)
    tag = b"ID3\3\0\0" + bytes([1, 0, 0, 0]) + bytes(2 << 20)  # Its size has 7 bits a byte.
    assert read_audio(tag + file, 1500) == read_audio(file, 1500)


def wav_with(offset, layout, *values):
    file = bytearray(audio_file(sound(1), subtype="PCM_16"))
    struct.pack_into(layout, file, offset, *values)
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not audio"),
        (b"RIFF" + bytes(40), "not audio"),
        (audio_file(sound(0)), "no samples"),
        (audio_file(np.array([0, np.nan], np.float32)), "NaN"),
        (audio_file(np.array([0, -1e25], np.float32)), "beyond"),
        (wav_with(24, "<II", 1, 2), "longer than 3600 seconds"),  # a sample a second
        (wav_with(20, "<H", 0x7777), "codec"),
        (audio_file(sound(1), format="FLAC")[:-900], "damaged"),
        (b"ffconcat version 1.0\nfile speech.wav\n", "not audio"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(BadFileError, match=cause):
        read_audio(file, 1500)
