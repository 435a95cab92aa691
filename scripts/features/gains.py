"""What speculation, grammars, pipelines, fp8 pools and the same bits gain or cost.

Engines are at their defaults, on a private Ray. What is compared runs in interleaved turns.
"""

import json
import math
import os
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pydoc_data.topics import topics
from typing import Any

from msgspec.structs import replace

from features.table import GRANITE, SMALL_MODEL, TRIP, TRIPS
from hocket import Engine, EngineConfig, Result, SamplingParams
from hocket.actors.tasks import together
from hocket.bench.measure import measure
from hocket.bench.workloads import WORKLOADS

LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TURNS = range(5)
PASSAGE = (
    "The ferry leaves the north pier at seven, and it does not wait for anyone. Most of its "
    "pasengers work at the cannery across the sound, where the first shift begins at half past. "
    "In winter the crossing takes twenty minutes longer, becuase the captain keeps well clear of "
    "the sandbank that the storms move about. The island council has asked for a second boat three "
    "times, and three times the county has answered that there is no money for one. Meanwhile the "
    "baker has learned to have her bread ready by six, and the school starts late on foggy days."
)
REWRITE = f"Copy this passage and correct its spelling mistakes.\n\n{PASSAGE}"
QUESTION = "Explain how a bicycle's gears work, and when to use each."

Trial = Callable[[int], Awaitable[float]]  # tokens a second, given the turn


@asynccontextmanager
async def engines(model: str, *settings: dict[str, Any]) -> AsyncIterator[list[Engine]]:
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Engine(EngineConfig(model, **s))) for s in settings]


async def compare(name: str, without: Trial, changed: Trial) -> None:
    rates: dict[Trial, list[float]] = {without: [], changed: []}
    for turn in TURNS:
        for trial in (without, changed) if turn % 2 else (changed, without):
            rates[trial].append(await trial(turn))
    gains = sorted(new / old for old, new in zip(*rates.values(), strict=True))
    old, new = map(statistics.median, rates.values())
    spread = f"{statistics.median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})"
    print(f"{name}: {old:.1f} to {new:.1f} tokens/s, {spread}", flush=True)


async def workload(name: str, engine: Engine, turn: int) -> float:
    prompts = WORKLOADS[name].prompts(engine.info.vocab_size, turn)
    return (await measure(engine.generate, WORKLOADS[name], prompts)).tokens_per_second


async def replies(
    engine: Engine, asked: list[str], params: SamplingParams, turn: int
) -> tuple[float, list[Result]]:
    """A new salt at each turn, so that every prompt is computed."""
    params = replace(params, cache_salt=os.urandom(8).hex(), seed=turn)
    began = time.perf_counter()
    streams = (engine.chat([{"role": "user", "content": text}], params) for text in asked)
    results = await together(*map(Result.collect, streams))
    return sum(len(r.token_ids) for r in results) / (time.perf_counter() - began), results


async def drafts(model: str, drafter: str) -> None:
    texts: dict[tuple[str, int], str] = {}

    async def stream(asked: str, temperature: float, engine: Engine, turn: int) -> float:
        params = SamplingParams(max_tokens=128, temperature=temperature)
        rate, (result,) = await replies(engine, [asked], params, turn)
        if texts.setdefault((f"{asked}{temperature}", turn), result.text) != result.text:
            raise ValueError(f"Drafts changed a reply: {result.text!r}")
        return rate

    trials = {
        "rewriting a passage": partial(stream, REWRITE, 0),
        "an open question": partial(stream, QUESTION, 0),
        "an open question, sampled": partial(stream, QUESTION, 0.8),
        "chat": partial(workload, "chat"),
    }
    async with engines(model, {}, {"speculative_model": drafter}) as (plain, drafting):
        for name, trial in trials.items():
            before = await drafting.stats()
            await compare(f"{drafter}, {name}", partial(trial, plain), partial(trial, drafting))
            after = await drafting.stats()
            made = after.draft_tokens - before.draft_tokens
            accepted = after.accepted_tokens - before.accepted_tokens
            print(f"  {accepted} of {made} drafts were accepted")


async def ngram() -> None:
    await drafts(SMALL_MODEL, "ngram")


async def draft_model() -> None:
    await drafts(LARGE_MODEL, SMALL_MODEL)


async def grammars() -> None:
    """16 replies of 96 tokens. The list cannot end so soon, so both sides do the same work."""
    asked = [f"List {count} trips as JSON, each with a city and days." for count in range(20, 36)]
    free = SamplingParams(max_tokens=96, ignore_eos=True)
    bound = replace(free, json_schema=TRIPS)

    async def trial(params: SamplingParams, turn: int) -> float:
        return (await replies(engine, asked, params, turn))[0]

    async with engines(SMALL_MODEL, {}) as (engine,):
        _, results = await replies(engine, asked, SamplingParams(json_schema=TRIP), 0)
        assert all(json.loads(result.text).keys() == {"city", "days"} for result in results)
        await compare("a JSON schema", partial(trial, free), partial(trial, bound))


async def pipeline() -> None:
    """Beside one shard with all the cores, and one with a stage's share, as a GPU would have.

    Each runs alone: an idle engine's chores would slow only those that need every core.
    """
    layouts = {"one shard": {}, "one on half the cores": {"replicas": 2}}
    for layout, settings in (layouts | {"two stages": {"pipeline_parallel_size": 2}}).items():
        async with engines(SMALL_MODEL, settings) as (engine,):
            if "replicas" in settings:
                await engine.remove_replica(1)
            for name in "single", "chat", "prefill":
                rates = [await workload(name, engine, turn) for turn in range(2)]
                print(f"{layout}, {name}: {statistics.mean(rates):.0f} tokens/s", flush=True)


async def fp8() -> None:
    """Perplexity of the first 16 x 1,024 tokens of Python's own help topics."""
    for dtype in "auto", "fp8_e4m3", "fp8_e5m2":
        async with engines(SMALL_MODEL, {"kv_cache_dtype": dtype}) as (engine,):
            ids = await engine.validator.tokenizer.encode("".join(topics.values()))
            prompts = [ids[first : first + 1024] for first in range(0, 16 * 1024, 1024)]
            results = await engine.complete(
                prompts, SamplingParams(max_tokens=0, prompt_logprobs=0)
            )
            tokens = (await engine.stats()).kv_tokens_total
        mean = statistics.fmean(e.logprob for result in results for e in result.prompt_logprobs[1:])
        print(f"{dtype}: perplexity {math.exp(-mean):.3f}, a pool of {tokens} tokens", flush=True)


async def same_bits() -> None:
    """A native model, and a hosted one with experts, whose own code calls torch between kernels."""
    for model in SMALL_MODEL, GRANITE.model:
        async with engines(model, {}, {"batch_invariant": True}) as pair:
            for name in "single", "chat", "prefill":
                trials = (partial(workload, name, engine) for engine in pair)
                await compare(f"batch_invariant, {model}, {name}", *trials)


_PARTS = ngram, draft_model, grammars, pipeline, fp8, same_bits
GAINS = {part.__name__: part for part in _PARTS}
