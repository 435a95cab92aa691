import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import numpy as np
import pytest
from aiohttp import web

from hocket import (
    Chunk,
    Client,
    ContextLengthError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    WeightsChangedError,
    wire,
)
from hocket.bench.server import free_port
from hocket.bench.workloads import WORKLOADS, Workload
from hocket.cli.main import build_parser
from tests.support import reference
from tests.support.engines import greedy, prompt, running, whole


async def test_results_and_errors_are_the_engines(client, llama):
    prompts = [prompt(length) for length in range(1, 13)]
    results = await client.complete(
        [np.array(p) for p in prompts], greedy(5, logprobs=2, prompt_logprobs=0)
    )
    assert [result.prompt_token_ids for result in results] == prompts
    for result in results:
        reference.assert_greedy(llama, result)
    assert await client.embed(prompts) == [reference.embedding(llama, ids) for ids in prompts]
    (embedded,) = await client.complete([reference.embeds(llama, prompts[8])], greedy(5))
    assert embedded.token_ids == results[8].token_ids
    assert len((await client.stats()).shards) == 1
    for bad, field in ([[5], [-1]], r"prompt.*prompts\[1\]"), (["\ud800"], "prompt"):
        with pytest.raises(InvalidRequestError, match=field):
            await client.complete(bad)
    with pytest.raises(InvalidRequestError, match="temperature"):
        await client.complete(["hi"], greedy(1, temperature=float("nan")))


async def test_vllms_fields_and_chat_options_reach_the_server(client, llama):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ab"}]
    few = {"allowed_token_ids": [0, 66, 67], "logit_bias": {0: 3}}
    asked = [
        greedy(9, **few, bad_words=["aa", "bb"], skip_special_tokens=False, priority=-1),
        greedy(9, allowed_token_ids=[66], stop="aa", include_stop_str_in_output=True),
        greedy(9, allowed_token_ids=[66], stop_token_ids=[66], add_special_tokens=True),
        greedy(2, truncate_prompt_tokens=4, truncation_side="right"),
    ]
    async with running(llama) as engine:
        expected = await engine.complete([chat] * 4, asked, continue_final_message=True)
    results = await client.complete([chat] * 4, asked, continue_final_message=True)
    for name in "prompt_token_ids", "token_ids", "text", "stop_reason":
        assert [getattr(r, name) for r in results] == [getattr(r, name) for r in expected]
    assert [result.stop_reason for result in results] == [None, "aa", 66, None]


async def test_a_full_context_has_its_own_error_with_its_sizes(client):
    with pytest.raises(ContextLengthError, match=r"prompts\[0\]") as failure:
        await client.complete([prompt(9)], greedy(65530))
    error = failure.value
    assert (error.context, error.prompt_tokens, error.max_tokens) == (65536, 9, 65530)
    long, bad = await client.embed([[5] * 65537, [-1]], return_exceptions=True)
    assert (long.context, long.prompt_tokens, long.max_tokens) == (65536, 65537, None)
    assert type(bad) is InvalidRequestError


def test_using_it_loads_neither_torch_nor_ray(server):
    code = f"""
import asyncio, sys, hocket
async def main():
    async with hocket.Client({server.url!r}, "user") as client:
        await client.complete(["hi"])
asyncio.run(main())
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_chat_and_bench_take_a_url(server, client, capsys, monkeypatch):
    command = [sys.executable, "-m", "hocket", "chat", server.url, "--api-key", "user"]
    done = subprocess.run(
        [*command, "--temperature", "0", "--max-tokens", "5"], input=b"hi\n", capture_output=True
    )
    expected = await whole(
        client.chat([{"role": "user", "content": "hi"}], greedy(5, ignore_eos=False))
    )
    assert done.stdout.decode() == expected.text + "\n"

    monkeypatch.setitem(WORKLOADS, "chat", Workload(4, 2, 8, 4))
    monkeypatch.setenv("HOCKET_API_KEY", "user")
    arguments = build_parser().parse_args(
        ["bench", f"{server.url}/v1", "--workload", "chat", "--json"]
    )
    await arguments.run(arguments)
    row = json.loads(capsys.readouterr().out)
    assert row["tokens_per_second"] * row["seconds"] == pytest.approx(16)


@asynccontextmanager
async def scripted(*replies, **options):
    """A server that gives these replies in turn, and the ports that its requests came from."""
    ports = []

    async def handle(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        reply = replies[len(ports) - 1]
        if reply == "drop":
            request.transport.abort()
        if reply == "hang":
            await asyncio.sleep(0.5)
        if isinstance(reply, tuple):  # a frame at a time
            slow = web.StreamResponse()
            await slow.prepare(request)
            for frame in reply:
                await slow.write(wire.frame(frame))
                await asyncio.sleep(0.1)
            return slow
        if isinstance(reply, list):
            return web.Response(body=b"".join(map(wire.frame, reply)))
        return web.Response(status=reply if isinstance(reply, int) else 200)

    runner, port = web.ServerRunner(web.Server(handle)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    async with Client(f"http://127.0.0.1:{port}", **{"max_retries": 2} | options) as client:
        yield client, ports
    await runner.cleanup()


TEXT = [Chunk(text="a")]


async def test_a_request_that_has_given_nothing_is_retried_and_connections_are_pooled():
    async with scripted("drop", 503, [TEXT, wire.End()], [TEXT, wire.End()]) as (client, ports):
        assert [(await whole(client.generate("hi"))).text for _ in range(2)] == ["a", "a"]
    assert ports[2] == ports[3]


@pytest.mark.parametrize(
    ("replies", "error"),
    [
        ([[TEXT]], EngineError),
        ([[TEXT, wire.Failure(503, "a shard died")]], EngineError),
        ([[[], wire.Failure(400, "too long", "context_length_exceeded")]], ContextLengthError),
        (["hang"], RequestTimeoutError),
        ([400], InvalidRequestError),
        ([401], PermissionError),
        ([429] * 3, OverloadedError),
    ],
)
async def test_a_stream_is_never_doubled_and_retries_are_bounded(replies, error):
    async with scripted(*replies, timeout=0.3) as (client, ports):
        with pytest.raises(error):
            await whole(client.generate("hi"))
    assert len(ports) == len(replies)


async def test_complete_waits_for_room():
    async with scripted(429, 429, [TEXT, wire.End()], max_retries=0) as (client, _):
        assert [result.text for result in await client.complete(["hi"])] == ["a"]


@pytest.mark.parametrize("reply", ["drop", 503])
async def test_an_update_that_may_have_happened_is_not_sent_again(reply):
    async with scripted(reply) as (client, ports):
        with pytest.raises(EngineError):
            await client.update_weights("somewhere")
    assert len(ports) == 1


@pytest.mark.parametrize("url", ["localhost:8000", "127.0.0.1", "ftp://host", "http://", ""])
def test_a_url_without_its_scheme_is_refused_at_once(url):
    with pytest.raises(ValueError, match="must begin with http"):
        Client(url)


async def test_a_server_that_was_never_there_is_not_waited_for():
    async with Client(f"http://me:secret@127.0.0.1:{free_port()}", max_retries=1) as client:
        with pytest.raises(EngineError, match=r"connection to http://127\S+ failed") as failure:
            await client.stats()
    assert "secret" not in str(failure.value) and not isinstance(failure.value, TimeoutError)


@pytest.mark.parametrize("bypass", [False, True])
async def test_the_environments_proxy_is_used_unless_the_host_is_exempt(monkeypatch, bypass):
    reply = [TEXT, wire.End()]
    async with scripted(reply) as (proxy, proxied), scripted(reply) as (target, direct):
        monkeypatch.setenv("http_proxy", proxy._connection.name)
        monkeypatch.setenv("no_proxy", "127.0.0.1" if bypass else "other")
        async with Client(target._connection.name) as client:
            assert (await whole(client.generate("hi"))).text == "a"
    assert (len(direct), len(proxied)) == ((1, 0) if bypass else (0, 1))


async def test_a_refusal_that_came_after_keep_alives_is_retried():
    late = [[], wire.Failure(429, "the queue is full")]
    vector = [[Chunk(embedding=[1.0])], wire.End()]
    async with scripted(late, [TEXT, wire.End()], late, vector) as (client, _):
        assert (await client.complete(["hi"]))[0].text == "a"
        assert await client.embed(["hi"]) == [[1.0]]


async def test_a_gap_among_texts_is_named():
    async with scripted() as (client, _):
        errors = await client.embed([None, float("nan")], return_exceptions=True)
    assert [str(error).partition(",")[0] for error in errors] == ["input: is None", "input: is nan"]


@pytest.mark.parametrize("max_retries", [0, 2])
async def test_an_embeddings_late_refusals_use_up_its_retries(max_retries):
    late = [[], wire.Failure(429, "the queue is full")]
    async with scripted(*[late] * 9, max_retries=max_retries) as (client, ports):
        with pytest.raises(OverloadedError):
            await client.embed(["hi"])
    assert len(ports) == 1 + max_retries


async def test_the_timeout_bounds_the_wait_for_each_vector_and_keep_alives_do_not_put_it_off():
    vectors = [[Chunk(index=index, embedding=[index])] for index in range(15)]
    async with scripted((*vectors, wire.End()), ([],) * 15, timeout=1) as (client, _):
        assert await client.embed(["hi"] * 15) == [[index] for index in range(15)]
        with pytest.raises(RequestTimeoutError):
            await client.embed(["hi"])


async def test_replicas_that_never_agree_end_an_embedding(monkeypatch):
    monkeypatch.setattr("hocket.client.payloads._INPUTS_AT_ONCE", 1)
    replies = [[[Chunk(embedding=[1.0], fingerprint=str(i))], wire.End()] for i in range(40)]
    async with scripted(*replies) as (client, _):
        with pytest.raises(WeightsChangedError, match="keep changing"):
            await client.embed(["a", "b"])
