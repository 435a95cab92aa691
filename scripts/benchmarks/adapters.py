"""The share of the base model's speed that requests keep when several adapters share steps.

The workload is `chat`, through `Engine`. Each adapter is random, and on all the linear layers of a
Llama but its head. An engine without `enable_lora` and one with it stay up and take turns.
"""

import argparse
import secrets
import statistics
from functools import partial

from benchmarks.harness import options
from benchmarks.harness.checkpoints import stored_shapes
from benchmarks.harness.engines import engines, load_random_adapters, with_adapters, workload_rate
from benchmarks.harness.tables import print_header, print_row, ratio
from benchmarks.harness.turns import take_turns
from hocket import Engine

PLAIN = "without `enable_lora`"


async def trial(engine: Engine, names: list[str], seed: int) -> float:
    """Each has prompts of its own, since three cases share a prefix cache."""
    return await workload_rate("chat", engine, secrets.randbits(32), with_adapters(engine, names))


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser, tiny=False)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    options.add_turns(parser, 5)


async def run(arguments: argparse.Namespace) -> None:
    count = arguments.adapters
    room = {"enable_lora": True, "max_loras": count, "max_lora_rank": arguments.rank}
    async with engines(options.engine_settings(arguments), {}, room) as (plain, adaptable):
        shapes = stored_shapes(arguments.model)
        names = await load_random_adapters(adaptable, shapes, count, arguments.rank)
        trials = {
            PLAIN: partial(trial, plain, []),
            f"{count} adapters": partial(trial, adaptable, names),
            "1 adapter": partial(trial, adaptable, names[:1]),
            "no adapter": partial(trial, adaptable, []),
        }
        await take_turns(trials, 1)  # to warm up
        rates = await take_turns(trials, arguments.turns)
    print_header([f"Rank {arguments.rank}"], ["Tokens/s", "Share"])
    for name, own in rates.items():
        print_row(name, f"{statistics.median(own):.0f}", ratio(own, rates[PLAIN]))
