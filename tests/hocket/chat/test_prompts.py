"""A call's format is proved on its template, and all of a conversation reaches the prompt."""

import pytest

from hocket.chat.known import HERMES
from hocket.chat.template import ChatTemplate
from hocket.chat.tools import ChatOptions, Function
from hocket.runtime.errors import InvalidRequestError

TOOLS = ChatOptions([{"type": "function", "function": {"name": "f"}}], [Function("f")])
NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
BARE = f'{{"name": "{NAME}", "parameters": {JSON}}}'
MARKED = f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>'
ONE_ONLY = "{% if loop.index > 1 %}{{ raise_exception('one only') }}{% endif %}"
PAIRS = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }},{% endfor %}"
USER = {"role": "user", "content": "hi"}


def source(call=MARKED, content="{{ m.content }}", end="<|eot_id|>"):
    """It has every word by which Llama's and Hermes' templates might be known."""
    return (
        '{% if tools %}ipython "parameters" <tool_call> {{ tools | tojson }}{% endif %}'
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        + content
        + "{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}"
        + end
        + "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant{% endif %}"
    )


def prompt(text, *messages, options=TOOLS):
    template = ChatTemplate({"default": text}, {})
    return template.prompt([USER, *messages], options, False, 1000, 32_000)


def past(arguments, **more):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **more}


@pytest.mark.parametrize(
    ("text", "opener", "single"),
    [
        (source(), "<tool_call>\n", False),
        (
            source(content="{{ '<think></think>' if m.tool_calls }}{{ m.content }}"),
            "<tool_call>\n",
            False,
        ),
        (source(MARKED.replace(" | tojson", "")), "<tool_call>\n", False),
        (source(ONE_ONLY + BARE), "", True),
        (source(BARE).replace("<|start_h", "{{ ' ' if m and m.tool_calls }}<|start_h"), "", False),
        (source(BARE, end="{{ '<|eom_id|>' if m.tool_calls else '<|eot_id|>' }}"), "", False),
        (source(f"<function={NAME}>{JSON}</function>"), "<function={name}>", False),
        (source(f"[TOOL_CALLS]{BARE}"), "[TOOL_CALLS]", False),
        (source(f"<tool_call>{NAME}\n{JSON}</tool_call>"), "<tool_call>{name}\n", False),
        (source(f"<tool_call>[{BARE}]</tool_call>"), "<tool_call>[", False),
        (source(MARKED.replace('"name"', '"tool"')), "<tool_call>\n", False),
    ],
)
async def test_a_format_that_parses_back_is_taken(text, opener, single):
    made = await prompt(text, past('{"a": "b"}'))
    assert (made.form.calls.opener, made.form.parallel) == (opener, not single)
    assert '{"a": "b"}' in made.text


@pytest.mark.parametrize(
    "call",
    [
        "",
        MARKED.replace(JSON, "{}"),
        f"{JSON}<to>{NAME}",
        f"{NAME}: {{{{ c.function.arguments.values() | join(' ') }}}}",
        MARKED.replace("tojson", "tojson | replace('&', '&amp;')"),
        "{{ raise_exception('no') }}",
    ],
)
async def test_any_other_is_refused_only_where_the_model_may_choose_to_call(call):
    with pytest.raises(InvalidRequestError, match=r"^tools: .* name one with tool_call_parser"):
        await prompt(source(call))
    assert (await prompt(source(call), options=ChatOptions())).form.calls is None
    forced = ChatOptions(TOOLS.tools, TOOLS.callable, must_call=True)
    assert (await prompt(source(call), options=forced)).form.calls == HERMES


async def test_a_variable_that_changes_the_format_is_noticed():
    text = source("{% if python %}" + f"[{NAME}({PAIRS})]" + "{% else %}" + BARE + "{% endif %}")
    assert (await prompt(text)).form.calls.opener == ""
    options = ChatOptions(TOOLS.tools, TOOLS.callable, template_kwargs={"python": True})
    assert (await prompt(text, options=options)).form.calls.opener == "[{name}"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"refusal": "No."}, "assistant<|end_header_id|>No.<"),
        ({"content": "Hm.", "refusal": "No."}, "Hm.\nNo."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"function_call": {"name": "g", "arguments": "{}"}}, '{"name": "g", "arguments": {}}'),
        ({"role": "function", "name": "g", "content": "7"}, "tool<|end_header_id|>7"),
        (past('{"a": 0.12345678901234567890123}'), "0.12345678901234567890123"),
        (past('{"a": 1e400}'), "1e400"),
        (past('{"a": "first", "a": "second"}'), "first"),
        (past(r'{"a": "\ud83d"}'), "ud83d"),
        (past('{"a": "b\nc"}'), r'{"a": "b\nc"}'),
        (past('{"a": "left open'), "left open"),
    ],
)
async def test_a_past_message_is_shown(message, shown):
    assert shown in (await prompt(source(), {"role": "assistant"} | message)).text


async def test_an_older_call_is_shown_by_a_template_without_tools():
    text = "{% for m in messages %}{{ m.content }};{% endfor %}"
    message = {"role": "assistant", "function_call": {"name": "g", "arguments": '{"a": 1}'}}
    assert (await prompt(text, message, options=ChatOptions())).text == 'hi;g({"a": 1});'


async def test_text_beside_a_call_gets_its_own_turn_only_where_it_would_be_dropped():
    message = past("{}", content="Wait.")
    assert "Wait.<tool_call>" in (await prompt(source(), message)).text
    either = source(content="{{ m.content if not m.tool_calls }}")
    turn = "Wait.<|eot_id|><|start_header_id|>assistant<|end_header_id|><tool_call>"
    assert turn in (await prompt(either, message)).text


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("shows", "messages", "expected"),
    [
        (
            "m.role != 'system' or loop.first",
            [said("system", "a"), USER, said("system", "b")],
            "system:a\n\nb;user:hi;",
        ),
        (
            "m.role != 'system' or loop.nextitem.role != 'system'",
            [said("system", "a"), said("system", "b"), USER],
            "system:a\n\nb;user:hi;",
        ),
        ("m.role != 'developer'", [said("developer", "a"), USER], "system:a;user:hi;"),
        ("m.role != 'tool'", [USER, said("tool", "7")], "user:hi;user:7;"),
        ("true", [USER, past("{}", content="Hm.")], "user:hi;assistant:Hm.\nf({});"),
        ("loop.last", [said("system", "a"), USER, said("assistant", "b"), USER], "user:hi;"),
    ],
)
async def test_a_skipped_message_is_reshaped_unless_it_is_ordinary(shows, messages, expected):
    text = "{{ tools or '' }}{% for m in messages %}{% if " + shows + " %}"
    text += "{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}"
    template = ChatTemplate({"default": text}, {})
    assert (await template.prompt(messages, ChatOptions(), False, 1000, 1000)).text == expected


async def test_an_ordinary_chat_is_rendered_once_and_a_format_is_proved_once(monkeypatch):
    template = ChatTemplate({"default": source()}, {})
    messages = [said("system", "a"), USER, said("assistant", "b"), USER]
    await template.prompt(messages, TOOLS, False, 1000, 1000)
    renders = []
    monkeypatch.setattr(template._usual, "render", lambda *given: renders.append(given) or "")
    assert (await template.prompt(messages, TOOLS, False, 1000, 1000)).form.calls
    assert len(renders) == 1


@pytest.mark.parametrize(
    ("text", "message", "cause"),
    [
        (
            source(content="{{ raise_exception('two at most') if loop.index > 2 }}"),
            past("{}", content="Hm."),
            r"text of this assistant message \(in messages\[1\]\)",
        ),
        (source(), {"role": "assistant", "audio": {"id": "1"}}, "audio"),
        (source(), {"role": "user", "content": [{"type": "text", "content": "hi"}]}, "text"),
        (source(), {"role": "user", "contents": "hi"}, "a user message needs `content`"),
        (source(), {"role": "system", "content": None}, "a system message needs `content`"),
    ],
)
async def test_what_cannot_be_shown_is_refused(text, message, cause):
    with pytest.raises(InvalidRequestError, match=f"^messages: .*{cause}"):
        await prompt(text, message, options=ChatOptions())


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("field", "message", "options"),
    [
        ("messages", {"role": "assistant", "tool_calls": past("")["tool_calls"] * 300_000}, {}),
        ("messages", {"role": "user", "content": [{"type": "text", "text": ""}] * 10_000}, {}),
        ("messages", USER | {"extra": nested(200)}, {}),
        ("messages", past("1" * 40_000), {}),
        ("tools", USER, {"tools": [{"enum": [0] * 20_000}]}),
        ("chat_template_kwargs", USER, {"template_kwargs": {"a": [0] * 20_000}}),
    ],
)
async def test_bulk_is_refused_before_the_template_runs(field, message, options):
    text = "{{ raise_exception('it ran') }}{{ tools }}"
    with pytest.raises(InvalidRequestError, match=f"^{field}: (is too|is nested|.* 40002 char)"):
        await prompt(text, message, options=ChatOptions(**options))
