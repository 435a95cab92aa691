"""A request whose numbers go bad fails, and harms no other."""

import asyncio
import math

import pytest
import torch

from hocket import EngineError, SamplingParams
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.layers import Embedding, Head
from tests.support import reference
from tests.support.engines import greedy, prompt, running, whole

POISON = 0  # `prompt` never draws it
STEM = prompt(40)


@pytest.fixture
def poisoned(monkeypatch):
    embed = Embedding.__call__

    def spoilt(self, ids, adapters):
        return torch.where((ids == POISON).unsqueeze(1), math.nan, embed(self, ids, adapters))

    monkeypatch.setattr(Embedding, "__call__", spoilt)


def outcomes(engine, prompts, params):
    streams = (whole(engine.generate(ids, params)) for ids in prompts)
    return asyncio.gather(*streams, return_exceptions=True)


def assert_failed(outcome):
    assert isinstance(outcome, EngineError) and "NaN or infinite" in str(outcome), outcome


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"max_num_batched_tokens": 27}),
        ("llama", {"tensor_parallel_size": 2, "micro_batching": "on"}),
        ("llama", {"pipeline_parallel_size": 2, "speculative_model": "ngram"}),
        ("llama", {"prefill_replicas": 1, "decode_replicas": 1}),
        ("deepseek", {}),
    ],
)
async def test_others_share_its_step_its_prefix_and_its_pages(tiny, poisoned, name, settings):
    model = tiny(name)
    params = greedy(4, logprobs=1, logit_bias={POISON: -100})
    bad = [*STEM[:33], POISON, *STEM]
    good = [prompt(3), STEM, STEM[:35], prompt(21)]
    async with running(model, kv_cache_tokens=256, **settings) as engine:
        for _ in range(2):
            first, failed, *rest = await outcomes(engine, [good[0], bad, *good[1:]], params)
            assert_failed(failed)
            for result in first, *rest:
                reference.assert_greedy(model, result)
        for result in await outcomes(engine, [prompt(17 + i) for i in range(8)], params):
            reference.assert_greedy(model, result)  # on every page of the pool
        assert (await engine.stats()).migrations == 0


async def test_every_kind_of_request_fails_with_an_fp8_cache(llama, poisoned):
    bad = [POISON, *STEM]
    sampled = SamplingParams(max_tokens=2, top_p=0.5, repetition_penalty=1.2, regex="[ab]+")
    async with running(llama, kv_cache_dtype="fp8_e4m3") as engine:
        for params in greedy(2), greedy(0, prompt_logprobs=1), sampled:
            for outcome in await outcomes(engine, [bad, bad], params):
                assert_failed(outcome)
        with pytest.raises(EngineError, match="NaN or infinite"):
            await engine.embed([bad])

        tokens = []
        with pytest.raises(EngineError, match="NaN or infinite"):
            async for chunk in engine.generate(STEM, greedy(5, logit_bias={POISON: 100})):
                tokens += chunk.token_ids
        assert tokens == [POISON]


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "fp8_e4m3"},
        {"kv_cache_dtype": "fp8_e5m2"},
    ],
)
async def test_a_nan_in_a_value_fails_its_request_and_not_the_next(llama, monkeypatch, settings):
    rotate_store = CpuOps.rotate_store

    def spoilt(self, qkv, *others):
        qkv[:, -1] = math.nan
        return rotate_store(self, qkv, *others)

    small = {"kv_cache_tokens": 64, "enable_prefix_caching": False}
    async with running(llama, device="cpu", enforce_eager=True, **small, **settings) as engine:
        (before,) = await engine.complete([prompt(3)], greedy(4))
        with monkeypatch.context() as patches:
            patches.setattr(CpuOps, "rotate_store", spoilt)
            assert_failed(*await outcomes(engine, [prompt(60)], greedy(2)))  # on every page
        (after,) = await engine.complete([prompt(3)], greedy(4))
        assert after.token_ids == before.token_ids


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
async def test_one_bad_logit_is_enough(llama, monkeypatch, value):
    logits = Head.__call__

    def spoilt(self, hidden, adapters):
        return logits(self, hidden, adapters).index_fill_(1, torch.tensor([7]), value)

    async with running(llama) as engine:
        monkeypatch.setattr(Head, "__call__", spoilt)
        for params in greedy(2), greedy(0, prompt_logprobs=0):
            assert_failed(*await outcomes(engine, [STEM], params))
