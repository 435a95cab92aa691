"""T5 and BART give what transformers' `generate` does."""

import asyncio
import random
import re

import pytest
import torch

from hocket import CheckpointError, InvalidRequestError, Result, SamplingParams
from tests.support import encoders
from tests.support.checkpoints import edited
from tests.support.encoders import assert_generated
from tests.support.engines import across_a_kill, cases, prompt, running, whole

KINDS = ["t5", "flan", "bart"]
SMALL = {"max_model_len": 128, "max_num_seqs": 4}
LAYOUTS = {
    "whole": {},
    "small steps": {"max_num_batched_tokens": 9, "enforce_eager": True},
    "split": {"tensor_parallel_size": 2, "micro_batching": "on"},
    "hand-off": {
        "prefill_replicas": 1,
        "decode_replicas": 1,
        "prefill_tensor_parallel_size": 3,
        "speculative_model": "ngram",
    },
}
QUICK = [("flan", "split"), ("bart", "hand-off")]


def scored(max_tokens, **params):
    return SamplingParams(max_tokens=max_tokens, logprobs=3, **params)


async def answered(engine, folder, prompts, max_tokens, **options):
    results = await engine.complete(prompts, scored(max_tokens, **options))
    for result in results:
        assert_generated(folder, result, max_new_tokens=max_tokens, **options)
    return results


@pytest.mark.parametrize(
    ("kind", "layout"), cases([(kind, name) for kind in KINDS for name in LAYOUTS], quick=QUICK)
)
async def test_alone_and_in_a_mixed_batch(kind, layout, device):
    folder = encoders.checkpoint(kind)
    async with running(folder, device=device, **SMALL | LAYOUTS[layout]) as engine:
        await answered(engine, folder, ["A text."], 50)
        await answered(engine, folder, [prompt(size) for size in (1, 16, 17, 128, 40, 3)], 30)
        await answered(engine, folder, [prompt(20)], 30, repetition_penalty=1.3)
        stats = await engine.stats()
    assert (stats.split_steps > 0) == (layout == "split")
    assert (stats.handoffs > 0) == (layout == "hand-off")


async def test_only_a_whole_source_is_shared():
    folder = encoders.checkpoint("t5")
    text = prompt(70)
    async with running(folder, **SMALL) as engine:
        (first,) = await answered(engine, folder, [text[:48]], 4)
        assert (first.prompt_token_ids, first.usage.prompt_tokens) == (text[:48], 48)
        longer, shorter, same = await answered(engine, folder, [text, text[:32], text[:48]], 4)
        cached = [result.usage.cached_tokens for result in (longer, shorter, same)]
        assert cached == [0, 0, 48]
        choices = await whole(engine.generate(prompt(21), scored(4, n=3)))
        for choice in choices.choices:
            assert_generated(folder, choice)
        assert (await engine.stats()).encodings == 4


async def test_a_forced_end_says_that_the_reply_was_cut(caplog):
    folder = encoders.checkpoint("bart")
    async with running(folder, **SMALL) as engine:
        for length in 1, 2, 5:
            (result,) = await answered(engine, folder, [prompt(9)], length)
            assert (result.token_ids[-1], result.finish_reason) == (1, "length")
        (result,) = await engine.complete([prompt(9)], scored(40, regex="[ab]{12}"))
        assert re.fullmatch("[ab]{12}", result.text) and result.finish_reason == "stop"
    assert "num_beams to 4" in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in KINDS for seed in range(3)])
async def test_random_sources_under_random_settings(kind, seed, random_drafts):
    draw = random.Random(f"{kind} {seed}")
    settings = {
        "tensor_parallel_size": draw.choice([1, 2, 3]),
        "micro_batching": draw.choice(["on", "off"]),
        "speculative_model": draw.choice([None, "ngram"]),
        "max_num_batched_tokens": draw.choice([7, 64]),
        "enable_prefix_caching": draw.random() < 0.75,
        "overlap_scheduling": draw.random() < 0.75,
        "kv_cache_tokens": 192,
    }
    folder = encoders.checkpoint(kind)
    sources = [prompt(60)[: draw.choice([5, 16, 33, 60])] for _ in range(8)]
    async with running(folder, **settings) as engine:
        results = await engine.complete(sources, scored(70, min_tokens=70))
        assert (await engine.stats()).preemptions > 0
    for result in results:
        assert_generated(folder, result, min_new_tokens=70)


async def test_a_source_that_gives_its_slot_to_a_better_priority_resumes():
    folder = encoders.checkpoint("flan")
    async with running(folder, **SMALL | {"max_num_seqs": 1}) as engine:
        stream = engine.generate(prompt(30), scored(120, min_tokens=120))
        first = await anext(stream)
        (urgent,) = await engine.complete([prompt(40)], scored(5, priority=-1))
        resumed = Result.of([first, *[chunk async for chunk in stream]])
        assert (await engine.stats()).preemptions == 1
    assert_generated(folder, urgent)
    assert_generated(folder, resumed, min_new_tokens=120)


async def test_a_stream_outlives_its_replica_and_an_update_voids_the_cache():
    folder = encoders.checkpoint("flan")
    retrained = encoders.checkpoint("flan", 1)
    async with running(folder, replicas=2, **SMALL) as engine:
        stream = engine.generate(prompt(30), scored(120, min_tokens=120))
        assert_generated(folder, await across_a_kill(engine, stream), min_new_tokens=120)
        await engine.update_weights(retrained)
        await answered(engine, retrained, [prompt(30)], 5)


@pytest.mark.parametrize(
    "setting",
    [
        {"pipeline_parallel_size": 2},
        {"kv_cache_dtype": "fp8"},
        {"double_sparsity": {"channels": 4}},
        {"speculative_model": "itself"},
        {"model_impl": "native"},
    ],
)
@pytest.mark.parametrize("kind", ["t5", "bert"])
async def test_what_an_encoder_cannot_do_is_refused_by_name(kind, setting):
    folder = encoders.checkpoint(kind)
    ((name, value),) = setting.items()
    with pytest.raises((CheckpointError, ValueError), match=name):
        async with running(folder, **{name: folder if value == "itself" else value}):
            pass


async def test_t5_never_runs_in_float16(tmp_path):
    folder = edited(encoders.checkpoint("t5"), tmp_path, dtype="float16")
    async with running(folder, dtype="auto", **SMALL) as engine:
        assert engine.info.dtype == "bfloat16"
    with pytest.raises(CheckpointError, match="dtype cannot be 'float16'"):
        async with running(folder, dtype="float16"):
            pass


async def test_a_checkpoints_bad_word_may_begin_with_the_start_token(tmp_path):
    folder = encoders.checkpoint("bart")
    reference = encoders.model(folder)
    usual = reference.generate(torch.tensor([prompt(9)]), num_beams=1, max_new_tokens=9)[0].tolist()
    banning = edited(folder, tmp_path, "generation_config.json", bad_words_ids=[usual[:3]])
    async with running(banning, **SMALL) as engine:
        (result,) = await answered(engine, banning, [prompt(9)], 9)
        (few,) = await engine.complete([prompt(9)], scored(9, allowed_token_ids=[70]))
    assert result.token_ids != usual[1:]
    assert few.token_ids == [70] * 9


async def test_requests_that_it_cannot_take_are_told_why():
    async with running(encoders.checkpoint("t5"), **SMALL) as engine:
        refused = {
            "prompt resulted in 129 tokens": engine.complete([prompt(129)]),
            "max_tokens": engine.complete([prompt(1)], scored(128)),
            "prompt_logprobs": engine.complete([prompt(1)], scored(1, prompt_logprobs=1)),
            "no embeddings": engine.embed(["a"]),
            "no audio": engine.transcribe(b""),
        }
        errors = await asyncio.gather(*refused.values(), return_exceptions=True)
    for cause, error in zip(refused, errors, strict=True):
        assert isinstance(error, InvalidRequestError) and cause in str(error)
