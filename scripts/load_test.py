"""Holds thousands of streams open on a real server, drops a third, and checks all that is left.

The third that is dropped comes first and never ends by itself, so the others queue behind it.
Nobody leaves until the server has counted all streams open at once. Half of the streams use
`Client` and half OpenAI's API. It starts its own server, on a tiny random model, and exits non-zero
on a wrong or lost reply, on KV still held, or on growing memory.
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
from hocket.actors.tasks import cancel
from hocket.bench.measure import Generate
from hocket.bench.remote import openai_stream
from hocket.bench.server import memory, served
from hocket.bench.workloads import HOST_MODEL, write_host_model
from hocket.descriptors import make_room_for_sockets

TOKENS = 48
PROMPTS = 256
LONGEST_REPLY = HOST_MODEL["max_position_embeddings"] - 1
WAVE = 500  # streams that open at once
LEAVING_SECONDS = 2
PATIENCE_SECONDS = 600
# Allowed over the later half of the rounds: so much for each stream, or the allocators' noise.
STREAM_BYTES = 512
NOISE_BYTES = 8 << 20
LEAST_ABORTED = 0.9  # of the dropped streams; a few are between two requests


def request(index: int, tokens: int) -> tuple[list[int], SamplingParams]:
    return [index % PROMPTS], SamplingParams(
        max_tokens=tokens, seed=index % PROMPTS, ignore_eos=True
    )


class Round:
    def __init__(self, client: Client, openai: Generate, expected: list[str], seed: int) -> None:
        self._client = client
        self._ways = client.generate, openai
        self._expected = expected
        self._draw = random.Random(seed)
        self._all_open = asyncio.Event()

    async def run(self, streams: int) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as users:
            for index in range(streams):
                users.create_task(
                    self._drop(index) if index < streams // 3 else self._finish(index)
                )
                if (index + 1) % WAVE == 0:
                    await self._until_open(index + 1)
            await self._until_open(streams)
            self._all_open.set()
        await asyncio.wait_for(self._until_open(0), PATIENCE_SECONDS)

    async def _until_open(self, streams: int) -> None:
        while True:
            stats = await self._client.stats()
            if stats.running + stats.waiting == streams:
                return
            await asyncio.sleep(0.2)

    async def _finish(self, index: int) -> None:
        """One that gets a slot early comes again, so that all can be open together."""
        while True:
            await self._read(index, TOKENS)
            if self._all_open.is_set():
                return

    async def _drop(self, index: int) -> None:
        async def read_on() -> None:
            while True:
                await self._read(index, LONGEST_REPLY)

        async with asyncio.TaskGroup() as group:
            reading = group.create_task(read_on())
            await self._all_open.wait()
            await asyncio.sleep(self._draw.uniform(0, LEAVING_SECONDS))
            await cancel(reading)

    async def _read(self, index: int, tokens: int) -> None:
        """Of a longer reply, only the beginning is known."""
        expected = self._expected[index % PROMPTS]
        text = ""
        async with aclosing(self._ways[index % 2](*request(index, tokens))) as chunks:
            async for chunk in chunks:
                if tokens == TOKENS or len(text) < len(expected):
                    text += chunk.text
                    _check(index, text[: len(expected)], expected[: len(text)])
        _check(index, text if tokens == TOKENS else text[: len(expected)], expected)


def _check(index: int, text: str, expected: str) -> None:
    if text != expected:
        raise SystemExit(f"Stream {index} gave {text!r}, not {expected!r}")


async def run(url: str, server: psutil.Process, streams: int, rounds: int) -> None:
    sizes = []
    aborted = 0
    async with Client(url, max_concurrency=streams + 1) as client, openai_stream(url) as openai:
        requests = [request(index, TOKENS) for index in range(PROMPTS)]
        expected = [each.text for each in await client.complete(*zip(*requests, strict=True))]
        for number in range(1, rounds + 1):
            began = time.monotonic()
            await Round(client, openai, expected, number).run(streams)
            seconds = time.monotonic() - began
            await asyncio.sleep(1)
            stats = await client.stats()
            if stats.kv_tokens_held or stats.running or stats.waiting:
                raise SystemExit(f"Work is left over: {stats}")
            if stats.finished.get("abort", 0) - aborted < LEAST_ABORTED * (streams // 3):
                raise SystemExit(f"Dropped streams were not aborted: {stats.finished}")
            aborted = stats.finished.get("abort", 0)
            sizes.append(memory(server))
            print(
                f"round {number}: the server counted {streams:,} streams open at once; "
                f"{seconds:.1f} s, then {sizes[-1] / 2**20:.0f} MiB",
                flush=True,
            )
    later_streams = rounds // 2 * streams
    growth = sizes[-1] - sizes[-1 - rounds // 2]
    print(f"Over the last {later_streams:,} streams: {growth / later_streams:+.0f} bytes a stream")
    if growth > max(STREAM_BYTES * later_streams, NOISE_BYTES):
        raise SystemExit("Memory keeps growing")
    print("No wrong or lost reply, no KV held, flat memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.streams < 1:
        parser.error("it takes a stream, and two rounds to compare")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hocket", "serve", write_host_model(folder)]
        # A larger pool would look like a leak, as its pages are touched one by one.
        flags = ["--load-format", "dummy", "--dtype", "float32", "--kv-cache-tokens", "32768"]
        with served([*command, *flags]) as server:
            make_room_for_sockets(arguments.streams)  # The server must raise its own limit.
            uvloop.run(run(server.url, server.process, arguments.streams, arguments.rounds))


if __name__ == "__main__":
    main()
