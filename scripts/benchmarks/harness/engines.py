"""Engines in the benchmark's own process, and the work that several benchmarks give them."""

import itertools
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import numpy as np
from msgspec.structs import replace

from hocket import Chunk, Engine, EngineConfig, SamplingParams
from hocket.actors.tasks import together
from hocket.bench.measure import Generate, measure
from hocket.bench.workloads import WORKLOADS

Settings = dict[str, Any]


@asynccontextmanager
async def engines(common: Settings, *own: Settings) -> AsyncIterator[list[Engine]]:
    """One for each of `own`, all up at once."""
    async with AsyncExitStack() as stack:
        configs = [EngineConfig(**common | settings) for settings in own]
        yield [await stack.enter_async_context(Engine(config)) for config in configs]


def greedy(tokens: int, **more: Any) -> SamplingParams:
    """Exactly so many tokens."""
    return SamplingParams(**{"max_tokens": tokens, "temperature": 0, "ignore_eos": True} | more)


async def known_reply(engine: Engine) -> list[int]:
    """It must stay the same as long as the weights do."""
    (result,) = await engine.complete(["The capital of France is"], greedy(8))
    return list(result.token_ids)


async def workload_rate(
    name: str, engine: Engine, seed: int, generate: Generate | None = None
) -> float:
    """Tokens a second."""
    workload = WORKLOADS[name]
    prompts = workload.prompts(engine.info.vocab_size, seed)
    return (await measure(generate or engine.generate, workload, prompts)).tokens_per_second


async def token_times(engine: Engine, prompt: list[int], params: SamplingParams) -> list[float]:
    stream = engine.generate(prompt, params)
    return [time.perf_counter() async for chunk in stream for _ in chunk.token_ids]


async def decode_rate(engine: Engine, prompts: list[list[int]], params: SamplingParams) -> float:
    """Tokens a second, from when every stream has begun until the first one ends."""
    streams = await together(*(token_times(engine, prompt, params) for prompt in prompts))
    start = max(times[1] for times in streams)
    stop = min(times[-1] for times in streams)
    if stop <= start:
        raise ValueError("one stream ended before the last had begun")
    return sum(start < at <= stop for times in streams for at in times) / (stop - start)


async def load_random_adapters(
    engine: Engine, shapes: Mapping[str, Sequence[int]], count: int, rank: int
) -> list[str]:
    """Their names. `shapes` are a checkpoint's, and each `*_proj` matrix there is adapted."""
    names = [f"adapter-{number}" for number in range(count)]
    draw = np.random.default_rng(0)
    for name in names:
        tensors = {}
        for matrix in (each for each in shapes if each.endswith("_proj.weight")):
            outputs, inputs = shapes[matrix]
            for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = 0.01 * draw.standard_normal(shape, np.float32)
                tensors[matrix.replace(".weight", f".lora_{side}.weight")] = values
        await engine.load_lora(name, tensors, config={"r": rank, "lora_alpha": rank})
    return names


def with_adapters(engine: Engine, names: Sequence[str], **more: Any) -> Generate:
    """Requests take the adapters in turn, if there are any. `more` are further params."""
    turns = itertools.cycle(names or [None])

    def generate(prompt: list[int], params: SamplingParams) -> AsyncIterator[Chunk]:
        return engine.generate(prompt, replace(params, lora=next(turns), **more))

    return generate
