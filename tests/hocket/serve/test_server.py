"""Keys, limits, clients that leave, and the server's end."""

import asyncio
import io
import os
import signal

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hocket import Client, InvalidRequestError, Result, wire
from hocket.cli.main import main
from hocket.serve.keys import Keys, digest
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import greedy, is_idle, prompt, stats_when, until, whole
from tests.support.processes import alive, beyond_loopback, family
from tests.support.servers import serving

ENDLESS = {"prompt": [5], "max_tokens": 60_000, "ignore_eos": True}


async def test_the_key_guards_every_route_but_health(server):
    posts = ["/v1/completions", "/v1/chat/completions", "/v1/embeddings"]
    posts += [f"{wire.PREFIX}/{name}" for name in ("generate", "chat", "embed", "update_weights")]
    routes = [("POST", path) for path in posts]
    routes += [
        ("GET", path) for path in ("/v1/models", "/v1/models/tiny", "/stats", "/metrics", "/")
    ]
    for headers in {}, {"Authorization": "Bearer usé"}, {"Authorization": "user"}:
        async with aiohttp.ClientSession(server.url, headers=headers) as http:
            for method, path in routes:
                async with http.request(method, path) as reply:
                    assert (reply.status, (await reply.json())["error"]["code"]) == (
                        401,
                        "invalid_api_key",
                    )
            async with http.get("/health") as reply:
                assert reply.status == 200


def test_without_an_admin_key_nobody_updates_weights():
    for keys in Keys(), Keys([digest("api_key", "user")]):
        with pytest.raises(PermissionError, match="no admin key"):
            keys.check([b"user"], admin_only=True)


async def test_a_bad_body_gets_openais_error(http):
    async def chunked():
        for _ in range(17):
            yield b" " * 2**20

    too_large = io.BytesIO(b" " * (wire.MAX_BODY_BYTES + 1))
    bodies = [b"", b"{", b"[]", b"\xff", b'{"a":' + b"[" * 10**5, b'{"prompt": "\\ud800"}', b"{}"]
    for body, status in [*((body, 400) for body in bodies), (too_large, 413), (chunked(), 413)]:
        async with http.post("/v1/completions", data=body) as reply:
            assert reply.status == status
            assert set((await reply.json())["error"]) == {"message", "type", "param", "code"}
    async with http.post("/v1/completions", data=b'\xef\xbb\xbf{"prompt": "hi"}\r\n') as reply:
        assert reply.status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefilling", "decoding"])
async def test_a_client_that_leaves_frees_all_its_choices(http, client, stage, stream):
    async def post(**changes):
        async with http.post("/v1/completions", json=ENDLESS | changes) as reply:
            await reply.read()

    blocker = asyncio.create_task(post(n=4, priority=-1) if stage == "queued" else asyncio.sleep(0))
    before = await stats_when(client, lambda stats: stats.running == 4 * (stage == "queued"))
    long = {"prompt": prompt(60_000), "max_tokens": 5000} if stage == "prefilling" else {}
    leaver = asyncio.create_task(post(n=3, stream=stream, **long))
    await stats_when(client, lambda stats: stats.running + stats.waiting == before.running + 3)
    leaver.cancel()
    after = await stats_when(
        client, lambda stats: stats.running + stats.waiting == before.running, 5
    )
    assert stage == "decoding" or after.prompt_tokens - before.prompt_tokens <= 4
    blocker.cancel()


async def test_a_full_queue_gets_a_429_and_closing_a_stream_empties_it(http, client):
    hog = client.generate([5], greedy(60_000, n=16))
    await anext(hog)
    for stream in False, True:
        async with http.post("/v1/completions", json={"prompt": "hi", "stream": stream}) as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    await hog.aclose()
    await stats_when(client, is_idle, 5)


async def test_a_reader_that_stops_and_a_huge_prompt_stall_nobody(http, client, llama):
    async with http.post("/v1/completions", json=ENDLESS | {"stream": True, "logprobs": 20}):
        huge = asyncio.create_task(whole(client.generate("ab " * 690_000)))
        await asyncio.sleep(0.1)
        reference.assert_greedy(llama, await whole(client.generate(prompt(5), greedy(5))))
        assert not huge.done()
        with pytest.raises(InvalidRequestError, match="2070001 tokens"):
            await huge


async def test_metrics_agree_with_stats(http, client):
    await client.complete([prompt(40)] * 2, greedy(4))
    stats = await stats_when(client, is_idle)
    async with http.get("/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    timed = (
        values["hocket_first_token_seconds_count"] + values["hocket_between_tokens_seconds_count"]
    )
    assert timed == values["hocket_completion_tokens_total"] == stats.completion_tokens
    assert values["hocket_cached_tokens_total"] == stats.cached_tokens > 0
    assert values["hocket_kv_tokens_capacity"] == stats.kv_tokens_total
    for name in "waiting", "kv_tokens_held", "preemptions_total", "split_steps_total":
        assert values[f"hocket_{name}"] == 0


def test_nothing_listens_or_connects_beyond_loopback(server):
    processes = family(server.process.pid)
    assert any("ServeReplica" in " ".join(process.cmdline()) for process in processes)
    assert beyond_loopback(processes) == []


async def test_only_the_admin_key_updates_weights(server, client, api, llama, retrained):
    with pytest.raises(PermissionError, match="admin key"):
        await client.update_weights(retrained)
    async with Client(server.url, "admin") as admin:
        with pytest.raises(InvalidRequestError, match="neither a folder"):
            await admin.update_weights("/no/such/folder")
        for version, source in enumerate([retrained, llama], 1):
            assert await admin.update_weights(source) == version
            reference.assert_greedy(source, await whole(client.generate(prompt(40), greedy(5))))
    reply = await api.completions.create(model="tiny", prompt="hi")
    assert reply.system_fingerprint == "weights-2"


@pytest.mark.exhaustive
async def test_sigterm_lets_open_requests_finish_and_leaves_nothing(llama, tmp_path):
    model, log = edited(llama, tmp_path / "model", max_position_embeddings=8192), tmp_path / "log"
    with serving(model, log, "--device", "cpu") as (process, url):
        async with Client(url) as client:
            processes, stream = family(process.pid), client.generate([5], greedy(1500))
            first = await anext(stream)
            process.terminate()  # To the command and then its group, as `timeout` does.
            os.killpg(process.pid, signal.SIGTERM)
            assert len(Result.of([first] + [chunk async for chunk in stream]).token_ids) == 1500
        assert process.wait(60) == 0
    await until(lambda: not alive(processes), 15)
    assert "Letting open requests finish" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_key_on_the_command_line_is_taken_off_it(server):
    """Ray records a job's command line."""
    assert "--api-key" not in " ".join(family(server.process.pid)[0].cmdline())


def test_a_port_in_use_is_one_message(server, llama, capsys):
    assert main(["serve", llama, "--port", server.url.rpartition(":")[2]]) == 1
    assert capsys.readouterr().err.startswith("hocket: cannot listen on 127.0.0.1")


def test_the_command_shows_the_stages_of_its_replicas_start(server):
    log = server.log.read_text()
    assert log.index("Loading the model on 1 CPU shard(s)") < log.index("Serving")
    assert log.count("Preparing a KV pool") == 1
