"""Prints what sleeping gives back, and how long each call takes.

    python scripts/sleep_bench.py HuggingFaceTB/SmolLM2-1.7B-Instruct --device cpu

Memory is the shards' resident memory, or on a GPU what is in use there. The log first gives the
sizes of the weights and the pool. A CPU's pool is resident only as far as it has been touched.
"""

import argparse
import asyncio
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable

import psutil

from hocket import Engine, EngineConfig, SamplingParams

_MIB = 2**20


async def memory(engine: Engine) -> float:
    if engine.info.device == "cuda":
        import torch

        usage = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
        return sum(total - free for free, total in usage) / _MIB
    pids = {shard.pid for shard in (await engine.stats()).shards}
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / _MIB


async def reply(engine: Engine) -> list[int]:
    params = SamplingParams(max_tokens=8, temperature=0)
    (result,) = await engine.complete(["The capital of France is"], params)
    return list(result.token_ids)


async def cycles(engine: Engine, level: int, rounds: int) -> None:
    expected = await reply(engine)
    figures: dict[str, list[float]] = defaultdict(list)

    async def timed(name: str, call: Awaitable[object]) -> None:
        began = time.perf_counter()
        await call
        figures[f"{name}, s"].append(time.perf_counter() - began)

    for _ in range(rounds):
        figures["awake, MiB"].append(await memory(engine))
        await timed("sleep", engine.sleep(level))
        figures["asleep, MiB"].append(await memory(engine))
        await timed("wake_up", engine.wake_up())
        if level == 2:
            await timed("update_weights", engine.update_weights(engine.config.model))
        if await reply(engine) != expected:
            raise SystemExit("the reply has changed")
    print(f"Level {level}, medians of {rounds}")
    for name, values in figures.items():
        print(f"  {name:<18}{statistics.median(values):>10.2f}")


async def main(args: argparse.Namespace) -> None:
    config = EngineConfig(
        model=args.model,
        device=args.device,
        executor=args.executor,
        dtype=args.dtype,
        tensor_parallel_size=args.tensor_parallel_size,
        kv_cache_tokens=args.kv_cache_tokens,
    )
    async with Engine(config) as engine:
        for level in 1, 2:
            await cycles(engine, level, args.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--executor", default="ray")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--kv-cache-tokens", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hocket.actors.sharded").setLevel(logging.INFO)
    asyncio.run(main(parser.parse_args()))
