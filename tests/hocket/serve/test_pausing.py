"""Sleep, and updates that keep or end open streams, over HTTP and in `Client`."""

import asyncio

import aiohttp
import anthropic
import openai
import pytest
from safetensors.torch import load_file

from hocket import Client, EngineError, InvalidRequestError
from tests.hocket.serve.test_resuming import HI, cutting
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running, stats_when, until, whole
from tests.support.servers import serving
from tests.support.sites import listening
from tests.support.tools import TEMPLATES


@pytest.fixture(scope="module")
async def engine(llama, tmp_path_factory):
    model = edited(llama, tmp_path_factory.mktemp("long") / "model", max_position_embeddings=65536)
    async with running(model, served_model_name="m", chat_template=TEMPLATES["qwen"]) as engine:
        yield engine


async def test_a_request_waits_for_the_wake_and_the_server_stays_healthy(server, client):
    expected = await whole(client.generate(prompt(9), greedy(4)))
    headers = {"Authorization": "Bearer admin"}
    async with (
        aiohttp.ClientSession(server.url, headers=headers) as http,
        Client(server.url, "admin", max_concurrency=1) as admin,
    ):
        with pytest.raises(PermissionError, match="need the admin key"):
            await client.sleep()
        for path in "/sleep?level=3", "/sleep?mode=never", "/wake_up?tags=weights":
            assert (await http.post(path)).status == 400
        try:
            slept = await http.post("/sleep?level=1")
            assert await slept.json() == {"status": "sleeping", "level": 1}
            waiting = asyncio.create_task(whole(admin.generate(prompt(9), greedy(4))))
            await stats_when(client, lambda stats: stats.waiting)
            assert await client.is_sleeping() and (await http.get("/health")).status == 200
        finally:
            await admin.wake_up()  # though its one place is taken
        assert (await waiting).token_ids == expected.token_ids
        assert await (await http.get("/is_sleeping")).json() == {"is_sleeping": False}


async def test_each_api_says_in_its_own_terms_that_a_reply_was_aborted(engine):
    asked = {"model": "m", "extra_body": {"ignore_eos": True}}
    async with (
        listening(engine) as site,
        Client(site.url, "admin") as client,
        openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="none") as api,
        anthropic.AsyncAnthropic(base_url=site.url, api_key="none", timeout=60) as other,
    ):
        replies = asyncio.gather(
            api.chat.completions.create(messages=HI, max_tokens=60_000, **asked),
            api.responses.create(input=HI, max_output_tokens=60_000, **asked),
            other.messages.create(messages=HI, max_tokens=60_000, **asked),
        )
        await stats_when(engine, lambda stats: stats.running == 3)
        with pytest.raises(InvalidRequestError, match="mode: "):
            await client.update_weights(engine.config.model, "never")
        await client.update_weights(engine.config.model, "abort")
        chat, response, message = await replies
    assert chat.choices[0].finish_reason == "abort"
    assert (response.status, response.output[-1].status) == ("cancelled", "incomplete")
    assert message.stop_reason == "pause_turn"


async def test_a_kept_stream_names_each_version_and_is_resumed_on_the_new_one(
    engine, retrained, monkeypatch
):
    chunks = []
    before = engine.weights.number

    def have_both_moved_on():
        return {chunk.index for chunk in chunks if chunk.weights_version > before} == {0, 1}

    async def read(stream):
        async for chunk in stream:
            chunks.append(chunk)

    async with listening(engine) as site, Client(site.url, "admin") as client:
        cuts = cutting(monkeypatch, site, lambda: not cuts and have_both_moved_on())
        reading = asyncio.create_task(read(client.generate(prompt(9), greedy(60_000, n=2))))
        await until(lambda: chunks)
        await engine.update_weights(load_file(f"{retrained}/model.safetensors"), "keep")
        await until(lambda: cuts)
        await asyncio.sleep(0.02)
        seen = len(chunks)
        await until(lambda: len(chunks) > seen + 4 or reading.done())
        await client.update_weights(engine.config.model, "abort")
        await reading
    for index in 0, 1:
        own = [chunk for chunk in chunks if chunk.index == index]
        versions = [chunk.weights_version for chunk in own]
        assert versions == sorted(versions) and not any(chunk.later_versions for chunk in own)
        assert own[-1].usage.completion_tokens == sum(len(chunk.token_ids) for chunk in own)
    assert {chunk.weights_version for chunk in chunks} == {before, before + 1}


@pytest.mark.exhaustive
async def test_a_server_that_is_stopped_in_its_sleep_refuses_what_waits_and_ends(llama, tmp_path):
    flags = "--device", "cpu", "--executor", "local", "--enforce-eager", "--admin-key", "admin"
    with serving(llama, tmp_path / "log", *flags) as (process, url):
        async with Client(url, "admin", max_retries=0) as client:
            await client.sleep()
            waiting = asyncio.create_task(whole(client.generate(prompt(9), greedy(4))))
            await stats_when(client, lambda stats: stats.waiting)
            process.terminate()
            with pytest.raises(EngineError, match="closed"):
                await waiting
        assert await asyncio.to_thread(process.wait, 60) == 0
