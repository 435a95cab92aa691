import asyncio
import json
import re
import threading

import jsonschema
import pytest

from hocket import InvalidRequestError, SamplingParams
from hocket.runtime.sampling import grammars, guide
from tests.support import checkpoints
from tests.support.checkpoints import EOS, edited
from tests.support.engines import greedy, prompt, running, stats_when, whole
from tests.support.reference import assert_greedy

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "猫"]}, {"type": "null"}]}},
}


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama) as engine:
        yield engine


async def choices(engine, **params):
    asked = SamplingParams(**{"max_tokens": 200, "n": 12, "seed": 1} | params)
    return (await whole(engine.generate(prompt(5), asked))).choices


@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"top_k": 2, "repetition_penalty": 1.5},
        {"logit_bias": {EOS: 100}},
        {"logit_bias": {EOS: -100}, "min_tokens": 150},
        {"stop_token_ids": [checkpoints.byte_level().token_to_id("1")]},
        {"ignore_eos": True},
    ],
)
@pytest.mark.parametrize("drafts", [None, "ngram"])
async def test_every_reply_that_stops_is_valid(llama, device, random_drafts, drafts, extras):
    async with running(llama, device=device, speculative_model=drafts) as engine:
        for choice in await choices(engine, json_schema=PERSON, **extras):
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.text), PERSON)


@pytest.mark.parametrize(
    "regex",
    [r"\d{3}-\w+?/[é猫🙂]{2}", "(yes|no)", r"^a\/b\\\n/$", "a\nb", "", "</s>|<s>", "(?i)ab"],
)
async def test_a_regex_matches_the_whole_reply(engine, regex):
    stopped = [c for c in await choices(engine, regex=regex) if c.finish_reason == "stop"]
    assert stopped and all(re.fullmatch(regex, c.text, re.ASCII) for c in stopped)


@pytest.mark.parametrize(
    ("outputs", "regex"),
    [
        ({"choice": ["yes", "yes!", "猫"]}, "yes!?|猫"),
        ({"grammar": 'root ::= "(" root ")" | [0-9]'}, r"\(*\d\)*"),
    ],
)
async def test_vllms_structured_outputs_hold(engine, outputs, regex):
    for choice in await choices(engine, structured_outputs=outputs):
        assert choice.finish_reason == "stop" and re.fullmatch(regex, choice.text)


async def test_a_sentencepiece_reply_keeps_its_spaces(tiny, tmp_path):
    model = edited(tiny("spare_rows"), tmp_path)
    checkpoints.sentencepiece().save(f"{model}/tokenizer.json")
    async with running(model) as engine:
        assert {c.text for c in await choices(engine, regex=" a wé")} == {" a wé"}


async def test_a_schema_may_be_text_and_a_cut_reply_says_length(engine):
    (choice,) = await choices(engine, json_schema=json.dumps(PERSON), n=1, max_tokens=3)
    assert (choice.text, choice.finish_reason) == ('{"n', "length")


async def test_what_could_make_a_stopped_reply_invalid_is_refused(engine):
    lenient = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    for field, params in {
        "regex": {"json_schema": PERSON, "regex": "a"},
        "json_schema": {"json_schema": lenient},
    }.items():
        with pytest.raises(InvalidRequestError, match=f"^{field}: "):
            await choices(engine, **params)


async def test_a_grammar_with_no_way_on_fails_alone(engine, llama):
    neighbour = asyncio.create_task(whole(engine.generate(prompt(5), greedy(20))))
    with pytest.raises(InvalidRequestError, match="no token can continue"):
        await choices(
            engine, regex="ab", stop_token_ids=[checkpoints.byte_level().token_to_id("b")]
        )
    assert_greedy(llama, await neighbour)


async def test_a_slow_compilation_stalls_nobody_and_may_be_abandoned(engine, llama, monkeypatch):
    gate, build = threading.Event(), grammars.LLMatcher
    monkeypatch.setattr(grammars, "LLMatcher", lambda *a, **k: gate.wait(60) and build(*a, **k))
    kept, dropped = (asyncio.create_task(choices(engine, regex=r, n=1)) for r in ("slow", "gone"))
    await stats_when(engine, lambda stats: stats.waiting == 2)
    assert_greedy(llama, await whole(engine.generate(prompt(5), greedy(20))))
    dropped.cancel()
    await stats_when(engine, lambda stats: stats.waiting == 1)
    gate.set()
    assert (await kept)[0].text == "slow"


async def test_harmless_keywords_are_taken(engine):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    schema = {"type": "array", "items": int64, "maxItems": 2, "uniqueItems": False}
    for choice in await choices(engine, json_schema=schema):
        jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize("stuck", [True, False])
async def test_a_grammar_that_is_slow_to_follow_fails_alone(llama, monkeypatch, stuck):
    gate, allowed, slowed = threading.Event(), guide.Guide._allowed, []

    def slowly(self, drafts):
        if self._earliest_stop > 5:
            slowed.append(gate.wait(60) if stuck else self.grammar.charge(0.6))
        return allowed(self, drafts)

    monkeypatch.setattr(guide.Guide, "_allowed", slowly)
    async with running(llama) as engine:
        slow, other = await asyncio.gather(
            choices(engine, regex="slow", min_tokens=1),
            choices(engine, regex="a{40}", n=2),
            return_exceptions=True,
        )
        assert len(slowed) == (0 if stuck else 2) and not (await engine.stats()).migrations
        gate.set()
    assert isinstance(slow, InvalidRequestError) and "too long" in str(slow)
    assert [choice.text for choice in other] == ["a" * 40] * 2


async def test_quick_grammars_pass_slow_ones_and_outlive_their_checker(engine):
    checker, gate = engine.validator._checker, threading.Event()
    checker._lanes[5.0].submit(gate.wait, 60)
    assert (await choices(engine, regex="first", n=1))[0].text == "first"
    for process in checker._processes._idle:
        process.kill()
        process.wait()
    assert (await choices(engine, regex="second", n=1))[0].text == "second"
    gate.set()


@pytest.mark.parametrize("pattern", ['^[^"]{3}$', r"^[^-a\\]{3}$"])
async def test_a_pattern_that_bans_a_quote_or_a_backslash(engine, pattern):
    tempting = {checkpoints.byte_level().token_to_id(sign): 50 for sign in '"\\'}
    schema = {"type": "string", "pattern": pattern}
    for choice in await choices(engine, json_schema=schema, logit_bias=tempting):
        jsonschema.validate(json.loads(choice.text), schema)


async def test_replies_keep_to_an_open_range_and_to_exact_constants(engine):
    tempting = {checkpoints.byte_level().token_to_id("0"): 3}
    share = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    parts = [share, {"const": 0.9481133571243931}, {"const": "猫\u2028"}]
    schema = {"type": "array", "prefixItems": parts, "minItems": 3, "items": False}
    for choice in await choices(engine, json_schema=schema, logit_bias=tempting):
        jsonschema.validate(json.loads(choice.text), schema)


async def test_a_grammar_that_needs_a_suppressed_token_fails_with_a_reason(llama, tmp_path):
    banned = [checkpoints.byte_level().token_to_id("b")]
    model = edited(llama, tmp_path, "generation_config.json", suppress_tokens=banned)
    async with running(model) as engine:
        assert {c.text for c in await choices(engine, regex="a[bc]")} == {"ac"}
        with pytest.raises(InvalidRequestError, match="no token can continue"):
            await choices(engine, regex="ab")
