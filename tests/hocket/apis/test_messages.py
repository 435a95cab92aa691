"""`/v1/messages`, through the `anthropic` package."""

from typing import Literal

import anthropic
import jsonschema
import msgspec
import pydantic
import pytest
from anthropic.types import Message

from hocket.api.service import Service
from tests.support.scripted import call
from tests.support.tools import CITY

WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "time", "input_schema": {"type": "object", "additionalProperties": False}}
HI = {"role": "user", "content": "hi"}
ASKED = {"model": "tiny", "messages": [HI], "max_tokens": 200}
OSLO = '{"city": "Oslo"}'


@pytest.fixture
async def api(site):
    async with anthropic.AsyncAnthropic(base_url=site.url, api_key="-", max_retries=0) as api:
        yield api.messages


def said(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


async def both_ways(api, **extras):
    """The whole message, once the streamed one has proved the same."""
    whole = await api.create(**ASKED | extras)
    Message.model_validate(whole.to_dict())
    async with api.stream(**ASKED | extras) as stream:
        streamed = await stream.get_final_message()
    assert said(streamed) == said(whole)
    for name in "stop_reason", "stop_sequence", "usage":
        assert getattr(streamed, name) == getattr(whole, name)
    return whole


async def test_a_thought_a_text_and_calls_are_blocks_that_go_back_as_one_message(api, script):
    prompt = script(f"<think>Hm.</think>\n\nOn it.{call('weather', OSLO)}{call('time', '{}')}")
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f;"},
        {"type": "text", "text": "Be brief."},
    ]
    message = await both_ways(api, tools=[WEATHER, CLOCK], system=system)
    assert said(message) == ["Hm.", "On it.", ("weather", {"city": "Oslo"}), ("time", {})]
    assert message.stop_reason == "tool_use" and message.content[0].signature
    assert prompt() == "[tool weather][tool time][system]Be brief.[end][user]hi[end][assistant]"

    script("Cold.")
    first, second = (block.id for block in message.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": "-3"},
        {"type": "text", "text": "So?"},
        {"type": "tool_result", "tool_use_id": second, "is_error": True},
    ]
    history = [
        HI,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
        {"role": "user", "content": "Well?"},
    ]
    last = await both_ways(api, messages=history, tools=[WEATHER])
    assert (said(last), last.stop_reason) == (["Cold."], "end_turn")
    calls = (call("weather", OSLO) + call("time", "{}")).replace("\n", "")
    assert prompt().endswith(
        f"[assistant]<think>Hm.</think>On it.{calls}[end]"
        "[tool]-3[end][tool]Error:\n[end][user]So?\nWell?[end][assistant]"
    )
    counted = await api.count_tokens(model="tiny", messages=history, tools=[WEATHER])
    assert counted.input_tokens == last.usage.input_tokens


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"city": "a\nb"}', ("weather", {"city": "a\nb"})),
        ('{"days": 123456789012345678901234}', ("weather", {"days": 123456789012345678901234})),
        ('{"days": NaN}', 'weather({"days": NaN})'),
        ("{city: Oslo}", "weather({city: Oslo})"),
    ],
)
async def test_an_input_is_an_object_or_else_the_call_is_text(api, script, arguments, expected):
    script(call("weather", arguments))
    message = await both_ways(api, tools=[WEATHER])
    assert said(message) == [expected]
    assert message.stop_reason == ("end_turn" if isinstance(expected, str) else "tool_use")


async def test_a_reply_is_one_line_as_a_batch_result_must_be(site, script):
    script(call("weather", '{\n  "city": "Oslo"\r\n}'))
    reply = await Service(site.engine).answer("/v1/messages", ASKED | {"tools": [WEATHER]})
    (line,) = msgspec.json.encode(reply).splitlines()
    assert msgspec.json.decode(line)["content"][0]["input"] == {"city": "Oslo"}


async def test_each_way_to_end_has_its_reason(api, script):
    script("one two")
    stopped = await both_ways(api, stop_sequences=["x", " t"])
    assert (said(stopped), stopped.stop_reason) == (["one"], "stop_sequence")
    assert stopped.stop_sequence == " t"
    cut = await both_ways(api, max_tokens=2)
    assert (said(cut), cut.stop_reason, cut.usage.output_tokens) == (["on"], "max_tokens", 2)
    script("")
    assert said(await both_ways(api)) == [""]


async def test_a_last_assistant_message_is_continued_and_thinking_can_be_off(api, script):
    prompt = script("c")
    for begun in "ab", "":
        message = await both_ways(api, messages=[HI, {"role": "assistant", "content": begun}])
        assert (said(message), prompt()) == (["c"], f"[user]hi[end][assistant]{begun}")
    await api.create(**ASKED, thinking={"type": "disabled"})
    assert prompt().endswith("<think></think>")


@pytest.mark.parametrize(
    "choice",
    [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}],
)
async def test_a_forced_call_fits_its_schema(api, choice):
    greedy = {"extra_body": {"temperature": 0}}
    message = await both_ways(api, tools=[WEATHER], tool_choice=choice, **greedy)
    (block,) = message.content
    assert (block.name, message.stop_reason) == ("weather", "tool_use")
    jsonschema.validate(block.input, CITY)


async def test_a_class_is_parsed(api):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    message = await api.parse(**ASKED, output_format=Place)
    assert message.parsed_output.city in ("Oslo", "Lima")


async def test_a_count_is_of_the_prompt_that_a_format_gives(api):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    message = await api.create(**ASKED | {"max_tokens": 1}, output_config=config)
    counted = await api.count_tokens(model="tiny", messages=[HI], output_config=config)
    assert counted.input_tokens == message.usage.input_tokens


async def test_documents_are_text_and_cached_tokens_count_apart_on_request(api, script):
    prompt = script("a")
    source = {"type": "text", "media_type": "text/plain", "data": "x" * 100}
    document = {"type": "document", "title": "Title", "source": source}
    first = await api.create(**ASKED | {"messages": [{"role": "user", "content": [document]}]})
    assert f"Title\n{'x' * 100}" in prompt()
    document["cache_control"] = {"type": "ephemeral"}
    again = await both_ways(api, messages=[{"role": "user", "content": [document]}])
    assert again.usage.cache_read_input_tokens > 0
    total = again.usage.input_tokens + again.usage.cache_read_input_tokens
    assert total == first.usage.input_tokens


async def test_an_error_in_mid_stream_is_raised_by_the_client(api, monkeypatch):
    from hocket.api.blocks import BlockWriter
    from hocket.runtime.errors import EngineError

    def fail(_):
        raise EngineError("gone")

    monkeypatch.setattr(BlockWriter, "last_events", fail)
    with pytest.raises(anthropic.APIStatusError, match="gone") as failure:
        async for _ in await api.create(**ASKED | {"max_tokens": 1}, stream=True):
            pass
    assert failure.value.body["error"]["type"] == "api_error"


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("max_tokens", None, "required"),
        ("max_tokens", 0, ">= 1"),
        ("max_tokens", "5", "Expected `int`"),
        ("max_tokens", 10**6, "`max_tokens` exceed context limit: 24 + 1000000 > 512"),
        ("messages", [{"role": "user", "content": "x" * 600}], "prompt is too long: 622 tokens"),
        ("messages", [{"role": "user", "content": "x" * 99_000}], "prompt is too long"),
        ("messages", [{"role": "assistant", "content": "a", "tool_calls": [{}]}], "tool_use"),
        ("messages", [], "length"),
        ("messages", [{"role": "tool", "content": ""}], "role"),
        ("messages", user(), "empty"),
        ("messages", user("text"), "(in messages[0].content[0])"),
        ("messages", user({"type": "tool_use", "id": "", "name": "", "input": {}}), "tool_use"),
        ("messages", user({"type": "document", "source": {"type": "base64"}}), "PDF"),
        ("messages", user({"type": "image", "source": {"type": "file"}}), "stores nothing"),
        ("messages", [HI, *user(IMAGE)], "(in messages[1].content[0])"),
        ("messages", [HI] * 20_000, "too large"),
        ("system", [IMAGE], "(in system[0])"),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}], "web_search"),
        ("tools", [{"name": "a"}], "input_schema"),
        ("tool_choice", {"type": "any"}, "not in tools"),
        ("tool_choice", {"type": "tool"}, "name"),
        ("stop_sequences", [""], "length"),
        ("output_config", {"format": {"type": "json_schema", "schema": {"type": 7}}}, ""),
        ("thinking", {"type": "on"}, "'on'"),
        ("container", "c", "stores nothing"),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}, "shorten"),
        ("input", "hi", "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_names_its_field(post, field, value, words):
    status, reply = await post("/v1/messages", **ASKED | {field: value})
    assert (status, reply["type"]) == (400, "error")
    assert reply["error"]["type"] == "invalid_request_error"
    assert reply["error"]["message"].startswith(f"{field}: ")
    assert words in reply["error"]["message"]


async def test_a_clients_default_limit_gets_what_fits(post):
    status, reply = await post("/v1/messages", **ASKED | {"max_tokens": 32_000}, ignore_eos=True)
    assert (status, reply["stop_reason"]) == (200, "model_context_window_exceeded")
    assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == 512


async def test_the_servers_own_limit_is_not_taken_for_a_full_context(site, post, monkeypatch):
    monkeypatch.setattr(site.engine.validator._request_settings.generation, "most_tokens", 2)
    _, reply = await post("/v1/messages", **ASKED, ignore_eos=True)
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 2)


async def test_the_tool_runner_goes_on_without_a_thread(site, script):
    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """Of a city."""
        return f"rain in {city}"

    prompt = script(call("weather", OSLO))
    async with anthropic.AsyncAnthropic(base_url=site.url, api_key="-", max_retries=0) as api:
        await api.beta.messages.tool_runner(**ASKED, tools=[weather], max_iterations=2).until_done()
    assert "[tool]rain in Oslo[end]" in prompt()
