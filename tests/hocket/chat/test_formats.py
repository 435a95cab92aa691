"""A template's own format of calls and thoughts is found, and replies are read in it."""

import json
import random
import re

import pytest

from hocket.chat.known import (
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    check_parser_names,
)
from hocket.chat.lexer import Lexer
from hocket.chat.replies import ReplyParser
from hocket.chat.writing import write_calls
from hocket.runtime.errors import InvalidRequestError
from tests.support.formats import (
    CHANNELS,
    JSON,
    NAME,
    SOURCES,
    USER,
    all_special,
    parse,
    prompted,
    read,
    source,
    special_ids,
    tool,
)

STRING = {"type": "string"}
TOOLS = [
    tool("find", {"zip": STRING, "text": STRING, "n": {"type": "integer"}}),
    tool("save", {"rows": {"type": "array"}, "on": {"type": "boolean"}, "to": {"type": "object"}}),
]
CALLS = [
    ("find", {"n": 7, "text": 'a "b" <c>, {d}\n  é', "zip": "007"}),
    ("save", {"on": False, "rows": ["1", 2.5, None], "to": {"a": {"b": "c)"}}}),
    ("find", {}),
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
each_source = pytest.mark.parametrize("text", SOURCES.values(), ids=SOURCES)


def past(calls):
    tool_calls = [
        {"id": f"call_{index:024}", "function": {"name": name, "arguments": json.dumps(own)}}
        for index, (name, own) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in tool_calls]
    return [USER, {"role": "assistant", "tool_calls": tool_calls}, *results]


def turn_in(prompt):
    return re.search(r"<\|assistant\|>(.*?)<\|(done|wait)\|>", prompt, re.DOTALL)[1]


def written(calls, functions):
    return write_calls(calls, [{"name": name, "arguments": own} for name, own in functions])


@each_source
async def test_what_a_template_writes_is_read_back(text):
    made = await prompted(text, past(CALLS), tools=TOOLS)
    reply = turn_in(made.text)
    assert read(made.form, reply) == ("", "", CALLS)
    assert read(made.form, written(made.form.calls, CALLS)) == ("", "", CALLS)
    if not reply.startswith(("{", "[f")):
        assert read(made.form, f"Wait.{reply}So.") == ("", "Wait.So.", CALLS)
    prose = "find [a] {b} <use> and (c=1), [save](x)\n"
    assert read(made.form, prose) == ("", prose, [])


@each_source
async def test_a_damaged_reply_is_read_the_same_wherever_it_is_cut(text):
    calls = [("find", {"text": "ABC DEF", "zip": "GH"}), ("save", {"rows": ["I", {"J": "L"}]})]
    made = await prompted(text, past(calls), tools=TOOLS)
    reply = turn_in(made.text)
    draw = random.Random(0)
    for _ in range(25):
        at = draw.randrange(len(reply))
        noise = draw.choice(["", *'"<>{}[](),=\\\n '])
        damaged = (reply[:at] + noise + reply[at + draw.randrange(3) :])[: draw.randrange(400)]
        found = parse(made.form, damaged)
        assert parse(made.form, damaged, range(len(damaged))) == found, damaged
        arrived = found.answer + "".join(own for _, own in found.calls)
        assert all(word in arrived for word in ("ABC", "DEF", "GH") if word in damaged), damaged


@each_source
async def test_a_long_string_streams_and_is_read_once(text, monkeypatch):
    form = (await prompted(text, tools=TOOLS)).form
    before, _, _ = written(form.calls, [("find", {"text": "HERE"})]).partition("HERE")
    parser = ReplyParser(form)
    assert parser.push(before + "first", False).calls[0].arguments == '{"text": "first'
    held = []
    feed = Lexer.feed
    monkeypatch.setattr(Lexer, "feed", lambda *a: feed(*a) or held.append(len(a[0]._text)))
    for _ in range(200):
        assert parser.push(" word", False).calls[0].arguments == " word"
    assert max(held) < 20 and not parser.called


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "7", "7"),
        (STRING, "null", "null"),
        (STRING, ' "a" \n', ' "a" \n'),
        (STRING, "a</arg>b", "a</arg>b"),
        (STRING, "", ""),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', (1, None),]", ["a", [1, None]]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12345", "12345"),
        ({"anyOf": [STRING, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [STRING, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/codes/anyOf/0"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/loop"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "007", "007"),
    ],
)
async def test_a_value_is_typed_by_its_schema(schema, text, value):
    definitions = {"$defs": {"code": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}}
    definitions["$defs"]["codes"] = {"anyOf": [STRING, {"type": "null"}]}
    made = await prompted(SOURCES["tags on lines"], tools=[tool("f", {"a": schema}, **definitions)])
    reply = f"<use>\n<run=f>\n<arg=a>\n{text}\n</arg>\n</run>\n</use>"
    assert read(made.form, reply) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (
            r"""[find(text='it\'s \x41\ud83d\ude00\n\d', zip=007)]""",
            {"text": "it's A😀\n\\d", "zip": "007"},
        ),
        ('<|python_tag|>[ find( n = "7", text="""a "b", c""", ) ]', {"n": 7, "text": 'a "b", c'}),
        ("[find(text=None, n=-1)]", {"text": None, "n": -1}),
        ('[find("x")]', None),
        ("[other(a=1)]", None),
    ],
)
async def test_python_calls_are_read_as_models_write_them(reply, calls):
    form = (await prompted(SOURCES["python"], tools=TOOLS)).form
    assert read(form, reply) == (("", "", [("find", calls)]) if calls else ("", reply, []))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.find <|constrain|>json",
        "<|channel|>analysis to=functions.find code",
        " to=functions.find<|channel|>commentary json",
        "<|channel|>commentary to=functions.find",
    ],
)
async def test_channels_part_thought_answer_and_call(header):
    ids = special_ids(CHANNELS)
    form = (await prompted(CHANNELS, settings=all_special(ids), tools=TOOLS)).form
    more = "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{more}"
    assert read(form, f"{thought}<|channel|>final<|message|>Yes.") == ("Hm.", "Yes.", [])
    reply = f'{thought}<|channel|>commentary<|message|>Wait.{more}{header}<|message|>{{"n": 1}}'
    assert read(form, reply) == ("Hm.", "Wait.", [("find", {"n": 1})])
    assert form.stop_ids == {ids["<|call|>"]} and ids["<|channel|>"] in form.shown_ids


async def test_special_markers_reach_the_parser_and_never_the_answer():
    text = SOURCES["name in a tag"]
    ids = special_ids(text)
    form = (await prompted(text, settings=all_special(ids), tools=TOOLS)).form
    assert (form.shown_ids, form.stop_ids) == ({ids["</run>"]}, {ids["<|wait|>"]})
    assert read(form, "a</run>b") == ("", "ab", [])
    assert (await prompted(text, settings=all_special(ids))).form.is_plain


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (source("", thought="<muse>{{ m.reasoning_content }}</muse>"), "<muse>Hm.</muse>Yes."),
        (source("", thought="<m>{{ m.reasoning_content }}</m>", prompt="<m>\n"), "Hm.\n</m>Yes."),
        (source("", prompt="<think>\n"), "<think>Hm.</think>\n\nYes."),
        ("[THINK] and [/THINK]" + PLAIN, "[THINK]Hm.[/THINK]Yes."),
        ("{# </seed:think> #}" + PLAIN, "<seed:think>Hm.</seed:think>Yes."),
        ("{# <channel|> #}" + PLAIN, "<|channel>thought\nHm.\n<channel|>Yes."),
        (
            "{# <|END_THINKING|><|START_RESPONSE|><|END_RESPONSE|> #}" + PLAIN,
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>",
        ),
    ],
)
async def test_a_thought_is_read_in_its_templates_markers(text, reply):
    assert read((await prompted(text)).form, reply) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("name", [name for name, calls in TOOL_CALL_PARSERS.items() if calls])
async def test_a_named_format_needs_no_proof_and_is_shown_to_the_model(name):
    made = await prompted(PLAIN, past(CALLS), {"tool_call_parser": name}, tools=TOOLS)
    reply = made.text.partition("[assistant]")[2].partition(";[user]")[0]
    assert made.form.calls == TOOL_CALL_PARSERS[name]
    assert read(made.form, reply) == ("", "", CALLS)


async def test_a_named_format_of_thoughts_needs_no_sign_in_the_template():
    for name, thoughts in REASONING_PARSERS.items():
        if thoughts:
            form = (await prompted(PLAIN, settings={"reasoning_parser": name})).form
            reply = f"{thoughts.opener}Hm.{thoughts.closer}{thoughts.answer_opener}Yes."
            assert read(form, reply + thoughts.answer_closer) == ("Hm.", "Yes.", []), name


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"^tool_call_parser: 'hermez' .* hermes, "):
        check_parser_names("hermez", None)
    with pytest.raises(ValueError, match=r"^reasoning_parser: 'qwen' .* qwen3, "):
        check_parser_names("hermes", "qwen")


async def test_a_result_has_its_calls_name_and_the_id_that_the_template_wants():
    text = (await prompted(SOURCES["name, id and JSON"], past(CALLS), tools=TOOLS)).text
    calls = re.findall(r"\[USE\](\w+)\[REF\](\w{9})\[", text)
    assert calls == re.findall(r"(\w+) (\w+): ok", text) and len(set(calls)) == 3
    text = (await prompted(SOURCES["name in its id"], past(CALLS), tools=TOOLS)).text
    assert "<|one|>functions.save:1<" in text and "save functions.save:1: ok" in text


async def test_calls_get_a_turn_each_where_the_template_shows_only_one():
    text = (await prompted(CHANNELS, past(CALLS), tools=TOOLS)).text
    assert re.findall(r"functions\.(\w+)|tool<", text) == ["find", "", "save", "", "find", ""]


async def test_a_template_that_only_asks_for_a_format_gets_it():
    asking = "{{ tools | tojson }} Write <|tool_call|> followed by a JSON list." + PLAIN
    made = await prompted(asking, past(CALLS), tools=TOOLS)
    reply = made.text.partition("[assistant]")[2].partition(";[tool]ok")[0]
    assert reply.startswith("<|tool_call|>[{") and read(made.form, reply) == ("", "", CALLS)


async def test_a_prompt_that_asks_for_another_format_than_it_renders_is_not_misread():
    bare = SOURCES["bare object"]
    form = (await prompted("Write functools[...]" + bare, tools=TOOLS)).form
    call = '{"name": "find", "arguments": {}}'
    assert read(form, f"functools[{call}]") == read(form, call) == ("", "", [("find", {})])
    for example in "[f(a=1)]", "<function=f>{}</function>":
        with pytest.raises(InvalidRequestError, match=r"^tools: "):
            await prompted(f"Write {example}" + bare, tools=TOOLS)


async def test_tools_that_are_listed_after_the_question_are_no_part_of_a_call():
    listing, _, turns = SOURCES["name in a tag"].partition("{% for m")
    text = "{% for m" + turns.replace(
        "{{ m.content }}", "{{ m.content }}{% if loop.first %}" + listing + "{% endif %}"
    )
    assert (await prompted(text, tools=TOOLS)).form.calls.opener == "<run={name}>"


@pytest.mark.parametrize("forgotten", ["<use>\n", "\n</arg>", "\n</run>", "\n</use>"])
async def test_a_call_that_lacks_one_tag_is_still_read(forgotten):
    form = (await prompted(SOURCES["tags on lines"], tools=TOOLS)).form
    reply = "<use>\n<run=find>\n<arg=zip>\n007\n</arg>\n</run>\n</use>".replace(forgotten, "")
    assert read(form, reply) == ("", "", [("find", {"zip": "007"})])


@pytest.mark.parametrize("kind", ["tags on lines", "tags around keys", "quotes that are tags"])
async def test_a_key_may_have_signs_in_it(kind):
    given = {"a": 1, "a, b=c": 2, "dc": "x", "dc:title": "007", "price (USD)": "7"}
    given["to"] = {"10:30": "a:b", "Bo's (new)": {"x": "it's"}, "y": [1]}
    properties = {key: STRING if isinstance(value, str) else {} for key, value in given.items()}
    made = await prompted(SOURCES[kind], past([("f", given)]), tools=[tool("f", properties)])
    assert read(made.form, turn_in(made.text)) == ("", "", [("f", given)])


async def test_a_template_that_needs_an_objects_values_typed_is_proved():
    needy = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
        "{{ p.additionalProperties.type if p.type == 'object' }}{% endfor %}{% endfor %}"
    )
    form = (await prompted(needy + SOURCES["name in a tag"], tools=TOOLS[:1])).form
    assert form.calls.opener == "<run={name}>"


async def test_an_instruction_after_the_last_turn_is_no_part_of_a_call():
    text = SOURCES["object between tags"] + "<|system|>Answer directly, or in code.<|done|>"
    calls = (await prompted(text, tools=TOOLS)).form.calls
    assert (calls.call_end, calls.closer) == ("\n</use>", "")


async def test_llamas_tags_around_a_calls_text_may_be_left_out_or_put_around_the_call():
    start, end = "<|python_start|>", "<|python_end|>"
    text = source(f'{{"name": "{NAME}", "parameters": {JSON}}}', start + end)
    made = await prompted(text, settings=all_special(special_ids(text)), tools=TOOLS)
    call = '{"name": "find", "parameters": {}}'
    for reply in call, start + call + end, start + end + call:
        assert read(made.form, reply) == ("", "", [("find", {})])
    assert read(made.form, f"{start}Wait.{end}{call}") == ("", "Wait.", [("find", {})])
    assert not made.form.stop_ids


async def test_tags_around_a_tools_result_do_not_frame_an_answer():
    text = source("", thought="<think>{{ m.reasoning_content }}</think>").replace(
        "{{ m.content }}",
        "{{ '<response>' + m.content + '</response>' if m.role == 'tool' else m.content }}",
    )
    answer = "<response>ok</response>"
    assert read((await prompted(text)).form, "<think>Hm.</think>" + answer) == ("Hm.", answer, [])


async def test_a_name_may_begin_with_the_word_that_heads_an_answer():
    text = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.content %}>>>all\n{{ m.content }}{% endif %}"
        f"{{% for c in m.tool_calls or [] %}}>>>{NAME}\n{JSON}{{% endfor %}}<|done|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|assistant|>>>>{% endif %}"
    )
    form = (await prompted(text, tools=[tool("allocate", {})])).form
    assert read(form, "allocate\n{}") == ("", "", [("allocate", {})])
    assert read(form, "all\n{}") == ("", "{}", [])
