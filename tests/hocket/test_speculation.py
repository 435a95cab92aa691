"""Drafts change how fast tokens come, and nothing else."""

import pytest
from msgspec.structs import replace

from hocket import SamplingParams
from tests.support import checkpoints, reference
from tests.support.checkpoints import edited
from tests.support.engines import across_a_kill, greedy, prompt, running, whole

SEEDED = SamplingParams(max_tokens=40, seed=5, frequency_penalty=0.5, logprobs=2, ignore_eos=True)


@pytest.fixture(autouse=True)
def all_drafts(monkeypatch):
    def choose(speculator, sequences, room):
        return dict.fromkeys(sequences, speculator._policy.most)

    monkeypatch.setattr("hocket.runtime.scheduling.speculation.Speculator.choose", choose)


@pytest.fixture
async def plain(llama, device):
    async with running(llama, device=device) as engine:
        yield engine


def outcome(result):
    return result.token_ids, result.text, result.finish_reason, result.usage.completion_tokens


@pytest.mark.parametrize("overlap", [True, False])
async def test_a_model_that_drafts_for_itself_is_always_right(llama, plain, device, overlap):
    settings = {"speculative_model": llama, "overlap_scheduling": overlap, "device": device}
    async with running(llama, **settings) as engine:
        result = await whole(engine.generate(prompt(20), SEEDED))
        stats = await engine.stats()
    expected = await whole(plain.generate(prompt(20), SEEDED))
    assert outcome(result) == outcome(expected)
    for ours, theirs in zip(result.logprobs, expected.logprobs, strict=True):
        assert ours.top == pytest.approx(theirs.top, abs=2e-4)
    assert stats.accepted_tokens == stats.draft_tokens > 30 and stats.steps <= 7


async def test_a_stop_or_a_limit_inside_an_accepted_run(llama, plain, device):
    known = await whole(plain.generate(prompt(20), SEEDED))
    asked = [replace(SEEDED, max_tokens=count) for count in range(1, 12)]
    asked += [replace(SEEDED, stop_token_ids=[token]) for token in known.token_ids[:12]]
    asked += [replace(SEEDED, stop=letter) for letter in sorted(set(known.text) - {"\ufffd"})]
    asked += [replace(SEEDED, stop_token_ids=known.token_ids[3:9], min_tokens=6)]
    prompts = [prompt(20)] * len(asked)
    async with running(llama, speculative_model=llama, device=device) as engine:
        results = await engine.complete(prompts, asked)
    assert [*map(outcome, results)] == [*map(outcome, await plain.complete(prompts, asked))]


@pytest.mark.parametrize("drafter", ["ngram", None])
async def test_a_prompt_near_the_context_limit(llama, device, drafter):
    settings = {"max_model_len": 48, "kv_cache_tokens": 48, "device": device}
    async with running(llama, speculative_model=drafter or llama, **settings) as engine:
        for length in range(37, 48):
            result = await whole(engine.generate(prompt(length), greedy(48 - length)))
            assert len(result.token_ids) == 48 - length
            reference.assert_greedy(llama, result)


async def test_ngrams_follow_the_text_but_a_banned_draft_never_appears(llama, plain, device):
    looping, banned = greedy(30, logit_bias={7: 100}), greedy(30, logit_bias={7: -100})
    async with running(llama, speculative_model="ngram", device=device) as engine:
        assert (await whole(engine.generate([7] * 9, looping))).token_ids == [7] * 30
        assert (await engine.stats()).accepted_tokens >= 25
        # After any token of this prompt, the draft is a 7.
        ids = [each for token in range(8, 258) for each in (token, 7)][:480]
        result = await whole(engine.generate(ids, banned))
    assert 7 not in result.token_ids
    assert outcome(result) == outcome(await whole(plain.generate(ids, banned)))


async def test_a_drafting_and_constrained_stream_survives_its_shard(llama, tiny, plain, device):
    params = replace(SEEDED, max_tokens=300, regex="[a-c]{5}( [x-z]{2,4})+")
    async with running(llama, speculative_model=tiny("llama", 0.005), device=device) as engine:
        result = await across_a_kill(engine, engine.generate(prompt(9), params))
    assert outcome(result) == outcome(await whole(plain.generate(prompt(9), params)))


async def test_another_vocabulary_is_refused_at_the_start(llama, tiny, tmp_path):
    checkpoints.sentencepiece().save(edited(llama, tmp_path) + "/tokenizer.json")
    for draft in tiny("spare_rows"), tmp_path:
        with pytest.raises(ValueError, match="has another vocabulary"):
            async with running(llama, speculative_model=draft):
                pass
