"""What speculation, grammars, pipelines, fp8 pools and the same bits gain or cost.

Engines are at their defaults, on a private Ray. What is compared runs in interleaved turns.
"""

import argparse
import json
import math
import os
import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from pydoc_data.topics import topics

from msgspec.structs import replace

from benchmarks.features.table import TRIP, TRIPS
from benchmarks.harness import options
from benchmarks.harness.checkpoints import EXPERT_MODEL, SMALL_MODEL
from benchmarks.harness.engines import engines, workload_rate
from benchmarks.harness.tables import print_header, print_row, ratio, survived
from benchmarks.harness.turns import take_turns, timed
from hocket import Engine, Result, SamplingParams
from hocket.actors.tasks import together

LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORKLOADS = "single", "chat", "prefill"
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

Trial = Callable[[int], Awaitable[float]]  # tokens a second, given a seed
PAIRED = ["Without, tokens/s", "With", "Speed-up"]


async def compare(without: Trial, changed: Trial, turns: int) -> list[str]:
    """The cells under `PAIRED`."""
    rates = await take_turns({"old": without, "new": changed}, turns, repeatable=True)
    old, new = rates.values()
    return [f"{statistics.median(old):.1f}", f"{statistics.median(new):.1f}", ratio(new, old)]


async def replies(
    engine: Engine, asked: list[str], params: SamplingParams, seed: int
) -> tuple[float, list[Result]]:
    """A new salt at each turn, so that every prompt is computed."""
    params = replace(params, cache_salt=os.urandom(8).hex(), seed=seed)
    streams = (engine.chat([{"role": "user", "content": text}], params) for text in asked)
    seconds, results = await timed(together(*map(Result.collect, streams)))
    return sum(len(r.token_ids) for r in results) / seconds, results


async def drafts(model: str, drafter: str, turns: int) -> None:
    texts: dict[tuple[str, int], str] = {}

    async def stream(asked: str, temperature: float, engine: Engine, seed: int) -> float:
        params = SamplingParams(max_tokens=128, temperature=temperature)
        rate, (result,) = await replies(engine, [asked], params, seed)
        if texts.setdefault((f"{asked}{temperature}", seed), result.text) != result.text:
            raise ValueError(f"Drafts changed a reply: {result.text!r}")
        return rate

    trials = {
        "rewriting a passage": partial(stream, REWRITE, 0),
        "an open question": partial(stream, QUESTION, 0),
        "an open question, sampled": partial(stream, QUESTION, 0.8),
        "chat": partial(workload_rate, "chat"),
    }
    async with engines({"model": model}, {}, {"speculative_model": drafter}) as (plain, drafting):
        print_header([f"Drafts from {drafter}"], [*PAIRED, "Drafts that stood"])
        for name, trial in trials.items():
            before = await drafting.stats()
            cells = await compare(partial(trial, plain), partial(trial, drafting), turns)
            after = await drafting.stats()
            made = after.draft_tokens - before.draft_tokens
            accepted = after.accepted_tokens - before.accepted_tokens
            print_row(name, *cells, f"{accepted} of {made}")


async def ngram(turns: int) -> None:
    await drafts(SMALL_MODEL, "ngram", turns)


async def draft_model(turns: int) -> None:
    await drafts(LARGE_MODEL, SMALL_MODEL, turns)


async def grammars(turns: int) -> None:
    """16 replies of 96 tokens. The list cannot end so soon, so both sides do the same work."""
    asked = [f"List {count} trips as JSON, each with a city and days." for count in range(20, 36)]
    free = SamplingParams(max_tokens=96, ignore_eos=True)
    bound = replace(free, json_schema=TRIPS)

    async def trial(params: SamplingParams, seed: int) -> float:
        return (await replies(engine, asked, params, seed))[0]

    async with engines({"model": SMALL_MODEL}, {}) as (engine,):
        _, results = await replies(engine, asked, SamplingParams(json_schema=TRIP), 0)
        assert all(json.loads(result.text).keys() == {"city", "days"} for result in results)
        cells = await compare(partial(trial, free), partial(trial, bound), turns)
    print_header(["Grammar"], PAIRED)
    print_row("a JSON schema", *cells)


async def pipeline(turns: int) -> None:
    """Beside one shard with all the cores, and one with a stage's share, as a GPU would have.

    Each runs alone: an idle engine's chores would slow only those that need every core.
    """
    layouts = {
        "one shard": {},
        "one on half the cores": {"replicas": 2},
        "two stages": {"pipeline_parallel_size": 2},
    }
    print_header(["Tokens/s, mean of two runs"], WORKLOADS)
    for layout, settings in layouts.items():
        async with engines({"model": SMALL_MODEL}, settings) as (engine,):
            if "replicas" in settings:
                await engine.remove_replica(1)
            cells = []
            for name in WORKLOADS:
                rates = [await workload_rate(name, engine, seed) for seed in range(2)]
                cells.append(f"{statistics.mean(rates):,.0f}")
        print_row(layout, *cells)


async def fp8(turns: int) -> None:
    """Perplexity of the first 16 x 1,024 tokens of Python's own help topics."""
    print_header(["`kv_cache_dtype`"], ["Perplexity", "Tokens in the pool"])
    for dtype in "auto", "fp8_e4m3", "fp8_e5m2":
        async with engines({"model": SMALL_MODEL}, {"kv_cache_dtype": dtype}) as (engine,):
            ids = await engine.validator.tokenizer.encode("".join(topics.values()))
            prompts = [ids[first : first + 1024] for first in range(0, 16 * 1024, 1024)]
            results = await engine.complete(
                prompts, SamplingParams(max_tokens=0, prompt_logprobs=0)
            )
            tokens = (await engine.stats()).kv_tokens_total
        mean = statistics.fmean(e.logprob for result in results for e in result.prompt_logprobs[1:])
        print_row(dtype, f"{math.exp(-mean):.3f}", f"{tokens:,}")


async def same_bits(turns: int) -> None:
    """A native model, and a hosted one with experts, whose own code calls torch between kernels."""
    print_header(["`batch_invariant`", "Workload"], PAIRED)
    for model in SMALL_MODEL, EXPERT_MODEL:
        async with engines({"model": model}, {}, {"batch_invariant": True}) as pair:
            for name in WORKLOADS:
                trials = (partial(workload_rate, name, engine) for engine in pair)
                print_row(model, name, *await compare(*trials, turns))


GAINS = {
    "ngram": ngram,
    "draft-model": draft_model,
    "grammars": grammars,
    "pipeline": pipeline,
    "fp8": fp8,
    "same-bits": same_bits,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=GAINS, default=list(GAINS))
    options.add_turns(parser, 5)


async def run(arguments: argparse.Namespace) -> None:
    for name in arguments.only:
        with survived(name):
            await GAINS[name](arguments.turns)
