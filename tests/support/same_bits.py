"""Under `batch_invariant`, a busy engine's logprobs against those of a plain one, with `==`."""

import asyncio
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import torch

from hocket import SamplingParams
from tests.support.engines import across_a_kill, prompt, running, whole

_ALTERNATIVES = 3
# These choose the arithmetic. No other setting may change a bit.
_ARITHMETIC = (
    "data_parallel_size",
    "device",
    "dtype",
    "enable_lora",
    "kv_cache_dtype",
    "lora_modules",
    "model_impl",
    "quantization",
    "tensor_parallel_size",
)
_PLAIN = {"enforce_eager": True, "enable_prefix_caching": False, "micro_batching": "off"}


def sampled(max_tokens, **params):
    return SamplingParams(max_tokens=max_tokens, logprobs=_ALTERNATIVES, ignore_eos=True, **params)


def bits_of(entries):
    """Tied alternatives may come in either order, so only their values count."""
    return [(each.token_id, each.logprob, sorted(each.top.values())) for each in entries]


async def changed_when_scored(engine, results, lora=None):
    """The entries that differ when each result is scored as one prompt, while nothing else runs."""
    scoring = sampled(1, prompt_logprobs=_ALTERNATIVES, lora=lora)
    changed = []
    for result in results:
        ids = result.prompt_token_ids + result.token_ids
        (again,) = await engine.complete([ids], scoring)
        found = bits_of([*(result.prompt_logprobs or [])[1:], *result.logprobs])
        expected = bits_of(again.prompt_logprobs[-len(found) :])
        changed += [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]]
    return changed


async def faults(engine):
    """Of an engine with short steps, as `comparison.faults` has them."""
    stem = prompt(70)
    crowd = [stem, stem[:66] + prompt(9), prompt(1), prompt(23)]
    changed = await changed_when_scored(engine, await engine.complete(crowd, sampled(12, seed=0)))
    return [f"the bits of {len(changed)} logprobs change"] if changed else []


@contextmanager
def threads(count):
    """For the shards that start meanwhile under the local executor."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


async def compare_bits_at_random(model, draw, settings):
    """Eight users with a shared stem, replies that outgrow the pool, and perhaps a dead shard."""
    stem = prompt(50)
    prompts = [stem[: draw.randrange(50)] + prompt(3, seed) for seed in range(8)]
    adapters = [None, *settings.get("lora_modules", ())]
    # Their few tokens repeat, so that n-grams match.
    repeating = {"logit_bias": dict.fromkeys(range(2, 6), 6), "lora": draw.choice(adapters)}
    long_replies = [
        sampled(settings["kv_cache_tokens"] // 2, seed=seed, **repeating)
        for seed in range(3 * settings.get("data_parallel_size", 1))
    ]
    results = defaultdict(list)  # by adapter

    async def user(ids, params, collect=whole):
        result = await collect(engine.generate(ids, params))
        results[params.lora].append(result)
        return result

    def long_users():
        return [user(prompt(3), params) for params in long_replies]

    with threads(draw.choice([1, 2])):
        async with running(model, batch_invariant=True, **settings) as engine:
            users = [user(ids, _random_params(draw, adapters)) for ids in prompts]
            first, *_ = await asyncio.gather(*long_users(), *users)
            # Timing decides whether the long replies meet.
            for _ in range(10):
                if not (await engine.stats()).preemptions:
                    await asyncio.gather(*long_users())
            _, again = [await user(stem, sampled(3, seed=seed)) for seed in range(2)]
            stats = await engine.stats()
            if not settings["decode_replicas"] and draw.random() < 0.5:
                resumed = await user(prompt(3), long_replies[0], partial(across_a_kill, engine))
                assert resumed.token_ids == first.token_ids
    assert stats.preemptions > 0
    assert (stats.split_steps > 0) == (settings["micro_batching"] == "on")
    assert (stats.draft_tokens > 0) == bool(settings["speculative_model"])
    assert (stats.handoffs > 0) == bool(settings["prefill_replicas"])
    assert (again.usage.cached_tokens > 0) == settings["enable_prefix_caching"]

    arithmetic = {name: settings[name] for name in _ARITHMETIC if name in settings}
    with threads(1):
        async with running(model, batch_invariant=True, **_PLAIN | arithmetic) as engine:
            for lora, made in results.items():
                assert await changed_when_scored(engine, made, lora) == []
            assert (await user(prompt(3), long_replies[0])).token_ids == first.token_ids


def _random_params(draw, adapters):
    return sampled(
        draw.choice([1, 3, 12, 24]),
        seed=draw.randrange(99),
        temperature=draw.choice([0, 1]),
        top_p=draw.choice([None, 0.8]),
        prompt_logprobs=draw.choice([None, None, _ALTERNATIVES]),
        lora=draw.choice(adapters),
    )
