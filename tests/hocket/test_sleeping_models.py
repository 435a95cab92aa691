"""Every kind of engine comes through both levels of sleep with the answers that it had."""

import os
import signal

import psutil
import pytest
from safetensors.torch import load_file

from hocket import Engine, EngineConfig
from tests.support import encoders, quantised, reference, tiny_models, vision
from tests.support.checkpoints import REAL_MODEL
from tests.support.engines import greedy, prompt, running, stats_when, whole

SMALL = {"kv_cache_tokens": 512, "max_num_seqs": 4}
KINDS = {
    "int4 with an fp8 pool": ("llama", {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}),
    "sparse": ("llama", {"double_sparsity": {"channels": 4, "tokens": 10}}),
    "hand-off": ("llama", {"prefill_replicas": 1, "decode_replicas": 1}),
    "latent": ("deepseek", {"tensor_parallel_size": 2}),
    "attention ranks": ("mixtral", {"data_parallel_size": 2}),
    "hosted": (lambda: tiny_models.checkpoint("gpt2"), {"pipeline_parallel_size": 2}),
    "hybrid": (lambda: tiny_models.checkpoint("qwen3_next"), {}),
    "act-order": (lambda: quantised.quantised("llama", "gptq_desc_act").folder, {}),
    "encoder": (lambda: encoders.checkpoint("bert"), {}),
    "encoder-decoder": (lambda: encoders.checkpoint("bart"), {}),
    "images": (lambda: vision.checkpoint("qwen2_vl"), {}),
}


async def answer(engine, kind=None):
    if kind == "encoder":
        return await engine.embed([prompt(40)])
    params = greedy(12, logprobs=0)
    if kind == "images":
        stream = engine.chat(vision.asking(vision.picture(), "What is it?"), params)
    else:
        stream = engine.generate(prompt(40), params)
    result = await whole(stream)
    return result.token_ids, [each.logprob for each in result.logprobs]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
async def test_the_answer_is_the_same_after_each_level(tiny, device, kind):
    model, settings = KINDS[kind]
    model = tiny(model) if isinstance(model, str) else model()
    async with running(model, device=device, **SMALL, **settings) as engine:
        expected = await answer(engine, kind)
        await engine.sleep(1)
        await engine.wake_up()
        assert await answer(engine, kind) == expected
        for source in model, load_file(f"{model}/model.safetensors"):
            await engine.sleep(2)
            await engine.wake_up()
            await engine.update_weights(source)
            assert engine.missing_weights == []
            assert await answer(engine, kind) == expected
        assert (await engine.stats()).replica_restarts == 0


async def test_a_draft_model_survives_level_2(llama, retrained, random_drafts):
    drafts = {"speculative_model": retrained, "num_speculative_tokens": 2}
    async with running(llama, **SMALL, **drafts) as engine:
        await engine.sleep(2)
        await engine.update_weights(retrained)
        await engine.wake_up()
        await whole(engine.generate(prompt(40), greedy(30)))
        stats = await engine.stats()
        assert stats.accepted_tokens == stats.draft_tokens > 0


@pytest.mark.exhaustive
async def test_a_trainers_parameters_are_a_whole_update_though_they_lack_its_buffers(tiny):
    model = tiny("deepseek")
    async with running(model, **SMALL) as engine:
        expected = await answer(engine)
        await engine.sleep(2)
        await engine.update_weights(reference.model(model).named_parameters())
        await engine.wake_up()
        assert engine.missing_weights == []
        assert await answer(engine) == expected


@pytest.mark.exhaustive
async def test_a_real_shard_gives_back_its_weights_and_kv_and_may_be_killed_asleep(shared_ray):
    config = EngineConfig(model=REAL_MODEL, device="cpu", kv_cache_tokens=8192)
    held = 134_515_008 * 2 + 8192 * 30 * 2 * 3 * 64 * 2
    async with Engine(config) as engine:
        expected = await answer(engine)
        (shard,) = (await engine.stats()).shards
        process = psutil.Process(shard.pid)
        for _ in range(2):
            awake = process.memory_info().rss
            await engine.sleep()
            assert awake - process.memory_info().rss > 0.9 * held
            await engine.wake_up()
            assert await answer(engine) == expected
        await engine.sleep()
        os.kill(shard.pid, signal.SIGKILL)
        await engine.wake_up()
        assert await answer(engine) == expected
        await stats_when(engine, lambda stats: stats.replica_restarts == 1)
