"""Images, audio and ranking through a server, its clients, batch jobs and the docs' examples."""

import base64
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder

from hocket import Client, InvalidRequestError, TranscriptionParams
from hocket.cli.main import main
from tests.support import encoders, vision
from tests.support.encoders import audio_file, sound
from tests.support.engines import cases, running, whole
from tests.support.processes import ray_environment
from tests.support.servers import serving
from tests.support.sites import listening

DOCS = Path(__file__).parents[3] / "docs"
DOCUMENTS = ["A ferry.", "The post.", "Twelve cars and a pilot."]


def run_batch(model, tmp_path, url, *bodies):
    rows = [{"custom_id": str(i), "url": url, "body": body} for i, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert main(["batch", model, *files, "--executor", "local"]) == 0
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    return sorted(results, key=lambda row: row["custom_id"])


@pytest.mark.parametrize("on_ray", cases([False, True], quick=[False]))
async def test_audio_through_the_official_client(tmp_path, on_ray):
    folder = encoders.checkpoint("timed_whisper")
    wav = audio_file(sound(2.5))
    async with running(folder) as engine, AsyncExitStack() as stack:
        expected = await engine.transcribe(wav)
        timed = await engine.transcribe(wav, TranscriptionParams(timestamps=True))
        german = await engine.transcribe(wav, TranscriptionParams(language="de", translate=True))
        if on_ray:
            _, url = stack.enter_context(serving(folder, tmp_path / "log", "--device", "cpu"))
        else:
            url = (await stack.enter_async_context(listening(engine))).url
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0) as api:
            create = api.audio.transcriptions.create
            asked = {"model": folder, "file": ("a.wav", wav)}
            assert (await create(**asked, temperature=0)).text == expected.text
            assert await create(**asked, response_format="text") == expected.text + "\n"
            verbose = await create(
                **asked, response_format="verbose_json", timestamp_granularities=["segment"]
            )
            assert (verbose.language, verbose.duration) == (expected.language, 2.5)
            assert [each.end for each in verbose.segments] == [s.end for s in timed.segments]
            first = timed.segments[0]
            cue = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}\n"
            srt = await create(**asked, response_format="srt")
            assert srt.startswith("1\n" + cue.replace(".", ","))
            assert (await create(**asked, response_format="vtt")).startswith("WEBVTT\n\n" + cue)
            *deltas, done = [event async for event in await create(**asked, stream=True)]
            assert "".join(event.delta for event in deltas) == done.text == expected.text
            refused = {
                "file": {"file": ("a.mp3", b"no audio")},
                "timestamp_granularities": {"timestamp_granularities": ["word"]},
                "temperature": {"temperature": "hot"},
                "include": {"include": ["logprobs"]},
            }
            for field, wrong in refused.items():
                with pytest.raises(openai.BadRequestError) as error:
                    await create(**asked | wrong)
                assert error.value.param == field
        async with Client(url) as client:
            (tmp_path / "a.wav").write_bytes(wav)
            assert await client.transcribe(tmp_path / "a.wav") == expected
            params = TranscriptionParams(language="de", translate=True)
            assert await client.transcribe(wav, params) == german
            assert await client.transcribe(wav, TranscriptionParams(timestamps=True)) == timed
            with pytest.raises(InvalidRequestError, match="reads no files"):
                await client.transcribe(str(tmp_path / "a.wav"))
        async with aiohttp.ClientSession(url) as http:
            for kind in "multipart/form-data", "multipart/form-data; boundary=x":
                path = "/v1/audio/transcriptions"
                async with http.post(path, data=b"junk", headers={"Content-Type": kind}) as reply:
                    assert reply.status == 400


def test_audio_in_a_batch_job(tmp_path):
    url = "data:audio/wav;base64," + base64.b64encode(audio_file(sound(1))).decode()
    bodies = {"file": url}, {"file": url, "response_format": "text"}, {"file": "a.wav"}
    plain, text, bad = run_batch(
        encoders.checkpoint("whisper"), tmp_path, "/v1/audio/transcriptions", *bodies
    )
    assert text["response"]["body"] == {"text": plain["response"]["body"]["text"] + "\n"}
    assert "reads no files" in bad["error"]["message"]


def test_ranking_in_a_batch_job(tmp_path):
    folder = encoders.checkpoint("bert_ranker")
    body = {"query": "Who?", "documents": [*DOCUMENTS[:2], {"text": DOCUMENTS[2]}], "top_n": 2}
    ranked, bad = run_batch(folder, tmp_path, "/v1/rerank", body, body | {"documents": []})
    expected = CrossEncoder(folder).rank("Who?", DOCUMENTS, top_k=2)
    assert ranked["response"]["body"]["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(each["score"], abs=1e-5),
            "document": {"text": DOCUMENTS[each["corpus_id"]]},
        }
        for each in expected
    ]
    assert "documents: Expected" in bad["error"]["message"]


@pytest.mark.exhaustive
async def test_ranking_and_embedding_through_the_client(tmp_path):
    folder = encoders.checkpoint("bert")
    texts = [f"Text {number}. " * (number % 30) for number in range(300)]
    options = {"truncate_prompt_tokens": 40}
    async with running(folder) as engine:
        expected = (
            await engine.rerank("Who?", texts, **options),
            await engine.embed(texts, **options),
        )
    with serving(folder, tmp_path / "log", "--device", "cpu") as (_, url):
        async with Client(url) as client:
            np.testing.assert_allclose(
                await client.rerank("Who?", texts, **options), expected[0], atol=1e-5
            )
            np.testing.assert_allclose(await client.embed(texts, **options), expected[1], atol=1e-5)


@pytest.mark.exhaustive
async def test_images_through_both_clients(tmp_path):
    folder = vision.checkpoint("qwen3_vl")
    chat = vision.asking(vision.picture(), "What is it?")
    with serving(folder, tmp_path / "log", "--device", "cpu", "--tensor-parallel-size", "2") as (
        _,
        url,
    ):
        async with Client(url) as client:
            vision.assert_exact(folder, chat, await whole(client.chat(chat, vision.scored(5))))
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0) as api:
            asked = {"model": folder, "max_tokens": 5, "temperature": 0}
            reply = await api.chat.completions.create(messages=chat, **asked)
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.content\[1\]"):
                await api.chat.completions.create(messages=vision.asking("a", b"junk"), **asked)
    assert reply.usage.prompt_tokens == vision.inputs_of(folder, chat)["input_ids"].numel()


@pytest.mark.exhaustive
def test_images_in_a_batch_job(tmp_path):
    folder = vision.checkpoint("gemma3")
    chat = vision.asking(vision.picture(), "What is it?")
    bodies = [{"messages": each, "max_tokens": 2} for each in (chat, vision.asking(b"junk"))]
    good, bad = run_batch(folder, tmp_path, "/v1/chat/completions", *bodies)
    tokens = vision.inputs_of(folder, chat)["input_ids"].numel()
    assert good["response"]["body"]["usage"]["prompt_tokens"] == tokens
    assert "messages[0].content[0]" in bad["error"]["message"]


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", ["images", "encoder-decoders", "embeddings"])
def test_the_examples_run_on_their_real_models(page, tmp_path, shared_ray, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    vision.picture(200, 40).save(tmp_path / "photo.jpg")
    (tmp_path / "speech.mp3").write_bytes(audio_file(sound(1), format="MP3"))
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.S)
    assert examples
    for code in examples:
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, capture_output=True, cwd=tmp_path, env=ray_environment())
        assert done.returncode == 0 and done.stdout, done.stderr.decode()
