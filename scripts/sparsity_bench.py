"""Double sparsity beside dense attention at a long context: speed, perplexity and retrieval.

The text is Python's help topics, from beyond what `hocket calibrate` reads by default.

speed       Streams decode at once, each after its own cached prompt. Engines take turns.
perplexity  The last tokens of each passage are scored as if they were a reply.
retrieval   A code is planted at depths from 0 to 90% of a passage. The reply must copy it.
"""

import argparse
import asyncio
import json
import math
import random
import statistics
import time
from contextlib import AsyncExitStack
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import uvloop

from hocket import Engine, EngineConfig, SamplingParams
from hocket.runtime.messages import Admission
from hocket.runtime.scheduling import planned_step

REPLY_TOKENS = 48
SCORED_TOKENS = 1000
CALIBRATION_TOKENS = 8192
PASSAGES = 4
DEPTHS = 10


def configured(arguments: argparse.Namespace, setting: Any, **others: Any) -> EngineConfig:
    return EngineConfig(arguments.model, double_sparsity=setting, **others)


async def encoded(engine: Engine, text: str) -> list[int]:
    assert engine.validator.tokenizer
    return await engine.validator.tokenizer.encode(text, add_special_tokens=False)


async def passages(engine: Engine, count: int, length: int) -> list[list[int]]:
    """No two begin alike, though they may overlap."""
    ids = (await encoded(engine, " ".join(topics.values())))[CALIBRATION_TOKENS:]
    stride = (len(ids) - length) // count
    return [ids[index * stride :][:length] for index in range(count)]


async def decode_rate(engine: Engine, prompts: list[list[int]]) -> float:
    """Tokens a second, from when every stream has begun until the first one ends."""
    params = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0, ignore_eos=True)

    async def arrivals(prompt: list[int]) -> list[float]:
        stream = engine.generate(prompt, params)
        return [time.perf_counter() async for chunk in stream for _ in chunk.token_ids]

    streams = await asyncio.gather(*map(arrivals, prompts))
    start = max(times[1] for times in streams)
    stop = min(times[-1] for times in streams)
    return sum(start < at <= stop for times in streams for at in times) / (stop - start)


async def speed(arguments: argparse.Namespace) -> None:
    room = arguments.streams * (arguments.context + 2 * REPLY_TOKENS)
    async with AsyncExitStack() as stack:
        engines = []
        prefill_rates = []
        for setting in arguments.settings:
            config = configured(arguments, setting, kv_cache_tokens=room)
            engines.append(engine := await stack.enter_async_context(Engine(config)))
            prompts = await passages(engine, arguments.streams, arguments.context)
            began = time.perf_counter()
            await engine.complete(prompts, SamplingParams(max_tokens=1))
            prefill_rates.append(sum(map(len, prompts)) / (time.perf_counter() - began))
        turns = [
            [await decode_rate(engine, prompts) for engine in engines]
            for _ in range(arguments.repeats)
        ]
    for index, setting in enumerate(arguments.settings):
        ratios = [turn[index] / turn[0] for turn in turns]
        report(
            setting,
            prefill=prefill_rates[index],
            decode=statistics.median(turn[index] for turn in turns),
            ratio=statistics.median(ratios),
            least=min(ratios),
            most=max(ratios),
        )


async def perplexity(arguments: argparse.Namespace) -> None:
    """Prompts are always dense, so the shards are told that these end sooner."""
    prompt_len = arguments.context - SCORED_TOKENS

    def admission(**fields: Any) -> Admission:
        return Admission(**fields | {"prompt_len": prompt_len})

    for setting in arguments.settings:
        config = configured(arguments, setting, executor="local", enable_prefix_caching=False)
        async with Engine(config) as engine:
            texts = await passages(engine, PASSAGES, arguments.context)
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            with patch.object(planned_step, "Admission", admission):
                results = await engine.complete(texts, params)
        scored = [entry for each in results for entry in each.prompt_logprobs[prompt_len + 1 :]]
        report(setting, perplexity=math.exp(-statistics.mean(entry.logprob for entry in scored)))


async def retrieval(arguments: argparse.Namespace) -> None:
    """The prompt gives the code's first digit, and its own last row the second."""
    for setting in arguments.settings:
        async with Engine(configured(arguments, setting, executor="local")) as engine:
            found = 0
            for depth, filler in enumerate(await passages(engine, DEPTHS, arguments.context)):
                code = str(random.Random(depth).randrange(10**7, 10**8))
                fact = await encoded(engine, f"\nThe secret code is {code}. Remember it.\n")
                question = await encoded(engine, f"\nThe secret code is {code[0]}")
                at = len(filler) * depth // DEPTHS
                prompt = filler[:at] + fact + filler[at:] + question
                params = SamplingParams(max_tokens=len(code), temperature=0)
                (result,) = await engine.complete([prompt], params)
                found += result.text.startswith(code[1:])
        report(setting, found=found, of=DEPTHS)


def report(setting: Any, **figures: float) -> None:
    rounded = {name: round(figure, 3) for name, figure in figures.items()}
    print(json.dumps({"double_sparsity": setting} | rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "perplexity", "retrieval"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--settings",
        nargs="+",
        type=json.loads,
        default=[None, {"channels": 16, "tokens": 1000}],
        help="each as JSON, with null for dense; ratios are to the first",
    )
    arguments = parser.parse_args()
    uvloop.run(globals()[arguments.measure](arguments))


if __name__ == "__main__":
    main()
