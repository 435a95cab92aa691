"""Kills Serve replicas, one after another, under `Client`'s streams, on a private Ray.

It exits non-zero if a stream fails, or differs from an undisturbed run.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import suppress

import psutil
import uvloop
from benchmarks.programs.serve_layouts import LAYOUTS, launch

from hocket import Client, Result, SamplingParams
from hocket.actors.tasks import together
from hocket.bench.server import served
from hocket.bench.workloads import write_host_model

USERS = 8
PROMPTS = 16


def serve_replicas() -> list[psutil.Process]:
    """Only this script's own."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::ServeReplica"):
                found.append(process)
    return found


class Trial:
    def __init__(self, client: Client, tokens: int, seed: int) -> None:
        self.client = client
        self.tokens = tokens
        self.draw = random.Random(seed)
        self.streams = 0
        self.interrupted = 0  # streams that had a chunk before a kill, and one after it
        self.kills = 0
        self.longest_pause = 0.0
        self.ending = False

    def request(self, index: int) -> tuple[list[int], SamplingParams]:
        prompt = random.Random(index).choices(range(1024), k=10 + 9 * index)
        params = SamplingParams(
            max_tokens=self.tokens, seed=index, n=1 + index % 2, ignore_eos=True, logprobs=0
        )
        return prompt, params

    async def user(self, expected: list[Result]) -> None:
        while not self.ending:
            index = self.draw.randrange(PROMPTS)
            chunks = []
            kills_seen = set()
            last = time.monotonic()
            async for chunk in self.client.generate(*self.request(index)):
                chunks.append(chunk)
                kills_seen.add(self.kills)
                now = time.monotonic()
                self.longest_pause = max(self.longest_pause, now - last)
                last = now
            for got, wanted in zip(Result.of(chunks).choices, expected[index].choices, strict=True):
                same = (got.token_ids, got.text) == (wanted.token_ids, wanted.text)
                if not same or len(got.logprobs) != self.tokens:
                    raise SystemExit(f"Request {index} gave {got.text!r}, not {wanted.text!r}")
            self.streams += 1
            self.interrupted += len(kills_seen) > 1

    async def killer(self, kills: int, engines: int) -> None:
        for _ in range(kills):
            await asyncio.sleep(self.draw.uniform(1, 3))
            victim = self.draw.choice(serve_replicas())
            victim.kill()
            self.kills += 1
            await asyncio.to_thread(psutil.wait_procs, [victim], 10)
            async with asyncio.timeout(300):
                while len((await self.client.stats()).shards) != engines:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
        self.ending = True


async def run(layout: str, url: str, engines: int, arguments: argparse.Namespace) -> None:
    async with Client(url) as client:
        trial = Trial(client, arguments.tokens, arguments.seed)
        expected = await client.complete(*zip(*map(trial.request, range(PROMPTS)), strict=True))
        users = [trial.user(expected) for _ in range(USERS)]
        await together(trial.killer(arguments.kills, engines), *users)
    print(
        f"{layout}: {trial.kills} kills, {trial.streams} streams right, {trial.interrupted} of "
        f"them open at a kill, longest pause {trial.longest_pause:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--kills", type=int, default=20, help="in each layout")
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": arguments.model or write_host_model(folder),
            "load_format": "auto" if arguments.model else "dummy",
            "device": "cpu",
            "dtype": "float32",
        }
        for layout in arguments.layouts:
            engines = 1 if layout == "command" else 2
            with served(*launch(layout, settings, engines)) as server:
                uvloop.run(run(layout, server.url, engines, arguments))


if __name__ == "__main__":
    main()
