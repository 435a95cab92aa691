"""Tool calls, thinking and `response_format`, through the `openai` package."""

import json
import re
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import AddedToken

from tests.support import checkpoints
from tests.support.checkpoints import edited
from tests.support.engines import running
from tests.support.formats import CHANNELS, special_ids
from tests.support.scripted import scripter
from tests.support.sites import listening
from tests.support.tools import CITY, TEMPLATES, TOOLS, WEATHER

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 300}
OSLO = '{"city": "Oslo"}'
CALLS = {
    "qwen": f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    "llama": f'{{"name": "weather", "parameters": {OSLO}}}',
}


@asynccontextmanager
async def served(model, **settings):
    """The server's routes, without Ray."""
    async with (
        running(model, served_model_name="tiny", **settings) as engine,
        listening(engine) as site,
        openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="-") as api,
    ):
        yield api


@pytest.fixture(
    scope="module", params=["qwen", "qwen, added tokens", "qwen, special tokens", "llama"]
)
async def chat(request, tiny, tmp_path_factory):
    model, family = edited(tiny("spare_rows"), tmp_path_factory.mktemp("chat")), request.param
    tokenizer = checkpoints.byte_level()
    if "token" in family:
        tokenizer.add_tokens(
            [AddedToken(marker, special="special" in family) for marker in MARKERS]
        )
    tokenizer.save(str(Path(model, "tokenizer.json")))
    family = family.partition(",")[0]
    async with served(model, chat_template=TEMPLATES[family]) as api:
        yield SimpleNamespace(api=api.chat.completions, family=family, tokenizer=tokenizer)


@pytest.fixture
def script(chat, monkeypatch):
    return scripter(chat.tokenizer, monkeypatch)


def called(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]


async def both_ways(chat, **extras):
    """The choice, once the streamed one has proved the same."""
    (whole,) = (await chat.api.create(**ASKED | extras)).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in await chat.api.create(**ASKED | extras, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert (called(streamed), streamed.finish_reason) == (called(whole), whole.finish_reason)
    for name in "content", "reasoning_content":
        assert (getattr(streamed.message, name, "") or "") == (
            getattr(whole.message, name, "") or ""
        )
    return whole


@pytest.mark.parametrize("strict", [False, True])
async def test_a_call_and_its_result_go_round(chat, script, strict):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": strict}}]
    script(CALLS[chat.family])
    choice = await both_ways(chat, tools=tools)
    assert (called(choice), choice.finish_reason) == ([("weather", OSLO)], "tool_calls")
    assert choice.message.content is None

    prompt = script("It rains.")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "rain"}
    messages = [*ASKED["messages"], choice.message, result]
    choice = await both_ways(chat, tools=tools, messages=messages)
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")
    call = CALLS[chat.family].replace("\n", "")
    assert prompt() == f"[tool weather][user]hi[assistant]{call}[tool]rain[assistant]"


async def test_a_strict_tool_gets_valid_arguments_even_unforced(chat, script):
    script(CALLS[chat.family].replace("Oslo", "Rome"))
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    (choice,) = (await chat.api.create(**ASKED, tools=tools, seed=1)).choices
    jsonschema.validate(json.loads(called(choice)[0][1]), CITY)


async def test_beside_tools_an_answer_may_still_follow_its_schema(chat, script):
    for text in OSLO, '{"name": "time", "zone": 1}', CALLS[chat.family]:
        script(text)
        choice = await both_ways(chat, tools=TOOLS, response_format={"type": "json_object"})
        is_call = text == CALLS[chat.family]
        assert (choice.message.content, len(called(choice))) == (None if is_call else text, is_call)


async def test_a_regex_may_spell_an_added_token(chat):
    choice = await both_ways(chat, seed=1, extra_body={"regex": "<think>[a-z]</think>"})
    assert re.fullmatch("<think>[a-z]</think>", choice.message.content)


async def test_with_tool_choice_none_a_call_is_only_text(chat, script):
    prompt = script(CALLS[chat.family])
    choice = await both_ways(chat, tools=TOOLS, tool_choice="none")
    assert OSLO in choice.message.content and not called(choice)
    assert "weather" not in prompt()


@pytest.mark.parametrize("named", [None, "weather", "time"])
async def test_a_forced_call_follows_its_schema(chat, named):
    choice = {"type": "function", "function": {"name": named}} if named else "required"
    extras = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 2}
    await both_ways(chat, **extras)
    for each in (await chat.api.create(**ASKED, **extras, n=8, stop="a")).choices:
        ((name, arguments),) = called(each)
        assert (each.finish_reason, name) == ("tool_calls", named or name)
        jsonschema.validate(json.loads(arguments), {"weather": CITY, "time": {"const": {}}}[name])


async def test_thinking_comes_apart_from_the_answer_and_the_calls(chat, script):
    if chat.family != "qwen":
        pytest.skip("only Qwen thinks")
    thought, thinking = (
        "<think>\nHm.\n</think>\n\n",
        {"chat_template_kwargs": {"enable_thinking": True}},
    )
    script(thought + "Yes.")
    message = (await both_ways(chat)).message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Yes.")

    script(f"{thought}{CALLS['qwen']}\n{CALLS['qwen']}")
    for forced in {}, {"tool_choice": "required", "extra_body": thinking}:
        choice = await both_ways(chat, tools=TOOLS, **forced)
        assert (choice.message.reasoning, called(choice)) == ("Hm.", [("weather", OSLO)] * 2)
    assert len({call.id for call in choice.message.tool_calls}) == 2

    prompt, as_json = script(thought + OSLO), {"response_format": {"type": "json_object"}}
    message = (await both_ways(chat, **as_json, extra_body=thinking)).message
    assert (message.reasoning, message.content) == ("Hm.", OSLO)
    prompt = script(OSLO)
    assert (await both_ways(chat, **as_json)).message.content == OSLO
    assert prompt().endswith("<think></think>")


async def test_logprobs_spell_the_content_beside_the_one_call_that_is_wanted(chat, script):
    call = CALLS[chat.family]
    thought = "<think>\nHm.\n</think>\n\n" if chat.family == "qwen" else ""
    script(thought + call.replace("Oslo", "Os\nlo") + f"\n{call} né")
    choice = await both_ways(chat, tools=TOOLS, parallel_tool_calls=False, logprobs=True)
    assert (called(choice), choice.finish_reason) == (
        [("weather", '{"city": "Os\nlo"}')],
        "tool_calls",
    )
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelt.decode() == choice.message.content == "né"


async def test_the_packages_stream_helper_keeps_several_choices_apart(chat):
    asked = ASKED | {"n": 3, "seed": 1, "logprobs": True, "extra_body": {"regex": "[a-z]{4}"}}
    async with chat.api.stream(**asked) as stream:
        choices = (await stream.get_final_completion()).choices
    assert [choice.index for choice in choices] == [0, 1, 2]
    for choice in choices:
        spelt = "".join(entry.token for entry in choice.logprobs.content)
        assert (choice.message.role, choice.message.content) == ("assistant", spelt)


async def test_the_package_parses_a_reply_into_its_model(chat):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad"]
        sure: bool

    reply = await chat.api.parse(**ASKED, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("field", "extras"),
    [
        ("tools", {"tools": [WEATHER, WEATHER]}),
        ("tools", {"tools": [{"type": "function", "function": {"name": 'a"b'}}]}),
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": WEATHER | {"function": {"name": "x"}}}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        (
            "tools",
            {
                "tools": [WEATHER | {"function": {"name": "f", "parameters": {"not": {}}}}],
                "tool_choice": "required",
            },
        ),
    ],
)
async def test_bad_tools_are_named(chat, field, extras):
    with pytest.raises(openai.BadRequestError) as refusal:
        await chat.api.create(**ASKED, extra_body=extras)
    assert refusal.value.param == field


async def test_an_agent_runs_on_a_template_that_knows_no_tools(llama):
    asked = ASKED | {"tools": TOOLS[1:], "max_tokens": 100, "parallel_tool_calls": False}
    async with served(llama) as api:
        create = api.chat.completions.create
        (choice,) = (await create(**asked, tool_choice="required")).choices
        assert called(choice) == [("time", "{}")]
        call_id = choice.message.tool_calls[0].id
        result = {"role": "tool", "tool_call_id": call_id, "content": "rain"}
        asked |= {"messages": [*ASKED["messages"], choice.message, result], "max_tokens": 1}
        assert (await create(**asked, tool_choice="auto")).usage.completion_tokens == 1


async def test_special_markers_are_read_forced_and_end_a_turn(tiny, tmp_path, monkeypatch):
    model = edited(tiny("spare_rows"), tmp_path)
    tokenizer = checkpoints.byte_level()
    tokenizer.add_special_tokens([tag for tag in special_ids(CHANNELS) if tag.startswith("<|")])
    tokenizer.save(str(Path(model, "tokenizer.json")))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    header = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    write = scripter(tokenizer, monkeypatch)
    async with served(model, chat_template=CHANNELS) as api:
        chat = SimpleNamespace(api=api.chat.completions)
        write(f"{thought}{header}{OSLO}<|call|>never")
        forced = {"tool_choice": "required", "reasoning_effort": "low"}
        for more in {}, forced, {"extra_body": {"skip_special_tokens": False}}:
            choice = await both_ways(chat, tools=TOOLS, **more)
            assert (called(choice), choice.finish_reason) == ([("weather", OSLO)], "tool_calls")
            assert (choice.message.reasoning, choice.message.content) == ("Hm.", None)
        write(f"{thought}<|channel|>final<|message|>Yes.")
        choice = await both_ways(chat, logprobs=True)
        assert choice.message.content == "Yes."
        assert "".join(entry.token for entry in choice.logprobs.content) == "Yes."
        choice = await both_ways(chat, extra_body={"regex": "No"})
        assert choice.message.content == "No"
