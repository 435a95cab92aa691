"""Prints what sleeping gives back, and how long each call takes.

    python scripts/bench.py sleep --model HuggingFaceTB/SmolLM2-1.7B-Instruct

Memory is the shards' resident memory, or on a GPU what is in use there. The log first gives the
sizes of the weights and the pool. A CPU's pool is resident only as far as it has been touched.
"""

import argparse
import logging
import statistics

import psutil

from benchmarks.harness import options
from benchmarks.harness.engines import known_reply
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.turns import timed
from hocket import Engine, EngineConfig

_MIB = 2**20


async def memory(engine: Engine) -> float:
    if engine.info.device == "cuda":
        import torch

        usage = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
        return sum(total - free for free, total in usage) / _MIB
    pids = {shard.pid for shard in (await engine.stats()).shards}
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / _MIB


async def cycle(engine: Engine, level: int) -> list[float]:
    """MiB awake and asleep, then the seconds of each call."""
    expected = await known_reply(engine)
    awake = await memory(engine)
    sleeping, _ = await timed(engine.sleep(level))
    asleep = await memory(engine)
    waking, _ = await timed(engine.wake_up())
    updating = 0.0
    if level == 2:
        updating, _ = await timed(engine.update_weights(engine.config.model))
    if await known_reply(engine) != expected:
        raise SystemExit("the reply has changed")
    return [awake, asleep, sleeping, waking, updating]


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser, tiny=False)
    options.add_turns(parser, 3)


async def run(arguments: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hocket.actors.sharded").setLevel(logging.INFO)
    async with Engine(EngineConfig(**options.engine_settings(arguments))) as engine:
        calls = [f"`{name}`, s" for name in ("sleep", "wake_up", "update_weights")]
        print_header(["Level"], ["Awake, MiB", "Asleep, MiB", *calls])
        for level in 1, 2:
            cycles = [await cycle(engine, level) for _ in range(arguments.turns)]
            medians = map(statistics.median, zip(*cycles, strict=True))
            print_row(level, *(f"{median:,.2f}" for median in medians))
