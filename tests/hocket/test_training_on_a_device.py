"""What a trainer asks of an engine, all at once: adapters, graphs, sleep, updates and the bits.

`scripts/gpu-check trainers` runs these on a GPU, where they need no Ray.
"""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from hocket.actors.supervision.device_ways import open_shared, share
from tests.support import adapters
from tests.support.comparison import SETTINGS, assert_exact, scored
from tests.support.engines import prompt, running
from tests.support.same_bits import bits_of, sampled

pytestmark = pytest.mark.exhaustive


def with_adapters(model, device, **settings):
    """Three adapters take turns in two places. Returns the engine, and each name's merged model."""
    made = {f"a{seed}": adapters.make(model, seed, r=3 + 8 * seed) for seed in range(3)}
    modules = {name: each.folder for name, each in made.items()}
    settings |= {"enable_lora": True, "lora_modules": modules, "max_loras": 2, "max_lora_rank": 32}
    merged = {None: model} | {name: each.merged for name, each in made.items()}
    return running(model, device=device, **SETTINGS | settings), merged


async def assert_each_is_exact(engine, merged):
    prompts = [prompt(50), prompt(3)]
    replies = [engine.complete(prompts, scored(4, lora=name)) for name in merged]
    for folder, results in zip(merged.values(), await asyncio.gather(*replies), strict=True):
        assert_exact(folder, *results)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("llama", {"enforce_eager": True}, id="eager"),
        pytest.param("deepseek", {"micro_batching": "on"}, id="latents-and-experts"),
        pytest.param("mixtral", {"model_impl": "transformers"}, id="hosted"),
    ],
)
async def test_adapters_equal_their_merged_models(tiny, device, name, settings):
    started, merged = with_adapters(tiny(name), device, **settings)
    async with started as engine:
        await assert_each_is_exact(engine, merged)


async def test_graphs_and_adapters_outlast_each_level_of_sleep(llama, device):
    started, merged = with_adapters(llama, device)
    async with started as engine:
        await assert_each_is_exact(engine, merged)
        await engine.sleep(level=1)
        await engine.wake_up()
        await assert_each_is_exact(engine, merged)
        await engine.sleep(level=2)
        await engine.update_weights(load_file(f"{llama}/model.safetensors", device=device))
        await engine.wake_up()
        await assert_each_is_exact(engine, merged)


async def test_a_reply_among_other_adapters_has_the_bits_of_its_text_scored_alone(llama, device):
    started, merged = with_adapters(llama, device, batch_invariant=True, dtype="bfloat16")
    async with started as engine:
        params = [sampled(12, seed=0, lora=name) for name in merged]
        results = await engine.complete([prompt(20)] * len(params), params)
        for name, result in zip(merged, results, strict=True):
            ids = result.prompt_token_ids + result.token_ids
            (again,) = await engine.complete([ids], sampled(1, prompt_logprobs=3, lora=name))
            assert bits_of(again.prompt_logprobs[20:]) == bits_of(result.logprobs)


def double_in_place(shared, device):
    opened = open_shared(shared, device)
    return opened.mul_(2).sum().item()


def test_another_process_opens_a_trainers_memory_with_no_copy(device):
    """This is how an update reaches a shard on the trainer's card."""
    flat = torch.arange(1000, device=device)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        assert other.submit(double_in_place, share(flat), flat.device).result() == 999_000
    assert flat.equal(2 * torch.arange(1000, device=device))
