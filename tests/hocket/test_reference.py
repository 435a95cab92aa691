"""No feature, alone or with others, may change a token."""

import itertools
import os
import random

import pytest

from hocket import Result, SamplingParams
from hocket.runtime.comms import mesh
from hocket.runtime.devices.device import CpuDevice, CudaDevice
from tests.support import reference
from tests.support.checkpoints import ARCHITECTURES
from tests.support.engines import cases, greedy, prompt, running, whole
from tests.support.quantised import NATIVE, quantised
from tests.support.quantised_formats import GENERAL_FORMATS
from tests.support.random_features import assert_sampled, compare_at_random, random_settings
from tests.support.tiny_models import checkpoint

RANDOM_ENGINES = int(os.environ.get("RANDOM_ENGINES", 48))
HOSTED = ["qwen3_next", "gpt_oss", "nemotron_h", "gemma4_text", "llama4_text", "lfm2"]
SEEDED = SamplingParams(max_tokens=30, seed=7, top_p=0.95, frequency_penalty=0.4, ignore_eos=True)


def layouts():
    """By default each architecture runs on each number of shards once, and the modes take turns."""
    modes = [("on", True), ("off", False), ("on", False), ("off", True)]
    pairs = itertools.product([*ARCHITECTURES, "deepseek_plain"], [1, 2, 3])
    for turn, (name, shards) in enumerate(pairs):
        for index, mode in enumerate(modes):
            marks = [] if index == turn % len(modes) else [pytest.mark.exhaustive]
            yield pytest.param(name, shards, *mode, marks=marks)


@pytest.mark.parametrize(("name", "shards", "split", "overlap"), list(layouts()))
async def test_chunked_cached_and_preempted_requests_agree_with_transformers(
    tiny, device, monkeypatch, name, shards, split, overlap
):
    # On three shards, prefill chunks go by gloo, and decode steps by the mesh.
    monkeypatch.setattr(mesh, "_SMALL_BYTES", 3000 * (shards - 1))
    model, stem = tiny(name), prompt(33)
    settings = {"micro_batching": split, "overlap_scheduling": overlap, "device": device}
    limits = {"max_num_batched_tokens": 24, "kv_cache_tokens": 112, "max_num_seqs": 4}
    async with running(model, tensor_parallel_size=shards, **settings, **limits) as engine:
        scored = greedy(20, logprobs=3, prompt_logprobs=2)
        *results, sampled = await engine.complete(
            [stem + prompt(9), stem + prompt(4), prompt(2), stem],
            [scored, greedy(20, logprobs=0), scored, SEEDED],
        )
        stats = await engine.stats()
        await assert_sampled(engine, model, stem, SEEDED, sampled)
    for result in results:
        assert len(result.logprobs) == 20
        reference.assert_greedy(model, result)
    assert results[1].usage.cached_tokens == 32
    assert stats.preemptions > 0
    assert (stats.split_steps > 0) == (split == "on")


@pytest.mark.parametrize("seed", cases(range(RANDOM_ENGINES), quick=range(min(RANDOM_ENGINES, 4))))
async def test_random_features_with_a_tiny_pool_and_aborts(
    tiny, device, monkeypatch, random_drafts, seed
):
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    draw = random.Random(seed)
    name = draw.choice(ARCHITECTURES)
    settings = random_settings(draw, tiny(name, 0.005))
    await compare_at_random(tiny(name), draw, settings | {"device": device})


@pytest.mark.parametrize("seed", cases(range(RANDOM_ENGINES // 4), quick=[]))
async def test_random_features_on_windows_and_recurrent_state(
    device, monkeypatch, random_drafts, seed
):
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    draw = random.Random(seed)
    model_type = HOSTED[seed % len(HOSTED)]
    settings = random_settings(draw, checkpoint(model_type, noise=0.005))
    # Gemma 4's layers read the tokens themselves, and its later ones the KV of earlier ones.
    is_plain = model_type != "gemma4_text"
    if not is_plain:
        settings["micro_batching_layers"] = None
    await compare_at_random(checkpoint(model_type), draw, settings | {"device": device}, is_plain)


@pytest.mark.parametrize("seed", cases(range(RANDOM_ENGINES // 12), quick=[]))
async def test_random_features_on_quantised_checkpoints(device, monkeypatch, random_drafts, seed):
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    draw = random.Random(f"quantised {seed}")
    model_type = draw.choice([*NATIVE, "gpt_oss", "phi3", "qwen3_next"])
    format = "mxfp4" if model_type == "gpt_oss" else draw.choice(GENERAL_FORMATS)
    folder, twin = quantised(model_type, format)
    settings = random_settings(draw, quantised(model_type, draw.choice(GENERAL_FORMATS)).folder)
    await compare_at_random(twin, draw, settings | {"device": device}, served=folder)


async def test_sixteen_requests_of_128_tokens_share_a_pool_of_512(llama, device):
    async with running(llama, kv_cache_tokens=512, device=device) as engine:
        results = await engine.complete([prompt(32, seed) for seed in range(16)], greedy(96))
        assert (await engine.stats()).preemptions > 0
    for result in results:
        assert len(result.token_ids) == 96
        reference.assert_greedy(llama, result)


async def test_a_penalised_request_may_join_a_plain_one(llama, device):
    async with running(llama, device=device) as engine:
        plain = engine.generate(prompt(9), greedy(60))
        first = await anext(plain)
        joined = await whole(engine.generate(prompt(9), SEEDED))
        await assert_sampled(engine, llama, prompt(9), SEEDED, joined)
        reference.assert_greedy(llama, Result.of([first] + [chunk async for chunk in plain]))


async def test_processed_logprobs_are_of_the_distribution_that_was_sampled(llama, device):
    params = SamplingParams(max_tokens=1, temperature=0.5, top_k=3, logprobs=5, prompt_logprobs=0)
    async with running(llama, logprobs_mode="processed_logprobs", device=device) as engine:
        (result,) = await engine.complete([prompt(9)], params)
    logits = reference.logits(llama, prompt(9))
    values, ids = (logits[-1] / 0.5).topk(3)
    expected = dict(zip(ids.tolist(), values.log_softmax(0).tolist(), strict=True))
    assert result.logprobs[0].top == pytest.approx(expected, abs=1e-4)
    assert result.logprobs[0].logprob == pytest.approx(expected[result.token_ids[0]], abs=1e-4)
    raw = logits[0].log_softmax(0)[prompt(9)[1]].item()
    assert result.prompt_logprobs[1].logprob == pytest.approx(raw, abs=1e-4)
