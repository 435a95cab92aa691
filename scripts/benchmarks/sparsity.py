"""Double sparsity beside dense attention at a long context: speed, perplexity and retrieval.

The text is Python's help topics, from beyond what `hocket calibrate` reads by default.

speed       Streams decode at once, each after its own cached prompt. Engines take turns.
perplexity  The last tokens of each passage are scored as if they were a reply.
retrieval   A code is planted at depths from 0 to 90% of a passage. The reply must copy it.
"""

import argparse
import json
import math
import random
import statistics
from functools import partial
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

from benchmarks.harness import options
from benchmarks.harness.engines import decode_rate, engines, greedy
from benchmarks.harness.tables import print_header, print_row, ratio
from benchmarks.harness.turns import take_turns, timed
from hocket import Engine, EngineConfig, SamplingParams
from hocket.runtime.messages import Admission
from hocket.runtime.scheduling import planned_step

REPLY_TOKENS = 48
SCORED_TOKENS = 1000
CALIBRATION_TOKENS = 8192
PASSAGES = 4
DEPTHS = 10
SETTING = "`double_sparsity`"


def configured(arguments: argparse.Namespace, setting: Any, **others: Any) -> EngineConfig:
    return EngineConfig(**options.engine_settings(arguments, double_sparsity=setting, **others))


async def encoded(engine: Engine, text: str) -> list[int]:
    assert engine.validator.tokenizer
    return await engine.validator.tokenizer.encode(text, add_special_tokens=False)


async def passages(engine: Engine, count: int, length: int) -> list[list[int]]:
    """No two begin alike, though they may overlap."""
    ids = (await encoded(engine, " ".join(topics.values())))[CALIBRATION_TOKENS:]
    stride = (len(ids) - length) // count
    return [ids[index * stride : index * stride + length] for index in range(count)]


async def speed(arguments: argparse.Namespace) -> None:
    room = arguments.streams * (arguments.context + 2 * REPLY_TOKENS)
    common = options.engine_settings(arguments, kv_cache_tokens=room)
    own = [{"double_sparsity": setting} for setting in arguments.sparsity]
    async with engines(common, *own) as started:
        prompts = await passages(started[0], arguments.streams, arguments.context)
        prefills = [(await timed(engine.complete(prompts, greedy(1))))[0] for engine in started]

        async def trial(engine: Engine, seed: int) -> float:
            return await decode_rate(engine, prompts, greedy(REPLY_TOKENS))

        trials = {index: partial(trial, engine) for index, engine in enumerate(started)}
        rates = await take_turns(trials, arguments.turns)
    print_header([SETTING], ["Tokens/s", "Over the first", "Prompt tokens/s"])
    for index, setting in enumerate(arguments.sparsity):
        decode = f"{statistics.median(rates[index]):.0f}"
        prefill = f"{sum(map(len, prompts)) / prefills[index]:,.0f}"
        print_row(json.dumps(setting), decode, ratio(rates[index], rates[0]), prefill)


async def perplexity(arguments: argparse.Namespace) -> None:
    """Prompts are always dense, so the shards are told that these end sooner."""
    prompt_len = arguments.context - SCORED_TOKENS

    def admission(**fields: Any) -> Admission:
        return Admission(**fields | {"prompt_len": prompt_len})

    print_header([SETTING], ["Perplexity"])
    for setting in arguments.sparsity:
        config = configured(arguments, setting, executor="local", enable_prefix_caching=False)
        async with Engine(config) as engine:
            texts = await passages(engine, PASSAGES, arguments.context)
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            with patch.object(planned_step, "Admission", admission):
                results = await engine.complete(texts, params)
        scored = [entry for each in results for entry in each.prompt_logprobs[prompt_len + 1 :]]
        mean = statistics.mean(entry.logprob for entry in scored)
        print_row(json.dumps(setting), f"{math.exp(-mean):.3f}")


async def retrieval(arguments: argparse.Namespace) -> None:
    """The prompt gives the code's first digit, and its own last row the second."""
    print_header([SETTING], [f"Codes copied, of {DEPTHS}"])
    for setting in arguments.sparsity:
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
        print_row(json.dumps(setting), found)


MEASURES = {"speed": speed, "perplexity": perplexity, "retrieval": retrieval}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", choices=MEASURES)
    options.add_engine(parser, tiny=False)
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--streams", type=int, default=16)
    options.add_turns(parser, 7)
    parser.add_argument(
        "--sparsity",
        nargs="+",
        type=json.loads,
        default=[None, {"channels": 16, "tokens": 1000}],
        help="each as JSON, with null for dense; ratios are to the first",
    )


async def run(arguments: argparse.Namespace) -> None:
    await MEASURES[arguments.measure](arguments)
