"""Whatever the grammar of a call lets a model write is read as a call that fits its schema."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from hocket.chat.tools import read_options
from hocket.chat.writing import write_calls
from hocket.grammar.demand import read_demand
from hocket.grammar.lark import write_grammar
from hocket.runtime.errors import InvalidRequestError
from tests.support import checkpoints
from tests.support.formats import (
    CHANNELS,
    SOURCES,
    all_special,
    parse,
    prompted,
    special_ids,
    tool,
)

PROPERTIES = {
    "note": {"type": "string"},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "unit": {"$ref": "#/$defs/unit"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "dry": {"type": "boolean"},
    "who": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
}
TOOLS = [
    tool(
        "plan", PROPERTIES, required=["code", "days"], **{"$defs": {"unit": {"enum": ["1", "c"]}}}
    ),
    tool("plan_b", {}),
]
ALL = SOURCES | {"channels": CHANNELS}


class Model:
    """Its tokens are bytes, and the given special ones."""

    def __init__(self, special):
        self.backend = checkpoints.byte_level()
        self.backend.add_special_tokens(["<|stop|>", *special])
        self.ids = {text: self.backend.token_to_id(text) for text in special}
        self.eos = self.backend.token_to_id("<|stop|>")
        self.tokenizer = LLTokenizer(self.backend.to_str(), eos_token=self.eos)
        texts = [self.text([token]) for token in range(self.backend.get_vocab_size())]
        self.is_ascii = np.array([text.isascii() or text in special for text in texts])
        self.weights = np.array([20 if text in special or text in '"]}<' else 1 for text in texts])

    async def start(self, text, **chat):
        self.form = (await prompted(text, settings=all_special(self.ids), **chat)).form
        grammar = write_grammar(read_demand({}, read_options(chat)), self.form, self.ids.get)
        self.matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not self.matcher.get_error()

    def text(self, tokens):
        return self.backend.decode(tokens, skip_special_tokens=False)

    def may_write(self, text):
        matcher = self.matcher.deep_copy()
        tokens = self.backend.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def walk(self, draw):
        """A random reply, or None if it is still going on."""
        matcher = self.matcher.deep_copy()
        tokens = []
        while len(tokens) < 300:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            assert not matcher.is_error(), self.text(tokens)
            allowed = np.unpackbits(bits, bitorder="little")[: len(self.weights)]
            if allowed[self.eos]:
                return self.text(tokens)
            chances = (allowed * self.weights * (self.is_ascii + 1e-9)).cumsum()
            tokens.append(int(chances.searchsorted(draw.random() * chances[-1])))
            matcher.consume_token(tokens[-1])
        return None


def written(model, *calls):
    return write_calls(model.form.calls, [{"name": name, "arguments": own} for name, own in calls])


@pytest.mark.parametrize("text", ALL.values(), ids=ALL)
async def test_a_forced_call_fits_its_schema(text):
    model = Model(special_ids(text))
    await model.start(text, tools=TOOLS[:1], tool_choice="required")
    draw = random.Random(0)
    replies = list(filter(None, (model.walk(draw) for _ in range(12))))
    assert replies
    for reply in replies:
        found = parse(model.form, reply)
        assert found.called and not found.answer, reply
        for _, arguments in found.calls:
            jsonschema.validate(json.loads(arguments), TOOLS[0]["function"]["parameters"])


@pytest.mark.parametrize("are_tokens", [True, False])
@pytest.mark.parametrize("text", ALL.values(), ids=ALL)
async def test_a_model_may_write_a_valid_call_in_its_own_way_and_no_other(text, are_tokens):
    model = Model(special_ids(text) if are_tokens else {})
    simple = {key: PROPERTIES[key] for key in ("note", "days", "dry")}
    tools = [tool("plan", simple, required=["days"], additionalProperties=False), TOOLS[1]]
    strict = [each | {"function": each["function"] | {"strict": True}} for each in tools]
    valid = ("plan", {"note": 'a "b" < c\n', "days": 2, "dry": True})
    header = "<|channel|>final<|message|>" if text == CHANNELS else ""
    for chat in {"tools": tools, "tool_choice": "required"}, {"tools": strict}:
        await model.start(text, **chat)
        assert model.may_write(written(model, valid))
        assert model.may_write(written(model, valid, ("plan_b", {}))) == model.form.parallel
        for invalid in {"days": 10}, {"note": "a"}, {"days": 1, "other": 1}:
            assert not model.may_write(written(model, ("plan", invalid)))
        assert not model.may_write(written(model, ("other", {})))
        assert model.may_write(header + "Just so.") == ("tool_choice" not in chat)


async def test_a_rule_that_pairs_cannot_enforce_is_refused_by_name():
    tools = [tool("f", {"a": {}}, minProperties=1)]
    with pytest.raises(InvalidRequestError, match=r"^tools: f has minProperties at the top"):
        await Model({}).start(SOURCES["python"], tools=tools, tool_choice="required")


@pytest.mark.parametrize("kind", ["tags on lines", "quotes that are tags"])
async def test_a_schemas_own_text_is_not_taken_for_the_formats(kind):
    model = Model(special_ids(SOURCES[kind]))
    key = "dc:path (a, b)"
    tools = [tool("f", {key: {"enum": ["/u/{id}"]}}, required=[key])]
    await model.start(SOURCES[kind], tools=tools, tool_choice="required")
    draw = random.Random(0)
    replies = list(filter(None, (model.walk(draw) for _ in range(3))))
    assert replies
    for reply in replies:
        assert json.loads(parse(model.form, reply).calls[0][1]) == {key: "/u/{id}"}


async def test_a_held_string_ends_where_the_parser_ends_it():
    model = Model({})
    tools = [tool("f", {key: PROPERTIES[key] for key in ("note", "days")})]
    await model.start(SOURCES["tags on lines"], tools=tools, tool_choice="required")
    assert not model.may_write(written(model, ("f", {"note": "a</arg><arg=days>many"})))
    assert model.may_write(written(model, ("f", {"note": "a"})).replace("\n</arg>", "</arg>"))


@pytest.mark.parametrize("are_tokens", [True, False])
@pytest.mark.parametrize("text", ["{# <think></think> #}" + SOURCES["tags around keys"], CHANNELS])
async def test_a_thought_may_follow_a_line_break_beside_a_strict_tool(text, are_tokens):
    model = Model(special_ids(text) if are_tokens else {})
    strict = TOOLS[1] | {"function": TOOLS[1]["function"] | {"strict": True}}
    await model.start(text, tools=[strict])
    thoughts = model.form.thoughts
    thought = f"\n{thoughts.opener}Hm.{thoughts.closer}"
    for rest in written(model, ("plan_b", {})), thoughts.answer_opener + "Yes.":
        assert model.may_write(thought + rest) and model.may_write(rest)
        assert parse(model.form, thought + rest).thinking == "Hm."
    assert model.may_write(thoughts.answer_opener + "\nYes.")


async def test_a_call_in_a_thought_is_none_where_no_schema_held_it():
    text = "{# [BEGIN FINAL RESPONSE] #}" + SOURCES["object between tags"]
    text += "{{ 'Here are my reasoning steps:' if add_generation_prompt }}"
    model = Model({})
    strict = TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}
    await model.start(text, tools=[strict])
    invalid = written(model, ("plan", {"days": "many"}))
    reply = f"Hm.{invalid}[BEGIN FINAL RESPONSE]Yes."
    assert model.may_write(reply) and not parse(model.form, reply).calls
