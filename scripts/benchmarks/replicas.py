"""Several replicas: routing by prefix, disaggregation, and one driver feeding a batch."""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness.batches import run_batch, write_requests
from benchmarks.harness.checkpoints import SMALL_MODEL, tiny_settings
from benchmarks.harness.engines import greedy, token_times
from benchmarks.harness.tables import print_header, print_row, survived
from benchmarks.harness.turns import timed
from hocket import Engine, EngineConfig
from hocket.actors.routing.affinity import AttentionRank, Endpoint
from hocket.actors.tasks import each, together
from hocket.runtime.messages import Request


async def routing() -> None:
    """16 prefixes of 512 tokens, on 4 replicas whose pools hold about 7 each; 8 at once."""
    draw = random.Random(0)
    turns = itertools.count()
    prefixes = [draw.choices(range(1024), k=512) for _ in range(16)]
    prompts = [draw.choice(prefixes) + draw.choices(range(1024), k=32) for _ in range(800)]

    def next_in_turn(endpoints: list[Endpoint], request: Request) -> AttentionRank:
        return endpoints[next(turns) % len(endpoints)].ranks[0]

    in_turn = patch("hocket.actors.routing.router.choose", next_in_turn)
    print_header(["Routing"], ["Prompt tokens that hit the cache"])
    for name, rule in ("by prefix", nullcontext()), ("round robin", in_turn):
        config = EngineConfig(**tiny_settings(), executor="local", replicas=4, kv_cache_tokens=4096)
        async with Engine(config) as engine:
            with rule:
                await each(lambda prompt: engine.complete([prompt], greedy(8)), prompts, 8)
            stats = await engine.stats()
        print_row(name, f"{stats.cached_tokens / stats.prompt_tokens:.0%}")


async def gaps_under_long_prompts(engine: Engine, length: int) -> list[float]:
    """4 streams of 192 tokens, while a prompt of `length` comes 0.2 s after each last answer."""
    draw = random.Random(0)
    gaps: list[float] = []
    streaming = 4

    async def stream() -> None:
        nonlocal streaming
        times = await token_times(engine, draw.choices(range(9999), k=16), greedy(192))
        gaps.extend(later - earlier for earlier, later in itertools.pairwise(times))
        streaming -= 1

    async def arrivals() -> None:
        while streaming:
            await asyncio.sleep(0.2)
            await engine.complete([draw.choices(range(9999), k=length)], greedy(4))

    await together(arrivals(), *(stream() for _ in range(4)))
    return gaps


async def pools() -> None:
    layouts = {"replicas": 2}, {"prefill_replicas": 1, "decode_replicas": 1}
    between = ["Between tokens: median, ms", "99th percentile", "Longest"]
    print_header(["Prompt", "Replicas"], [*between, "Generated tokens/s", "Prompt tokens/s"])
    for length, settings in itertools.product([384, 768], layouts):
        async with Engine(EngineConfig(SMALL_MODEL, **settings)) as engine:
            seconds, gaps = await timed(gaps_under_long_prompts(engine, length))
            stats = await engine.stats()
        cuts = statistics.quantiles(gaps, n=100)
        waits = [1000 * gap for gap in (cuts[49], cuts[98], max(gaps))]
        rates = [stats.completion_tokens / seconds, stats.prompt_tokens / seconds]
        print_row(length, settings, *(f"{figure:.0f}" for figure in waits + rates))


async def feeding() -> None:
    """Rows of 8 tokens in and 4 out, from file to file."""
    count = 20_000
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in")
        write_requests(source, ({"prompt": [n % 1000] * 8, "max_tokens": 4} for n in range(count)))
        async with Engine(EngineConfig(**tiny_settings(), replicas=4)) as engine:
            began = time.process_time()
            seconds, succeeded = await timed(run_batch(engine, source, Path(folder, "out")))
            busy = time.process_time() - began
    if succeeded != count:
        raise ValueError(f"only {succeeded} of {count} rows succeeded")
    print_header([], ["Rows a second", "For each second of the driver's CPU time"])
    print_row(f"{count / seconds:,.0f}", f"{count / busy:,.0f}")


PARTS = {"routing": routing, "pools": pools, "feeding": feeding}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))


async def run(arguments: argparse.Namespace) -> None:
    for name in arguments.only:
        with survived(name):
            await PARTS[name]()
