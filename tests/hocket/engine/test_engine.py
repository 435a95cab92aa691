import asyncio
import gc
import time
import weakref

import pytest

from hocket import Engine, EngineConfig, EngineError, Result, SamplingParams, Usage
from hocket.models.native.decoder import Layer
from hocket.runtime.devices.device import CpuDevice
from tests.support.checkpoints import EOS, edited
from tests.support.engines import assert_idle, cases, greedy, prompt, running, whole
from tests.support.reference import assert_greedy


@pytest.fixture(scope="module")
async def shared(llama):
    async with running(llama, max_num_batched_tokens=32) as engine:
        yield engine


@pytest.fixture
async def engine(shared):
    yield shared
    await assert_idle(shared)


async def test_the_first_chunk_has_the_prompt_and_the_last_the_ending(engine):
    chunks = [chunk async for chunk in engine.generate(prompt(5), greedy(40, cache_salt="fresh"))]
    middle = [None] * (len(chunks) - 1)
    assert len(chunks) > 5
    assert [chunk.prompt_token_ids for chunk in chunks] == [prompt(5), *middle]
    assert [chunk.finish_reason for chunk in chunks] == [*middle, "length"]
    assert [chunk.usage for chunk in chunks] == [*middle, Usage(5, 40, 0)]


@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3])
async def test_nothing_comes_past_the_limit(engine, llama, max_tokens):
    result = await whole(engine.generate(prompt(40), greedy(max_tokens, prompt_logprobs=1)))
    assert (len(result.token_ids), result.usage.completion_tokens) == (max_tokens, max_tokens)
    assert_greedy(llama, result)


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
async def test_eos_ends_a_reply_as_soon_as_min_tokens_allows(engine, min_tokens):
    params = SamplingParams(min_tokens=min_tokens, logit_bias={EOS: 100})
    result = await whole(engine.generate(prompt(5), params))
    assert result.token_ids.index(EOS) == min_tokens == result.usage.completion_tokens - 1
    assert result.finish_reason == "stop"
    params.ignore_eos = True
    assert (await whole(engine.generate(prompt(5), params))).token_ids == [EOS] * 16


async def test_prompt_logprobs_are_real_when_the_prompt_is_cached(engine, llama):
    for _ in range(2):
        assert_greedy(
            llama, await whole(engine.generate(prompt(300), greedy(1, prompt_logprobs=0)))
        )


async def test_only_the_same_salt_hits_the_cache(engine):
    results = [
        await whole(engine.generate(prompt(41), greedy(1, cache_salt=salt)))
        for salt in ["A", "A", "B", None]
    ]
    assert [result.usage.cached_tokens for result in results] == [0, 32, 0, 0]


async def test_a_seed_gives_four_different_choices_and_the_same_again(engine):
    params = SamplingParams(n=4, seed=3, max_tokens=12)
    chunks = [chunk async for chunk in engine.generate(prompt(5), params)]
    assert sorted(chunk.index for chunk in chunks if chunk.finish_reason) == [0, 1, 2, 3]
    choices = [choice.token_ids for choice in Result.of(chunks).choices]
    assert len(set(map(tuple, choices))) == 4
    (again,) = await engine.complete([prompt(5)], params)
    assert [choice.token_ids for choice in again.choices] == choices
    unseeded = await engine.complete([prompt(5)] * 2, SamplingParams(ignore_eos=True))
    assert unseeded[0].token_ids != unseeded[1].token_ids


@pytest.mark.parametrize("steps", range(8))
async def test_leaving_at_any_step_frees_all_choices(engine, steps):
    start = (await engine.stats()).steps
    reader = asyncio.create_task(whole(engine.generate(prompt(100, steps), greedy(400, n=2))))
    while (await engine.stats()).steps < start + steps:
        pass
    reader.cancel()
    await asyncio.wait([reader])
    assert (await engine.stats()).steps < start + steps + 8


async def test_a_slow_reader_stalls_nobody_and_loses_nothing(engine, llama):
    slow = engine.generate(prompt(5), greedy(30, logprobs=0))
    first = await anext(slow)
    await engine.complete([prompt(6)], greedy(40))
    rest = [chunk async for chunk in slow]
    assert len(rest) == 1
    assert_greedy(llama, Result.of([first, *rest]))


async def test_complete_keeps_the_order_of_many_prompts_and_feeds_them_gradually(engine):
    prompts = [prompt(1 + index % 9, index) for index in range(200)]
    work = asyncio.create_task(
        engine.complete(iter(prompts), [greedy(1 + i % 5) for i in range(200)])
    )
    while not work.done():
        stats = await engine.stats()
        assert stats.running + stats.waiting <= 32
    assert [result.prompt_token_ids for result in work.result()] == prompts
    assert await engine.complete([]) == []


async def test_unset_params_come_from_the_generation_config(llama, tmp_path):
    stored = {"do_sample": True, "top_k": 1, "max_new_tokens": 7, "eos_token_id": [EOS, 9]}
    async with running(edited(llama, tmp_path, "generation_config.json", **stored)) as engine:
        unset, overridden, second_eos = await engine.complete(
            [prompt(5)] * 3,
            [
                SamplingParams(),
                SamplingParams(top_k=0, seed=0),
                SamplingParams(logit_bias={9: 100}),
            ],
        )
    assert_greedy(llama, unset)
    assert len(unset.token_ids) == 7 and overridden.token_ids != unset.token_ids
    assert (second_eos.token_ids, second_eos.text, second_eos.finish_reason) == ([9], "", "stop")


async def test_rows_that_the_tokenizer_lacks_are_never_sampled(tiny, device):
    async with running(tiny("spare_rows"), device=device) as engine:
        params = SamplingParams(max_tokens=50, temperature=5, logprobs=5, ignore_eos=True)
        (result,) = await engine.complete([prompt(5)], params)
    assert max(result.token_ids + [token for entry in result.logprobs for token in entry.top]) < 258


async def test_a_slow_device_with_members_changing_at_every_step(llama, monkeypatch):
    monkeypatch.setattr(CpuDevice, "download", lambda _, tensors: (tensors, asyncio.sleep(0.003)))
    async with running(llama, max_num_seqs=3, kv_cache_tokens=96) as engine:
        prompts = [prompt(10 + index) for index in range(24)]
        for result in await engine.complete(
            prompts, [greedy(1 + i % 3, logprobs=0) for i in range(24)]
        ):
            assert_greedy(llama, result)


@pytest.mark.parametrize(("shards", "rank"), cases([(1, 0), (2, 0), (3, 1)], quick=[(3, 1)]))
async def test_an_exception_in_the_second_half_at_layer_3_fails_its_request_alone(
    tiny, monkeypatch, shards, rank
):
    config = EngineConfig(
        tiny("deep"),
        executor="local",
        device="cpu",
        tensor_parallel_size=shards,
        micro_batching="on",
    )
    forward = Layer.forward

    async def failing(self, x, residual, batch, collectives):
        if (
            self._attention._cache == 3
            and batch.positions[0] > 0
            and 2 in batch.ids[-1:]
            and len(batch.ids) > 1
            and collectives._tensor.rank == rank
        ):
            raise ArithmeticError("layer 3")
        return await forward(self, x, residual, batch, collectives)

    async with asyncio.timeout(30), Engine(config) as engine:
        monkeypatch.setattr(Layer, "forward", failing)
        first = engine._lifecycle.running.supervisor.managed[0].replica.placement.shards
        pools = [weakref.ref(shard.actor._runner.store.pools[0].tensor) for shard in first]
        readers = [whole(engine.generate(ids, greedy(9))) for ids in ([5] * 3, [2] * 20)]
        spared, failed = await asyncio.gather(*readers, return_exceptions=True)
    assert isinstance(failed, EngineError) and f"shard {rank} failed" in str(failed)
    assert_greedy(tiny("deep"), spared)
    gc.collect()
    assert not any(pool() is not None for pool in pools)


async def test_an_engine_that_is_not_open_says_so(llama):
    engine = Engine(EngineConfig(llama, executor="local", device="cpu"))
    with pytest.raises(EngineError, match="not started"):
        await engine.complete([[5]])
    async with engine:
        stream = engine.generate([5], greedy(500))
        await anext(stream)
    with pytest.raises(EngineError, match="closed"):
        await whole(stream)


async def test_an_idle_engine_polls_nothing(engine):
    await engine.complete([[5]])
    before = time.thread_time()
    await asyncio.sleep(0.3)
    assert time.thread_time() - before < 0.03


async def test_memory_that_cannot_hold_a_stated_length_is_an_error(llama, monkeypatch):
    monkeypatch.setattr(CpuDevice, "kv_bytes", lambda *_: 100_000)
    async with running(llama) as engine:
        assert engine.info.max_model_len == (await engine.stats()).kv_tokens_total < 512
    with pytest.raises(EngineError, match="lower max_model_len"):
        async with running(llama, max_model_len=512):
            pass
