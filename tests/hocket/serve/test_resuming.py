"""`Client` takes up a stream that was cut, and its caller sees what it would have seen."""

import asyncio
import itertools
import random
from pathlib import Path

import aiohttp
import pytest

from hocket import Client, Engine, EngineError, SamplingParams, WeightsChangedError, wire
from hocket.chat.known import HERMES, LLAMA
from hocket.chat.replies import ReplyForm, ReplyParser
from hocket.serve import replies
from hocket.serve.calls import Call
from hocket.serve.relay import relay
from hocket.serve.request_log import RequestLog
from hocket.serve.routes import will_stream
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import cases, greedy, is_idle, prompt, running, stats_when, until, whole
from tests.support.sites import InProcess, listening
from tests.support.tools import TEMPLATES, TOOLS

HI = [{"role": "user", "content": "hi"}]
HOT = {"seed": 3, "max_tokens": 60, "ignore_eos": True}
REQUESTS = {
    "sampled": lambda llm: llm.generate(prompt(20), SamplingParams(**HOT)),
    "penalties": lambda llm: llm.generate(
        prompt(20), SamplingParams(**HOT, frequency_penalty=1, repetition_penalty=2, min_tokens=40)
    ),
    "choices": lambda llm: llm.chat(HI, SamplingParams(**HOT, n=5, stop=["a", "bc", "e "])),
    "logprobs": lambda llm: llm.generate("hi", greedy(30, logprobs=2, prompt_logprobs=1)),
    "bans": lambda llm: llm.generate(
        "ab", SamplingParams(**HOT, allowed_token_ids=[66, 67, 68], bad_words=["aa", "bcb", "cc"])
    ),
    "regex": lambda llm: llm.chat(HI, SamplingParams(**HOT, regex="(é|日本){12}end")),
    "calls": lambda llm: llm.chat(
        HI, SamplingParams(seed=3, max_tokens=150), tools=TOOLS, tool_choice="required"
    ),
}


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama, chat_template=TEMPLATES["qwen"]) as engine:
        yield engine


def cutting(monkeypatch, site, when):
    """Drops the connections before each chunk for which `when` is true. Returns a list of them."""
    cuts = []
    write = replies._Writer._write

    async def write_or_cut(writer, data):
        if writer._has_started and when():
            cuts.append(data)
            await asyncio.sleep(0.01)  # What was sent is read first.
            site.cut()
            await asyncio.Event().wait()
        await write(writer, data)

    async def at_once(_):
        await asyncio.sleep(0.01)

    monkeypatch.setattr(replies._Writer, "_write", write_or_cut)
    monkeypatch.setattr("hocket.client.streams.back_off", at_once)
    monkeypatch.setattr("hocket.client.connection.back_off", at_once)
    return cuts


def comparable(result):
    return [
        (
            *(choice.text, choice.content, choice.token_ids, choice.prompt_token_ids),
            (choice.finish_reason, choice.usage.prompt_tokens, choice.usage.completion_tokens),
            [(call.name, call.arguments, bool(call.id)) for call in choice.tool_calls],
            [(entry.token_id, list(entry.top)) for entry in choice.logprobs or []],
            len(choice.prompt_logprobs or []),
        )
        for choice in result.choices
    ]


@pytest.mark.parametrize("name", cases(REQUESTS, quick=["calls", "sampled", "logprobs"]))
async def test_a_stream_that_is_cut_again_and_again_gives_the_same(engine, monkeypatch, name):
    expected = await whole(REQUESTS[name](engine))
    draw = random.Random(0)
    async with listening(engine) as site, Client(site.url) as client:
        cuts = cutting(monkeypatch, site, lambda: draw.random() < 0.4)
        assert comparable(await whole(REQUESTS[name](client))) == comparable(expected)
    assert len(cuts) > 2
    await stats_when(engine, is_idle)


async def test_a_stream_without_a_seed_takes_the_servers_and_goes_on(engine, monkeypatch):
    params = SamplingParams(max_tokens=20, ignore_eos=True, temperature=2)
    async with listening(engine) as site, Client(site.url) as client:
        monkeypatch.setattr(engine.validator._seeds, "getrandbits", lambda _: 3)
        cuts = cutting(monkeypatch, site, lambda: True)
        result = await whole(client.generate([5], params))
    params.seed = 3
    assert cuts and result.token_ids == (await whole(engine.generate([5], params))).token_ids


@pytest.mark.parametrize("successor", ["the same", "other weights", "other settings", "none"])
async def test_it_waits_for_a_new_server_and_goes_on_only_on_the_same_weights(
    engine, llama, retrained, monkeypatch, successor
):
    params = SamplingParams(**HOT)
    expected = await whole(engine.generate([5], params))
    model = retrained if successor == "other weights" else llama
    settings = {"kv_cache_dtype": "fp8"} if successor == "other settings" else {}
    async with running(model, chat_template=TEMPLATES["qwen"], **settings) as new:
        dying = listening(engine)
        site = await dying.__aenter__()
        patience = 0.3 if successor == "none" else 60
        async with Client(site.url, resume_timeout=patience) as client:
            cuts = cutting(monkeypatch, site, lambda: not cuts and not site.close())
            reading = asyncio.create_task(whole(client.generate([5], params)))
            while not cuts:
                await asyncio.sleep(0.01)
            await dying.__aexit__(None, None, None)
            if successor == "none":
                with pytest.raises(EngineError, match=r"connection to .* failed"):
                    await reading
                return
            newcomer = asyncio.create_task(client.complete([[5]], greedy(1)))
            await asyncio.sleep(0.3)  # More than their retries would last.
            async with listening(new, port=site.port):
                assert await newcomer
                if successor == "the same":
                    assert comparable(await reading) == comparable(expected)
                else:
                    with pytest.raises(WeightsChangedError, match="was cut, and cannot go on"):
                        await reading
                    assert (await new.stats()).completion_tokens == 1


async def test_an_update_changes_the_fingerprint_and_no_retries_means_no_resuming(
    llama, retrained, monkeypatch
):
    async with running(llama) as engine, listening(engine) as site:
        async with Client(site.url, max_retries=0) as client:
            before = (await client.model())["fingerprint"]
            assert await client.post("/v1/completions", {"prompt": [5]}, fingerprint=before)
            await engine.update_weights(retrained)
            with pytest.raises(WeightsChangedError):
                await client.post("/v1/completions", {"prompt": [5]}, fingerprint=before)
            cutting(monkeypatch, site, lambda: True)
            with pytest.raises(EngineError, match="connection"):
                await whole(client.generate([5], greedy(200)))
        await stats_when(engine, is_idle)


@pytest.mark.parametrize("generated", [[], [[1], [2]], [[-1]], [[10**9]], [[1] * 4], [["a"]], 5])
async def test_tokens_that_cannot_be_a_replys_are_refused(engine, generated):
    body = {"prompt": [5], "max_tokens": 4, "generated": generated}
    async with (
        listening(engine) as site,
        aiohttp.ClientSession() as http,
        http.post(f"{site.url}{wire.PREFIX}/generate", json=body) as reply,
    ):
        assert (reply.status, (await reply.json())["error"]["param"]) == (400, "generated")


async def test_tokens_that_break_the_grammar_fail_that_request_alone(engine):
    body = {"prompt": [5], "max_tokens": 9, "regex": "abc", "generated": [[2, 2]]}
    async with (
        listening(engine) as site,
        aiohttp.ClientSession() as http,
        http.post(f"{site.url}{wire.PREFIX}/generate", json=body) as reply,
    ):
        assert reply.status == 400
    assert (await engine.stats()).migrations == 0


@pytest.mark.parametrize("calls", [HERMES, LLAMA])
def test_how_much_a_parser_has_given_does_not_depend_on_the_cuts(calls):
    """A new server's parser gets the earlier text in one piece."""
    call = f'{calls.opener} {{"name": "f", "arguments": {{"a": "x  y"}}}}{calls.call_end}'
    form = ReplyForm(may_think=True, calls=calls, names=frozenset("f"))

    def given(pieces):
        parser = ReplyParser(form)
        parts = [parser.push(piece, False) for piece in pieces]
        return (
            "".join(part.thinking for part in parts),
            "".join(part.answer for part in parts),
            "".join((each.name or "") + each.arguments for part in parts for each in part.calls),
        )

    for text in f" <think>\nso  on \n</think>\n\n{call} and  more <t", f'{{"no": 1}} a  {call} b':
        for end in range(len(text)):
            assert given(text[:end]) == given([text[:end]]), text[:end]


async def test_an_updated_engine_is_not_taken_for_one_that_started_from_those_files(
    llama, retrained, tmp_path
):
    """It keeps the defaults that it started with."""
    other = edited(retrained, tmp_path)
    Path(other, "generation_config.json").write_text('{"top_k": 2}')
    async with running(llama) as updated, running(other) as fresh:
        await updated.update_weights(other)
        assert updated.weights.fingerprint == fresh.weights.fingerprint
        assert updated.fingerprint != fresh.fingerprint


async def test_a_fingerprint_has_the_length_that_was_asked_for_however_that_was_said(llama):
    async with running(llama) as usual:
        for settings, is_same in [
            ({"max_model_len": usual.info.max_model_len}, True),
            ({"kv_cache_tokens": 64}, True),
            ({"max_model_len": 64}, False),
        ]:
            async with running(llama, **settings) as other:
                assert (other.fingerprint == usual.fingerprint) == is_same


async def test_a_template_that_writes_another_prompt_by_then_is_noticed(llama, monkeypatch):
    template = "{{ strftime_now('%S%f') }}{{ messages[0].content }}"
    async with (
        running(llama, chat_template=template) as engine,
        listening(engine) as site,
        Client(site.url) as client,
    ):
        cutting(monkeypatch, site, lambda: True)
        with pytest.raises(WeightsChangedError, match="another prompt"):
            await whole(client.chat(HI, greedy(400)))


async def test_vectors_of_two_servers_weights_are_never_mixed(llama, retrained, monkeypatch):
    monkeypatch.setattr("hocket.client.payloads._INPUTS_AT_ONCE", 1)
    inputs = [[5], [6], [7], [8], [9]]
    async with running(llama) as old, running(retrained) as new:
        with monkeypatch.context() as patch:
            engines = itertools.chain([old], itertools.repeat(new))
            patch.setattr(
                Engine, "run", lambda _, *a, run=Engine.run, **k: run(next(engines), *a, **k)
            )
            async with listening(old) as site, Client(site.url) as client:
                vectors = await client.embed(inputs)
    assert vectors == [reference.embedding(retrained, ids) for ids in inputs]


async def test_closing_a_client_ends_its_streams(engine, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.05)
    async with listening(engine) as site, engine._lifecycle.running.streams.paused():
        async with Client(site.url) as client:
            reading = asyncio.create_task(whole(client.generate([5])))
            await asyncio.sleep(0.2)
        with pytest.raises(EngineError):
            await asyncio.wait_for(reading, 10)


@pytest.mark.parametrize("refused", [False, True])
async def test_a_gateway_keeps_a_stream_alive_while_its_replica_starts(
    engine, monkeypatch, refused
):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    model = InProcess(engine)
    sent = []

    async def late(call):
        await until(lambda: sent)
        async for batch in relay(model.reply, call, RequestLog()):
            yield batch

    async def handler(call, _):
        return replies.Relayed(late(call), will_stream(call))

    async def send(message):
        sent.append(message)

    body = {"prompt": [-1 if refused else 5], "max_tokens": 2, "stream": True}
    await replies.answer(
        handler, Call("a", "POST", "/v1/completions", {}, body), RequestLog(), send
    )
    start, *parts = sent
    first, *_, last = b"".join(part["body"] for part in parts).strip().split(b"\n\n")
    assert (start["status"], first, parts[-1]["more_body"]) == (200, b": keep-alive", False)
    assert last.startswith(b'data: {"error":{"message":"prompt' if refused else b"data: [DONE]")
