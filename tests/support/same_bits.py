"""Under `batch_invariant`, a busy engine's logprobs against those of a plain one, with `==`."""

import asyncio
from contextlib import contextmanager

import torch

from hocket import SamplingParams
from tests.support.engines import across_a_kill, prompt, running, whole

_ALTERNATIVES = 3
# These choose the arithmetic. No other setting may change a bit.
_ARITHMETIC = (
    "data_parallel_size",
    "device",
    "dtype",
    "kv_cache_dtype",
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


async def changed_when_scored(engine, results):
    """The entries that differ when each result is scored as one prompt, while nothing else runs."""
    changed = []
    for result in results:
        ids = result.prompt_token_ids + result.token_ids
        (again,) = await engine.complete([ids], sampled(1, prompt_logprobs=_ALTERNATIVES))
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
    settings = settings | {"batch_invariant": True}
    stem = prompt(50)
    prompts = [stem[: draw.randrange(50)] + prompt(3, seed) for seed in range(8)]
    # Their few tokens repeat, so that n-grams match.
    repeating = {"logit_bias": dict.fromkeys(range(2, 6), 6)}
    long_replies = [
        sampled(settings["kv_cache_tokens"] // 2, seed=seed, **repeating)
        for seed in range(3 * settings.get("data_parallel_size", 1))
    ]

    def user(ids, params):
        return whole(engine.generate(ids, params))

    def random_params():
        return sampled(
            draw.choice([1, 3, 12, 24]),
            seed=draw.randrange(99),
            temperature=draw.choice([0, 1]),
            top_p=draw.choice([None, 0.8]),
            prompt_logprobs=draw.choice([None, None, _ALTERNATIVES]),
        )

    with threads(draw.choice([1, 2])):
        async with running(model, **settings) as engine:
            users = [user(ids, random_params()) for ids in prompts]
            results = await asyncio.gather(*(user(prompt(3), p) for p in long_replies), *users)
            # Timing decides whether the long replies meet.
            for _ in range(10):
                if not (await engine.stats()).preemptions:
                    results += await asyncio.gather(*(user(prompt(3), p) for p in long_replies))
            results += [await user(stem, sampled(3, seed=seed)) for seed in range(2)]
            stats = await engine.stats()
            if dies := not settings["decode_replicas"] and draw.random() < 0.5:
                stream = engine.generate(prompt(3), long_replies[0])
                results.append(await across_a_kill(engine, stream))
    assert stats.preemptions > 0
    assert (stats.split_steps > 0) == (settings["micro_batching"] == "on")
    assert (stats.draft_tokens > 0) == bool(settings["speculative_model"])
    assert (stats.handoffs > 0) == bool(settings["prefill_replicas"])
    assert any(each.usage.cached_tokens for each in results) == settings["enable_prefix_caching"]
    if dies:
        assert results[-1].token_ids == results[0].token_ids

    arithmetic = {name: settings[name] for name in _ARITHMETIC if name in settings}
    with threads(1):
        async with running(model, batch_invariant=True, **_PLAIN | arithmetic) as engine:
            assert await changed_when_scored(engine, results) == []
            assert (await user(prompt(3), long_replies[0])).token_ids == results[0].token_ids
