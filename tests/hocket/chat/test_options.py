"""What a chat asks for beside its messages reaches the prompt."""

import pytest

from hocket.chat.template import ChatTemplate
from hocket.chat.tools import read_options
from hocket.runtime.errors import ContextLengthError, InvalidRequestError
from tests.support.tools import TEMPLATES, TOOLS

USER = {"role": "user", "content": "hi"}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"
THINKING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] | trim }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)


def prompt(source, messages=(USER,), defaults=None, **chat):
    sources = source if isinstance(source, dict) else {"default": source}
    template = ChatTemplate(sources, {}, defaults=defaults)
    options = read_options(chat)
    return template.prompt(list(messages), options, options.must_call, 1000, 32_000)


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("source", "last", "end", "is_thinking"),
    [
        (PLAIN, said("It is "), "It is ", False),
        (PLAIN, said(""), "", False),
        (THINKING, said("It is "), "It is", False),
        (THINKING, said("<think>\nSo "), "<think>\nSo ", True),
        (THINKING, said(None, reasoning="So "), "<think>\nSo ", True),
        (PLAIN.replace("m.content", "m.content if m.role == 'user'"), said("It"), "It", False),
    ],
)
async def test_the_last_message_is_continued(source, last, end, is_thinking):
    made = await prompt(source, [USER, last], continue_final_message=True)
    assert made.text == f"[user]hi;[assistant]{end}"
    assert (made.form.is_thinking, made.form.may_think) == (is_thinking, False)


async def test_the_generation_prompt_may_be_left_out():
    assert (await prompt(PLAIN, add_generation_prompt=False)).text == "[user]hi;"


@pytest.mark.parametrize(
    ("chat", "text"),
    [
        ({}, "a||False"),
        ({"reasoning_effort": "low"}, "a|low|True"),
        ({"reasoning_effort": "max"}, "a|high|True"),
        ({"reasoning_effort": "none"}, "a||False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "a|low|0"),
        ({"chat_template_kwargs": {"x": "b"}, "documents": [{"text": "D"}]}, "Db||False"),
    ],
)
async def test_variables_reach_the_template(chat, text):
    source = (
        "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
        "{{ raise_exception('unknown') }}{% endif %}"
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
        "{{ x }}|{{ reasoning_effort }}|{{ enable_thinking }}"
    )
    made = await prompt(source, defaults={"x": "a", "enable_thinking": False}, **chat)
    assert made.text == text


async def test_only_allowed_tools_are_shown():
    made = await prompt(TEMPLATES["qwen"], tools=TOOLS, tool_choice=allowed("auto", "time"))
    assert made.text.startswith("[tool time][user]") and made.form.names == {"time"}
    assert read_options({"tools": TOOLS, "tool_choice": allowed("required", "time")}).must_call


@pytest.mark.parametrize(
    ("field", "chat"),
    [
        ("continue_final_message", {"continue_final_message": True, "add_generation_prompt": True}),
        ("reasoning_effort", {"reasoning_effort": "much"}),
        ("documents", {"documents": ["a"]}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": allowed("auto", "other")}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": allowed("required")}),
    ],
)
def test_a_bad_option_is_named(field, chat):
    with pytest.raises(InvalidRequestError, match=f"^{field}: "):
        read_options(chat)


@pytest.mark.parametrize("name", ["default", "tool_use"])
async def test_a_template_that_always_lists_tools_runs_with_none(name):
    sources = {"default": PLAIN, name: "{% for t in tools %}{{ t }}{% endfor %}" + PLAIN}
    assert (await prompt(sources, tools=TOOLS, tool_choice="none")).text == "[user]hi;[assistant]"


async def test_a_template_that_knows_no_tools_gets_them_as_text():
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "rain"}
    made = await prompt(PLAIN, [USER, said(None, tool_calls=[call]), result, USER], tools=TOOLS)
    offer, reply, answered, _ = made.text.split(";")
    assert '{"name": "time"}' in offer and "Lima" in offer and offer.endswith("\n\nhi")
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</' in reply
    assert answered.startswith("[user]Result of") and answered.endswith("rain\n\nhi")


@pytest.mark.parametrize(
    ("source", "bound", "after", "may_call"),
    [
        (PLAIN, True, [], False),
        (PLAIN, True, [USER], True),
        (PLAIN, False, [], True),
        (TEMPLATES["qwen"], True, [], True),
    ],
)
async def test_under_a_schema_an_untaught_model_answers_a_result(source, bound, after, may_call):
    call = {"id": "1", "function": {"name": "time", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "noon"}
    messages = [USER, said(None, tool_calls=[call]), result, *after]
    options = read_options({"tools": TOOLS})
    template = ChatTemplate({"default": source}, {})
    made = await template.prompt(messages, options, bound, 1000, 32_000)
    assert bool(made.form.calls) == may_call


async def test_parts_are_read_as_clients_send_them():
    parts = [
        *({"type": kind, "text": "a"} for kind in ("text", "input_text", "output_text")),
        {"type": "thinking", "thinking": "b", "closed": True},
        "c",
    ]
    assert (await prompt(TURNS, [said(parts)], tools=[])).text == "[assistant]a\na\na\nb\nc;"
    image = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    assert (await prompt(TURNS, [USER | {"content": [image]}])).images[0].url == "data:,"


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
async def test_a_past_thought_is_there_under_every_key(given):
    source = "{{ messages[0].reasoning_content ~ messages[0].reasoning ~ messages[0].thinking }}"
    assert (await prompt(source, [said("", **{given: "a"})])).text == "aaa"


async def test_instructions_are_joined_where_the_template_refuses_a_later_one():
    refusing = "{{ raise_exception('late') if 'system' in messages[1:] | map(attribute='role') }}"
    system = {"role": "system", "content": "a"}
    made = await prompt(refusing + TURNS, [system, USER, system | {"role": "developer"}])
    assert made.text == "[system]a\n\na;[user]hi;"


@pytest.mark.parametrize("messages", [[USER] * 1001, [said("a" * 32_001)]])
async def test_a_chat_that_cannot_fit_is_refused_in_the_words_that_gateways_know(messages):
    with pytest.raises(ContextLengthError, match="maximum context length is 1000 tokens"):
        await prompt(PLAIN, messages)
