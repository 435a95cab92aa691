"""How long one-token requests wait behind a big one, through `hocket serve`, and its throughput.

It speaks only HTTP, so `--checkout` may name a checkout of any version.
"""

import argparse
import asyncio
import random
from typing import Any

import aiohttp
import uvloop

from benchmarks.harness import launches, options
from benchmarks.harness.servers import session
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.turns import timed
from hocket.bench.server import served

SMALL_AFTER_SECONDS = 1, 2.5, 4

draw = random.Random(0)


def text(tokens: int) -> list[int]:
    return draw.choices(range(100, 10_000), k=tokens)


async def complete(pool: aiohttp.ClientSession, delay: float = 0, **body: Any) -> tuple[float, int]:
    """The seconds that it took, and its tokens."""

    async def send() -> int:
        async with pool.post("/v1/completions", json={"ignore_eos": True, **body}) as reply:
            return (await reply.json())["usage"]["total_tokens"]

    await asyncio.sleep(delay)
    return await timed(send())


async def measure(url: str) -> None:
    big_requests: dict[str, dict[str, Any]] = {
        "512 replies of 32 tokens": {
            "prompt": [text(8) for _ in range(4)],
            "n": 128,
            "max_tokens": 32,
            "seed": 0,
        },
        "16 prompts of 1,024 tokens": {"prompt": [text(1024) for _ in range(16)], "max_tokens": 1},
    }
    async with session(url) as pool:
        await complete(pool, prompt=[text(300), text(300)], n=128, max_tokens=3)
        figures = ["Its time, s", "Its tokens/s", "Small ones' waits, s", "Longest"]
        print_header(["Big request"], figures)
        for name, body in big_requests.items():
            small = [
                complete(pool, delay, prompt=text(8), max_tokens=1) for delay in SMALL_AFTER_SECONDS
            ]
            big = complete(pool, **body)
            (seconds, tokens), *answers = await asyncio.gather(big, *small)
            waits = [wait for wait, _ in answers]
            listed = ", ".join(f"{wait:.2f}" for wait in waits)
            share = max(waits) / seconds
            print_row(name, f"{seconds:.1f}", f"{tokens / seconds:.0f}", listed, f"{share:.1%}")


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser, tiny=False)
    options.add_checkout(parser, "another Hocket's source, in this one's place")


def run(arguments: argparse.Namespace) -> None:
    settings = options.engine_settings(arguments)
    with served(*launches.hocket(settings, checkout=arguments.checkout or launches.ROOT)) as server:
        uvloop.run(measure(server.url))
