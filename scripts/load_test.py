"""Holds many streams on a real server, drops a third at random, and checks all that is left.

Half of the streams use `Client` and half OpenAI's API. It starts its own server, on a tiny random
model, and exits non-zero on a wrong or lost reply, on KV still held, or on growing memory.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from contextlib import aclosing

import psutil
import uvloop

from hocket import Client, SamplingParams
from hocket.actors.tasks import together
from hocket.bench.measure import Generate
from hocket.bench.remote import openai_stream
from hocket.bench.server import memory, served
from hocket.bench.workloads import write_host_model

TOKENS = 48
GROWTH = 0.03  # of memory, allowed over the later half of the rounds


def params(index: int) -> SamplingParams:
    return SamplingParams(max_tokens=TOKENS, seed=index, ignore_eos=True)


async def user(generate: Generate, index: int, expected: str, leaves_after: float | None) -> None:
    text = ""
    try:
        async with (
            asyncio.timeout(leaves_after),
            aclosing(generate([index], params(index))) as chunks,
        ):
            async for chunk in chunks:
                text += chunk.text
    except TimeoutError:
        expected = expected[: len(text)]
    if text != expected:
        raise SystemExit(f"Stream {index} gave {text!r}, not {expected!r}")


async def run(url: str, server: psutil.Process, streams: int, rounds: int) -> None:
    draw = random.Random(0)
    sizes = []
    patience = 1.0
    async with Client(url, max_concurrency=streams) as client, openai_stream(url) as openai:
        indices = range(streams)
        expected = await client.complete([[i] for i in indices], [params(i) for i in indices])
        for number in range(1, rounds + 1):
            dropped = set(draw.sample(indices, streams // 3))
            began = time.monotonic()
            leaving = [draw.uniform(0, patience) if i in dropped else None for i in indices]
            ways = client.generate, openai
            await together(*(user(ways[i % 2], i, expected[i].text, leaving[i]) for i in indices))
            seconds = time.monotonic() - began
            patience = seconds / 2
            await asyncio.sleep(1)
            stats = await client.stats()
            if stats.kv_tokens_held or stats.running or stats.waiting:
                raise SystemExit(f"Work is left over: {stats}")
            sizes.append(memory(server))
            print(f"round {number}: {seconds:.1f} s, {sizes[-1] / 2**20:.0f} MiB", flush=True)
    if sizes[-1] > sizes[(rounds - 1) // 2] * (1 + GROWTH):
        raise SystemExit("Memory keeps growing")
    print("No wrong or lost reply, no KV held, flat memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500, choices=range(1, 1025), metavar="N")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hocket", "serve", write_host_model(folder)]
        flags = ["--load-format", "dummy", "--dtype", "float32", "--kv-cache-tokens", "32768"]
        with served([*command, *flags]) as server:
            uvloop.run(run(server.url, server.process, arguments.streams, arguments.rounds))


if __name__ == "__main__":
    main()
