"""With `batch_invariant`, a token's logprob is the same bit for bit, whatever else runs."""

import asyncio
import os
import random

import pytest

from hocket.runtime.comms import mesh
from tests.support import adapters, encoders, vision
from tests.support.checkpoints import ARCHITECTURES, INDEXED
from tests.support.engines import cases, prompt, running, whole
from tests.support.quantised import original
from tests.support.random_features import random_settings
from tests.support.same_bits import bits_of, compare_bits_at_random, sampled
from tests.support.tiny_models import checkpoint

ROUNDS = int(os.environ.get("BITS_ROUNDS", 1))
NATIVE = [*ARCHITECTURES, *INDEXED]
HOSTED = ["qwen3_next", "gpt_oss", "nemotron_h", "granitemoe", "llama4_text"]
WITH_EXPERTS = {"mixtral", "qwen3_moe", "deepseek", "qwen3_next", "gpt_oss", "granitemoe"}


@pytest.fixture(autouse=True)
def few_rows_are_large(monkeypatch):
    """Then a tiny model's sums over ranks lie on both sides of the size where gloo takes over."""
    monkeypatch.setattr(mesh, "_SMALL_BYTES", 4096)


def drawn_settings(draw, draft_model, device):
    dtype = draw.choice(["bfloat16", "bfloat16", "float32", "float16"])
    return random_settings(draw, draft_model) | {"device": device, "dtype": dtype}


@pytest.mark.parametrize(
    ("name", "seed"),
    cases(
        [(name, seed) for seed in range(ROUNDS) for name in NATIVE + HOSTED],
        quick=[("llama", 0), ("nemotron_h", 0)],
    ),
)
async def test_random_settings_and_traffic_change_no_bit(tiny, device, random_drafts, name, seed):
    draw = random.Random(f"bits {name} {seed}")
    if name in NATIVE:
        model = tiny(name)
        settings = drawn_settings(draw, tiny(name, 0.005), device)
        settings["kv_cache_dtype"] = draw.choice(["auto", "auto", "fp8"])
    else:
        model = checkpoint(name)
        settings = drawn_settings(draw, checkpoint(name, noise=0.005), device)
    if name in WITH_EXPERTS and draw.random() < 0.4:
        settings["data_parallel_size"] = draw.choice([2, 3])
        settings["tensor_parallel_size"] = draw.choice([1, 2])
    await compare_bits_at_random(model, draw, settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
async def test_they_change_none_with_quantised_weights(device, random_drafts, quantization, seed):
    draw = random.Random(f"bits {quantization} {seed}")
    model = original(draw.choice(["llama", "qwen3_moe"]))
    settings = drawn_settings(draw, model, device) | {"quantization": quantization}
    await compare_bits_at_random(model, draw, settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
async def test_nor_with_adapters_in_the_step(tiny, device, random_drafts, name, seed):
    draw = random.Random(f"bits with adapters {name} {seed}")
    model = tiny(name) if name in NATIVE else checkpoint(name)
    targets = ["q_proj", "v_proj", "o_proj", "out_proj"]
    folders = {
        f"rank-{rank}": adapters.make(model, rank, r=rank, target_modules=targets).folder
        for rank in (3, 8, 16)
    }
    settings = {"enable_lora": True, "max_loras": 2, "lora_modules": folders}
    await compare_bits_at_random(model, draw, drawn_settings(draw, model, device) | settings)


async def assert_same_in_a_crowd(model, ask, inputs, device):
    """`ask(engine, input)` gives what must be equal. The crowd's steps are short, and split."""
    settings = {"batch_invariant": True, "device": device, "dtype": "bfloat16"}
    async with running(model, enforce_eager=True, **settings) as engine:
        alone = [await ask(engine, each) for each in inputs]
    async with running(
        model, micro_batching="on", max_num_batched_tokens=150, **settings
    ) as engine:
        assert await asyncio.gather(*(ask(engine, each) for each in inputs)) == alone
        assert (await engine.stats()).split_steps > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "idefics3", "qwen2_5_vl", "qwen3_vl"])
async def test_nor_do_other_requests_images(model_type, device):
    async def ask(engine, chat):
        return bits_of((await whole(engine.chat(chat, sampled(6, seed=0)))).logprobs)

    pictures = [vision.picture(20 + 9 * seed, 30, seed) for seed in range(4)]
    chats = [vision.asking("Look: " * count, *pictures[count:]) for count in range(4)]
    await assert_same_in_a_crowd(vision.checkpoint(model_type), ask, chats, device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["flan", "bart"])
async def test_nor_other_requests_sources(kind, device):
    async def ask(engine, ids):
        return bits_of((await whole(engine.generate(ids, sampled(9, seed=0)))).logprobs)

    sources = [prompt(length) for length in (3, 17, 40, 61)]
    await assert_same_in_a_crowd(encoders.checkpoint(kind), ask, sources, device)


@pytest.mark.exhaustive
async def test_sounds_that_arrive_together_are_transcribed_as_alone(device):
    async def ask(engine, file):
        return (await engine.transcribe(file)).segments

    files = [encoders.audio_file(encoders.sound(0.3 * seed, seed)) for seed in range(1, 4)]
    await assert_same_in_a_crowd(encoders.checkpoint("whisper"), ask, files, device)
