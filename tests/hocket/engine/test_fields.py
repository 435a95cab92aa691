"""vLLM's extra request fields mean what they mean there. The random comparison has bans too."""

import asyncio
import json
import re

import pytest
import transformers

from hocket import ContextLengthError, InvalidRequestError, SamplingParams
from tests.support import checkpoints, reference
from tests.support.checkpoints import BOS, EOS, edited
from tests.support.engines import across_a_kill, greedy, prompt, running, stats_when, whole
from tests.support.random_features import BAD_WORDS, BYTES, FEW_TOKENS, assert_sampled
from tests.support.scripted import THINKING_TEMPLATE, call, scripter

A, B, C = map(BYTES.token_to_id, "abc")
HI = [{"role": "user", "content": "hi"}]
CONTEXT = 512


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama, chat_template=THINKING_TEMPLATE) as engine:
        yield engine


@pytest.fixture
def say(monkeypatch):
    return scripter(BYTES, monkeypatch)


async def reply(engine, given="x", **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | params)
    return await whole(engine.generate(given, params))


async def test_a_bad_word_lies_within_the_reply(engine):
    bias = {A: 90, B: 60}
    result = await reply(engine, "aa", logit_bias=bias, bad_words=["aaa"], max_tokens=7)
    assert result.text == "aabaaba"


async def test_a_words_form_after_a_space_is_banned_if_it_has_as_many_tokens(tiny, tmp_path):
    tokenizer = checkpoints.byte_level()
    tokenizer.add_tokens([" a"])
    model = edited(tiny("spare_rows"), tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    async with running(model) as engine:
        params = SamplingParams(bad_words=[" ab", "bc"])
        job = await engine.validator.completion("x", params)
        # The model has more rows than the tokenizer has tokens, and those are never sampled.
        for regex in None, "a+":
            spare = await reply(engine, allowed_token_ids=[A, 999], regex=regex, max_tokens=2)
            assert spare.text == "aa"
        with pytest.raises(InvalidRequestError, match=r"^allowed_token_ids: could leave no"):
            await reply(engine, allowed_token_ids=[999])
    assert job.sampling.bad_words == [(A, B), (tokenizer.token_to_id(" a"), B), (B, C)]


async def test_bans_hold_across_a_replicas_death(llama):
    params = SamplingParams(
        max_tokens=40, seed=1, n=2, allowed_token_ids=FEW_TOKENS[1:], bad_words=BAD_WORDS
    )
    async with running(llama, speculative_model="ngram") as engine:
        result = await across_a_kill(engine, engine.generate(prompt(5), params))
        await assert_sampled(engine, llama, prompt(5), params, result)


async def test_logprobs_are_the_models_own_and_a_prompts_have_ranks(engine, llama):
    result = await reply(engine, prompt(9), allowed_token_ids=[A], logprobs=0, prompt_logprobs=0)
    expected = reference.logits(llama, prompt(9)).log_softmax(1)
    assert result.logprobs[0].logprob == pytest.approx(expected[-1, A].item(), abs=1e-4)
    ranks = [(row >= row[t]).sum() for row, t in zip(expected, prompt(9)[1:], strict=False)]
    assert [entry.rank for entry in result.prompt_logprobs[1:]] == ranks


async def test_a_grammar_keeps_to_the_bans_and_may_always_end(engine):
    result = await reply(engine, regex="[abc]{1,3}", allowed_token_ids=[B], logit_bias={EOS: 99})
    assert (result.text, result.finish_reason) == ("bbb", "stop")
    result = await reply(engine, regex="a[bc]", bad_words=["ab"], logit_bias={B: 99})
    assert result.text == "ac"
    for bans in {"bad_words": ["ab"]}, {"allowed_token_ids": [A, EOS]}:
        with pytest.raises(InvalidRequestError, match="cannot be followed"):
            await reply(engine, regex="ab", **bans)


@pytest.mark.parametrize(
    ("params", "text", "stop_reason"),
    [
        ({}, "ab cd", None),
        ({"skip_special_tokens": False}, "ab<s> cd", None),
        ({"include_stop_str_in_output": True}, "ab cd", None),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, "ab<s> cd</s>", None),
        ({"stop": ["d", "b c"]}, "a", "b c"),
        ({"stop": "b c", "include_stop_str_in_output": True}, "ab c", "b c"),
        ({"stop": ["b", "d"], "min_tokens": 1}, "a", "b"),
        ({"stop": ["b", "d"], "min_tokens": 2}, "ab c", "d"),
        ({"stop": "<s"}, "ab cd", None),
        ({"stop": "<s", "skip_special_tokens": False}, "ab", "<s"),
        ({"stop_token_ids": [C]}, "ab ", C),
        ({"stop_token_ids": [C], "include_stop_str_in_output": True}, "ab c", C),
        ({"stop_token_ids": [EOS]}, "ab cd", None),
        ({"stop": "b", "regex": "ab cd"}, "ab cd", None),
    ],
    ids=str,
)
async def test_what_ends_a_text_and_what_it_shows(engine, say, params, text, stop_reason):
    say("ab cd" if "regex" in params else "ab<s> cd")
    result = await reply(engine, **params)
    assert (result.text, result.finish_reason, result.stop_reason) == (text, "stop", stop_reason)


@pytest.mark.parametrize("stop", ["Oslo", "\n", "}", "name"])
async def test_a_stop_string_ends_free_text_and_never_a_strict_call(engine, say, stop):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    params = SamplingParams(temperature=0, max_tokens=200, stop=stop)
    say(f"In {stop} it rains.")
    assert (await whole(engine.chat(HI, params, tools=tools))).text == "In "
    say("So:" + call("f", '{"city": "Oslo"}'))
    result = await whole(engine.chat(HI, params, tools=tools))
    assert [json.loads(each.arguments) for each in result.tool_calls] == [{"city": "Oslo"}]


@pytest.mark.parametrize("keep", [1, 2, 5, 12, 13, 99])
@pytest.mark.parametrize("special", [True, False])
async def test_truncation_is_the_tokenizers_unless_a_side_is_given(engine, llama, keep, special):
    text = "Hello, world"
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, truncation_side="left")
    ids = tokenizer.encode(text, add_special_tokens=special)
    own = tokenizer.encode(text, add_special_tokens=special, truncation=True, max_length=keep)

    async def kept(given, side):
        asked = {"truncate_prompt_tokens": keep, "truncation_side": side}
        params = SamplingParams(add_special_tokens=special, **asked)
        return (await engine.validator.completion(given, params)).prompt

    assert await kept(text, None) == own
    assert await kept(text, "left") == await kept(ids, None) == ids[-keep:]
    assert await kept(text, "right") == await kept(ids, "right") == ids[:keep]


async def test_minus_one_keeps_what_fits(engine):
    job = await engine.validator.completion(prompt(600), greedy(9, truncate_prompt_tokens=-1))
    assert (job.prompt, job.max_tokens) == (prompt(600)[1 - CONTEXT :], 1)
    job = await engine.validator.completion(prompt(600), greedy(0, truncate_prompt_tokens=-1))
    assert len(job.prompt) == CONTEXT
    long = [{"role": "user", "content": "a" * 100_000}]
    job = await engine.validator.chat(long, greedy(9, truncate_prompt_tokens=18))
    assert BYTES.decode(job.prompt) == "aa[end][assistant]"
    with pytest.raises(ContextLengthError, match=f"length is {CONTEXT} tokens"):
        await engine.validator.chat(long, greedy(9))


async def test_special_tokens_are_added_to_a_text_and_not_to_a_chat(engine):
    async def count(given, special):
        (result,) = await engine.complete([given], greedy(0, add_special_tokens=special))
        return result.prompt_token_ids.count(BOS)

    found = [
        [await count(given, special) for special in (None, True, False)]
        for given in ("hi", "<s>hi", HI)
    ]
    assert found == [[1, 1, 0], [1, 2, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "params",
    [
        {"bad_words": "word"},
        {"bad_words": [""]},
        {"bad_words": [" \n"]},
        {"bad_words": ["\ud800"]},
        {"bad_words": ["a"] * 1025},
        {"bad_words": ["a" * 65]},
        {"bad_words": ["a" * 20_000]},
        {"bad_words": [f"{number:9}".replace(" ", "x") for number in range(500)]},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"allowed_token_ids": [258]},
        {"allowed_token_ids": [1 << 70]},
        {"allowed_token_ids": [True]},
        {"allowed_token_ids": [A] * 259},
        {"allowed_token_ids": [A], "bad_words": ["a"]},
        {"allowed_token_ids": [A, B], "bad_words": ["bab", "aa"]},
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": -2},
        {"truncate_prompt_tokens": CONTEXT + 1},
        {"truncation_side": "middle"},
        {"skip_special_tokens": "no"},
        {"include_stop_str_in_output": 1},
        {"add_special_tokens": 0},
    ],
    ids=lambda params: re.sub(r"\W+", " ", ascii(params))[:40],
)
async def test_bad_values_are_refused_by_name_before_any_step(engine, params):
    with pytest.raises(InvalidRequestError) as failure:
        await engine.validator.completion("x", SamplingParams(**params))
    assert failure.value.field == next(iter(params))


async def test_the_queue_goes_by_priority(llama):
    ended = []

    async def run(priority):
        await whole(engine.generate(prompt(5), greedy(2, priority=priority)))
        ended.append(priority)

    async with running(llama, max_num_seqs=1) as engine, asyncio.TaskGroup() as group:
        blocker = engine.generate(prompt(5), greedy(500, priority=-9))
        await anext(blocker)
        for priority in 3, 0, -2, 1:
            group.create_task(run(priority))
        await stats_when(engine, lambda stats: stats.waiting == 4)
        await blocker.aclose()
    assert ended == [-2, 0, 1, 3]


async def test_an_engines_seed_repeats_a_run_in_which_each_request_has_its_own(llama, engine):
    async def texts(engine):
        results = await engine.complete(["x"] * 3, SamplingParams(ignore_eos=True))
        return [tuple(result.token_ids) for result in results]

    async with running(llama, seed=7) as first, running(llama, seed=7) as second:
        expected = await texts(first)
        assert await texts(second) == expected
        second.validator.branch_seeds(1)
        others = await texts(first) + await texts(second) + await texts(engine)
        assert len({*expected, *others}) == 12
        own = {"seed": 3, "temperature": 1}
        assert (await reply(first, **own)).token_ids == (await reply(engine, **own)).token_ids
