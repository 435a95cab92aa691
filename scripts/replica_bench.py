"""Several replicas: routing by prefix, disaggregation, and one driver feeding a batch."""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import uvloop

from hocket import Engine, EngineConfig, SamplingParams
from hocket.actors.tasks import each, together
from hocket.batch.identity import Identity
from hocket.batch.job import run_rows
from hocket.batch.opening import open_input, open_output
from hocket.batch.results import ResultFile
from hocket.bench.workloads import write_host_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


async def routing(tiny: str) -> None:
    """16 prefixes of 512 tokens, on 4 replicas whose pools hold about 7 each; 8 at once."""
    draw = random.Random(0)
    turns = itertools.count()
    prefixes = [draw.choices(range(1024), k=512) for _ in range(16)]
    prompts = [draw.choice(prefixes) + draw.choices(range(1024), k=32) for _ in range(800)]
    in_turn = patch("hocket.actors.routing.router.choose", lambda s, _: s[next(turns) % len(s)])
    for name, rule in ("by prefix", nullcontext()), ("round robin", in_turn):
        config = EngineConfig(
            tiny, load_format="dummy", executor="local", replicas=4, kv_cache_tokens=4096
        )
        async with Engine(config) as engine:
            with rule:
                await each(lambda prompt: engine.complete([prompt], greedy(8)), prompts, 8)
            stats = await engine.stats()
        print(f"{name}: {stats.cached_tokens / stats.prompt_tokens:.0%} of prompt tokens hit")


async def gaps_under_long_prompts(engine: Engine, length: int) -> tuple[list[float], float]:
    """4 streams of 192 tokens, while a prompt of `length` comes 0.2 s after each last answer."""
    draw = random.Random(0)
    gaps: list[float] = []
    streaming = 4

    async def stream() -> None:
        nonlocal streaming
        last = None
        async for chunk in engine.generate(draw.choices(range(9999), k=16), greedy(192)):
            now = time.perf_counter()
            gaps.extend([now - last, *[0.0] * (len(chunk.token_ids) - 1)] if last else [])
            last = now
        streaming -= 1

    async def arrivals() -> None:
        while streaming:
            await asyncio.sleep(0.2)
            await engine.complete([draw.choices(range(9999), k=length)], greedy(4))

    began = time.perf_counter()
    await together(arrivals(), *(stream() for _ in range(4)))
    return gaps, time.perf_counter() - began


async def pools(tiny: str) -> None:
    layouts = {"replicas": 2}, {"prefill_replicas": 1, "decode_replicas": 1}
    for length, settings in itertools.product([384, 768], layouts):
        async with Engine(EngineConfig(REAL_MODEL, **settings)) as engine:
            gaps, seconds = await gaps_under_long_prompts(engine, length)
            stats = await engine.stats()
        cuts = statistics.quantiles(gaps, n=100)
        print(
            f"{length}, {settings}: between tokens {1000 * cuts[49]:.0f} ms at the median and "
            f"{1000 * cuts[98]:.0f} ms at the 99th percentile, at most {1000 * max(gaps):.0f}; "
            f"{stats.completion_tokens / seconds:.0f} generated and "
            f"{stats.prompt_tokens / seconds:.0f} prompt tokens a second"
        )


async def feeding(tiny: str) -> None:
    """Rows of 8 tokens in and 4 out."""
    count = 20_000
    path = Path(tiny, "in")
    with path.open("w") as file:
        for index in range(count):
            body = {"prompt": [index % 1000] * 8, "max_tokens": 4}
            row = {"custom_id": str(index), "url": "/v1/completions", "body": body}
            print(json.dumps(row), file=file)
    config = EngineConfig(tiny, load_format="dummy", replicas=4)
    with ExitStack() as stack:
        requests = await open_input(str(path), stack)
        storage = await open_output(f"{tiny}/out", stack)
        identity = Identity(config, requests.fingerprint)
        results = ResultFile(storage, identity, requests.count)
        await storage.begin()
        async with Engine(config) as engine:
            identity.bind(engine.weights.digests)
            began = time.perf_counter()
            busy = time.process_time()
            await run_rows(engine, requests, results)
            seconds = time.perf_counter() - began
            busy = time.process_time() - busy
    assert results.succeeded == count
    print(f"{count / seconds:.0f} rows a second; {count / busy:.0f} a second of driver CPU")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (routing, pools, feeding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().only:
            uvloop.run(parts[name](write_host_model(folder)))
