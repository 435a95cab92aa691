"""`/v1/responses`, through the `openai` package."""

import json
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.scripted import call
from tests.support.tools import CITY

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CLOCK = {"type": "function", "name": "time", "parameters": None, "strict": False}
ASKED = {"model": "tiny", "input": "hi", "max_output_tokens": 250}
OSLO = '{"city": "Oslo"}'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
async def api(site):
    async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="-", max_retries=0) as api:
        yield api.responses


def said(response):
    def text(item):
        if item.type in ("message", "reasoning"):
            return item.content[0].text
        return item.name, item.arguments if item.type == "function_call" else item.input

    return [(item.type, text(item)) for item in response.output]


async def both_ways(api, **extras):
    """The whole response, once the streamed one has proved the same, and both fit the types."""
    whole = await api.create(**ASKED | extras)
    Response.model_validate(whole.to_dict())
    events = [event async for event in await api.create(**ASKED | extras, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event.to_dict())
    streamed = events[-1].response
    assert (said(streamed), streamed.status) == (said(whole), whole.status)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for item, (_, text) in zip(streamed.output, said(streamed), strict=True):
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == (text if isinstance(text, str) else text[1])
    return whole


async def test_a_thought_a_text_and_calls_are_items_that_go_back_as_one_message(api, script):
    prompt = script(f"<think>Hm.</think>\n\nOn it.{call('weather', OSLO)}{call('time', '{}')}")
    response = await both_ways(api, tools=[WEATHER, CLOCK], instructions="Be brief.")
    assert said(response) == [
        ("reasoning", "Hm."),
        ("message", "On it."),
        ("function_call", ("weather", OSLO)),
        ("function_call", ("time", "{}")),
    ]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert (response.status, response.instructions) == ("completed", "Be brief.")
    assert prompt() == "[tool weather][tool time][system]Be brief.[end][user]hi[end][assistant]"

    script("Cold.")
    outputs = "-3", [{"type": "input_text", "text": "noon"}]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": output}
        for item, output in zip(response.output[2:], outputs, strict=True)
    ]
    history = [{"role": "user", "content": "hi"}, *response.output, *results]
    async with api.stream(**ASKED | {"input": history}, tools=[WEATHER]) as stream:
        last = await stream.get_final_response()
    assert last.output_text == "Cold."
    calls = (call("weather", OSLO) + call("time", "{}")).replace("\n", "")
    assert prompt().endswith(
        f"[assistant]<think>Hm.</think>On it.{calls}[end][tool]-3[end][tool]noon[end][assistant]"
    )
    counted = await api.input_tokens.count(model="tiny", input=history, tools=[WEATHER])
    assert counted.input_tokens == last.usage.input_tokens


async def test_text_between_calls_is_not_lost_and_cuts_no_call(api, script):
    script(f"{call('time', '{}')}and{call('weather', OSLO)}")
    async with api.stream(**ASKED, tools=[WEATHER, CLOCK]) as stream:
        response = await stream.get_final_response()
    assert sorted(said(response)) == [
        ("function_call", ("time", "{}")),
        ("function_call", ("weather", OSLO)),
        ("message", "and"),
    ]


async def test_a_call_that_is_cut_after_a_text_is_incomplete(site, api, script):
    text = f"{call('time', '{}')}and{call('weather', OSLO)}".partition("slo")[0]
    script(text)
    limit = len(site.tokenizer.encode(text, add_special_tokens=False).ids)
    asked = ASKED | {"tools": [WEATHER, CLOCK], "max_output_tokens": limit}
    async with api.stream(**asked) as stream:
        streamed = await stream.get_final_response()
    for response in streamed, await api.create(**asked):
        calls = {item.name: item.status for item in response.output if item.type != "message"}
        assert calls == {"time": "completed", "weather": "incomplete"}


async def test_a_reply_that_is_cut_or_empty_says_so(api, script):
    script("abcdef")
    cut = await both_ways(api, max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.output[0].status) == ("abc", *["incomplete"] * 2)
    assert cut.incomplete_details.reason == "max_output_tokens"
    prompt = script("")
    history = [{"role": "user", "content": "hi"}, *cut.output]
    assert said(await both_ways(api, input=history)) == [("message", "")]
    assert prompt().endswith("[assistant]abc")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
    ],
)
async def test_a_forced_call_fits_its_schema(api, choice):
    response = await both_ways(
        api, tools=[CLOCK, WEATHER], tool_choice=choice, parallel_tool_calls=False, temperature=0
    )
    (item,) = response.output
    assert item.name == "weather"
    jsonschema.validate(json.loads(item.arguments), CITY)


async def test_custom_and_namespaced_tools_keep_their_own_shapes(api, script):
    tools = [
        {"type": "custom", "name": "sh"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]},
    ]
    written = call("sh", '{"input": "ls\\n"}') + call("sky__weather", OSLO)
    prompt = script(written)
    response = await both_ways(api, tools=tools)
    assert said(response) == [
        ("custom_tool_call", ("sh", "ls\n")),
        ("function_call", ("weather", OSLO)),
    ]
    assert response.output[1].namespace == "sky"
    await api.create(
        **ASKED | {"input": [{"role": "user", "content": "hi"}, *response.output]}, tools=tools
    )
    assert written.replace("\n", "") in prompt()


async def test_a_class_is_parsed(api):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    response = await api.parse(**ASKED, text_format=Place)
    assert response.output_parsed.city in ("Oslo", "Lima")


async def test_logprobs_spell_the_text_and_thinking_can_be_off_or_hidden(api, script):
    prompt = script("<think>Hm.</think>\n\né!")
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = await both_ways(api, **asked, extra_body={"include_reasoning": False})
    ((part,),) = [item.content for item in response.output]
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == "é!"
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}
    await api.create(**ASKED, reasoning={"effort": "none", "summary": "auto"})
    assert prompt().endswith("<think></think>")


async def test_a_long_thought_is_counted_off_the_event_loop(site, api, script, monkeypatch):
    script("<think>Let me see.</think>ok")
    tokenizer = site.engine.validator.tokenizer
    encode = tokenizer.encode_now
    threads = {}

    def watched(text, *others, **options):
        threads[text] = threading.current_thread()
        return encode(text, *others, **options)

    monkeypatch.setattr(tokenizer, "encode_now", watched)
    monkeypatch.setattr("hocket.api.service._INLINE_TOKENS", 20)
    async with api.stream(**ASKED) as stream:
        await stream.until_done()
    assert threads["Let me see."] is not threading.current_thread()


async def test_an_error_in_mid_stream_is_raised_by_the_client(api, monkeypatch):
    from hocket.api.blocks import BlockWriter
    from hocket.runtime.errors import EngineError

    def fail(_):
        raise EngineError("gone")

    monkeypatch.setattr(BlockWriter, "last_events", fail)
    events = []
    with pytest.raises(openai.APIError, match="gone") as failure:
        async for event in await api.create(**ASKED | {"max_output_tokens": 1}, stream=True):
            events.append(event)
    assert events and failure.value.code == "engine_error"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
ROUTE = "/v1/responses"


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("previous_response_id", "resp_1", "stores nothing"),
        ("conversation", {"id": "c"}, "stores nothing"),
        ("background", True, "stores nothing"),
        ("prompt", {"id": "p"}, "stores no prompts"),
        ("input", [{"id": "msg_1"}], "item_reference"),
        ("input", [{"role": "assistant", "content": "", "tool_calls": [{}]}], "function_call"),
        ("input", None, "required"),
        ("input", [], "empty"),
        ("input", [7], "(in input[0])"),
        ("input", [{"type": ["message"]}], "only message"),
        ("input", [{"role": "user"}], "content"),
        ("input", user({"type": "input_file", "file_data": ""}), "input[0].content[0]"),
        ("input", user({"type": "input_image", "file_id": "f"}), "file_id"),
        ("input", user({"type": "input_text", "text": ""}, IMAGE), "(in input[0].content[1])"),
        ("input", [{"role": "user", "content": "a"}] * 20_000, "too large"),
        ("input", "x" * 600, "maximum context length is 512"),
        ("max_output_tokens", 600, "maximum context length is 512"),
        ("max_output_tokens", 0, ">= 1"),
        ("tools", [{"type": "web_search"}], "'web_search' is not supported"),
        ("tools", [{"type": "custom", "name": "a", "format": {"type": "grammar"}}], "grammar"),
        ("tool_choice", {"type": "function", "name": "other"}, "not in tools"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": 7}}}, ""),
        ("text", {"format": {"type": "json_schema"}}, "schema"),
        ("reasoning", {"effort": "much"}, "much"),
        ("temperature", -1, ""),
        ("n", 2, "one reply"),
        ("messages", [], "send input"),
        ("tools", [{"type": "function", "function": {"name": "a"}}], "flat"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_names_its_field(post, field, value, words):
    status, reply = await post(ROUTE, **ASKED | {"instructions": "Be brief.", field: value})
    assert (status, reply["error"]["param"]) == (400, field)
    assert words in reply["error"]["message"]
    assert (reply["error"]["code"] == "context_length_exceeded") == ("context" in words)


async def test_truncation_drops_the_oldest_turns_and_leaves_room_for_the_reply(api, script):
    prompt = script("ok")
    turns = [
        {"role": role, "content": f"{turn}" * 40}
        for turn in range(9)
        for role in ("user", "assistant")
    ]
    asked = {"model": "tiny", "instructions": "Be brief.", "truncation": "auto"}
    for limit, first in (9000, 7), (400, 7), (250, 7), (150, 6), (None, 5):
        response = await api.create(**asked, input=turns[:-1], max_output_tokens=limit)
        assert response.output_text == "ok"
        assert prompt().startswith(f"[system]Be brief.[end][user]{first}")
    await api.create(**asked, input=turns[:3])
    assert "[user]000" in prompt()
    response = await api.create(**asked, input="x" * 600, max_output_tokens=250)
    assert response.usage.input_tokens == 512 - 250


async def test_truncation_checks_one_grammar_and_leaves_room_for_min_tokens(api, monkeypatch):
    checked = []

    async def check(_, blame, grammar):
        checked.append(blame)

    monkeypatch.setattr("hocket.grammar.checker.Checker.check", check)
    turns = [{"role": "user", "content": f"{turn}" * 40} for turn in range(16)]
    extra = {"min_tokens": 100, "structured_outputs": {"regex": "a{100}"}}
    response = await api.create(model="tiny", input=turns, truncation="auto", extra_body=extra)
    assert response.output_text == "a" * 100
    assert len(checked) == 1


async def test_nothing_can_be_fetched_again(api):
    response = await api.create(**ASKED | {"max_output_tokens": 1}, store=True)
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        await api.retrieve(response.id)
