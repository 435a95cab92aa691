"""Many prompts at once, through `Engine` and through `Client` alike."""

import asyncio
import itertools
import json
from contextlib import aclosing
from typing import Literal

import numpy as np
import pydantic
import pytest

from hocket import Client, EngineError, InvalidRequestError, Result, SamplingParams
from tests.support import reference
from tests.support.engines import greedy, is_idle, prompt, running, stats_when, whole
from tests.support.sites import listening
from tests.support.tools import TEMPLATES, TOOLS

HI = [{"role": "user", "content": "hi"}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)


class Never(Place):
    @pydantic.model_validator(mode="after")
    def refuse(self):
        raise ValueError("no")


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama, chat_template=TEMPLATES["qwen"], max_num_seqs=4) as engine:
        yield engine


@pytest.fixture(scope="module")
async def site(engine):
    async with listening(engine) as site:
        yield site


@pytest.fixture(params=["Engine", "Client"])
async def llm(request, engine, site):
    async with Client(site.url, max_concurrency=8) as client:
        yield engine if request.param == "Engine" else client
    await stats_when(engine, is_idle)


async def test_conversations_and_prompts_mix_and_a_bad_one_costs_no_other(llm, llama):
    prompts = [HI, prompt(5), [-1], [{"role": "robot"}], "text"]
    chat, ids, bad_ids, bad_chat, text = await llm.complete(
        prompts, greedy(5), return_exceptions=True
    )
    assert chat.token_ids == (await whole(llm.chat(HI, greedy(5)))).token_ids
    for result in chat, ids, text:
        reference.assert_greedy(llama, result)
        assert result.content == result.text
    assert [bad_ids.field, bad_chat.field] == ["prompt", "messages"]
    with pytest.raises(InvalidRequestError, match=r"\(in prompts\[2\]\)$"):
        await llm.complete(prompts[:3], greedy(5))
    with pytest.raises(InvalidRequestError, match="not one conversation"):
        await llm.complete(HI)
    with pytest.raises(InvalidRequestError, match="tools: needs a conversation"):
        await llm.complete(["text"], tools=TOOLS)
    with pytest.raises(TypeError, match="max_tokens"):
        await llm.complete([HI], max_tokens=3)
    assert await llm.complete([]) == []


async def test_results_come_as_they_finish_and_prompts_are_read_as_there_is_room(llm):
    results = llm.as_completed([[5], [6]], [greedy(300), greedy(1)])
    assert [(place, len(result.token_ids)) async for place, result in results] == [(1, 1), (0, 300)]
    read = itertools.count()
    async with aclosing(
        llm.as_completed(([next(read) % 99] for _ in iter(int, 1)), greedy(2))
    ) as s:
        await anext(s)
    assert next(read) == 9


async def test_progress_counts_every_prompt_and_input(llm, capsys):
    seen = []
    inputs = [[5], [-1], [6]]
    options = {"return_exceptions": True, "progress": lambda *counts: seen.append(counts)}
    await llm.complete(inputs, greedy(1), **options)
    await llm.embed(inputs, **options)
    assert seen == [(1, 3), (2, 3), (3, 3)] * 2
    await llm.complete([[5], [6]], greedy(1), progress=True)
    printed = capsys.readouterr()
    assert "2/2" in printed.err and not printed.out


async def test_a_bad_input_is_named_or_kept_in_its_place(llm, llama, monkeypatch):
    monkeypatch.setattr("hocket.client.payloads._INPUTS_AT_ONCE", 3)
    inputs = [[5], [6], [7], [8], [-1], [], [9], "\ud800"]
    vectors = await llm.embed(inputs, return_exceptions=True)
    for place, vector in enumerate(vectors):
        if place in (4, 5, 7):
            assert vector.field == "input"
        else:
            assert vector == reference.embedding(llama, inputs[place])
    with pytest.raises(InvalidRequestError, match=r"token ids must be .*\(in inputs\[4\]\)$"):
        await llm.embed(inputs[:5])


async def test_a_class_as_the_schema_gives_instances(llm):
    params = SamplingParams(json_schema=Trip, max_tokens=200, n=2, seed=1)
    (result,) = await llm.complete([HI], params)
    streamed = await whole(llm.chat(HI, params))
    for choice in *result.choices, *streamed.choices:
        assert choice.parsed == Trip.model_validate_json(choice.text)
        assert json.loads(choice.text).keys() == {"to", "days"}
    limits = [SamplingParams(json_schema=Trip, max_tokens=3), SamplingParams(json_schema=Never)]
    cut, refused = await llm.complete([HI, HI], limits)
    assert (cut.parsed, cut.finish_reason) == (None, "length")
    assert refused.parsed is None and Place.model_validate_json(refused.text)
    with pytest.raises(InvalidRequestError, match="json_schema"):
        await llm.complete([HI], SamplingParams(json_schema=int))


async def test_calls_are_parsed_and_go_back_into_the_conversation(llm, engine):
    params = SamplingParams(max_tokens=200, seed=2)
    (result,) = await llm.complete([HI], params, **FORCED)
    streamed = Result.of([chunk async for chunk in llm.chat(HI, params, **FORCED)])
    for each in result, streamed:
        (call,) = each.tool_calls
        assert (call.name, each.content) == ("weather", "")
        assert call.parsed["city"] in ("Oslo", "Lima") and call.arguments in each.text
    answer = {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "rain"}
    (later,) = await llm.complete([[*HI, result.message, answer]], greedy(1), tools=TOOLS)
    shown = engine.validator.tokenizer.decode(later.prompt_token_ids)
    assert f'"arguments": {json.dumps(call.parsed)}}}</tool_call>[tool]rain' in shown


async def test_a_second_event_loop_is_refused_by_name(llm):
    with pytest.raises(EngineError, match="only on the event loop that opened it"):
        await asyncio.to_thread(asyncio.run, llm.complete([[5]]))
    assert await llm.complete([[5]], greedy(1))


async def test_max_concurrency_bounds_every_kind_of_request(engine, site):
    most = 0

    async def watch():
        nonlocal most
        while True:
            most = max(most, len(engine._lifecycle.running.streams))
            await asyncio.sleep(0)

    watching = asyncio.create_task(watch())
    async with Client(site.url, max_concurrency=3) as client:
        await asyncio.gather(
            *(whole(client.generate([5], greedy(9))) for _ in range(5)),
            *(client.complete([HI] * 3, greedy(9, n=2)) for _ in range(2)),
            *(client.embed([[5]]) for _ in range(5)),
        )
        watching.cancel()
        assert most == 3
        # Streams that nobody reads on must not keep their places.
        streams = [client.generate([5], greedy(9)) for _ in range(7)]
        firsts = await asyncio.gather(*map(anext, streams))
        for first, stream in zip(firsts, streams, strict=True):
            assert len(Result.of([first, *[chunk async for chunk in stream]]).token_ids) == 9


async def test_a_bulk_call_is_one_request_to_the_scheduler(llm, engine, monkeypatch):
    streams = engine._lifecycle.running.streams
    sent = []
    send = streams._send
    monkeypatch.setattr(streams, "_send", lambda request: sent.append(request) or send(request))
    for priority in 0, -3:
        await llm.complete([[5], [6]], greedy(1, n=2, priority=priority))
    assert [request.priority for request in sent] == [0] * 4 + [-3] * 4
    assert [request.group for request in sent] == [sent[0].group] * 4 + [sent[4].group] * 4
    assert sent[0].group != sent[4].group


async def test_numpys_texts_are_texts(llm):
    texts = np.array(["a", "b"])
    prompts = [*texts, [{"role": "user", "content": texts[0]}]]
    plain = ["a", "b", [{"role": "user", "content": "a"}]]
    got, expected = [await llm.complete(each, greedy(2)) for each in (prompts, plain)]
    assert [result.token_ids for result in got] == [result.token_ids for result in expected]
    assert len(await llm.embed(texts)) == 2
