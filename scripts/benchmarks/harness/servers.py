"""Servers that take turns. All stay up, the idle ones paused. One that fails drops out."""

import shlex
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import aiohttp
import uvloop

from benchmarks.harness.launches import CORES, Launch
from benchmarks.harness.tables import note, survived
from benchmarks.harness.turns import take_turns
from hocket.bench.measure import Encode, Generate, Measurement, measure, warm_up
from hocket.bench.server import Server, served
from hocket.bench.workloads import Workload

T = TypeVar("T")


class Servers(ExitStack):
    """They end as its block does."""

    def __init__(self) -> None:
        super().__init__()
        self.up: dict[str, Server] = {}

    def start(self, name: str, launch: Launch) -> None:
        note(f"Starting {name}: {shlex.join(launch.command)}")
        with survived(f"starting {name}"):
            server = self.enter_context(served(*launch))
            self.callback(server.resume)
            server.pause()
            self.up[name] = server

    def start_together(self, launches: Mapping[str, Launch]) -> None:
        """For servers whose starts are not timed."""
        with ThreadPoolExecutor(len(CORES)) as pool:
            list(pool.map(self.start, launches, launches.values()))

    @contextmanager
    def resumed(self, name: str, what: str) -> Iterator[Server]:
        """A failure in the block is survived, and told as that of `what`."""
        server = self.up[name]
        server.resume()
        try:
            with survived(f"{what}, {name}", server.log_tail):
                yield server
        finally:
            server.pause()

    def take_turns(
        self,
        title: str,
        names: Iterable[str],
        trial: Callable[[str, str, int], Awaitable[T]],
        count: int,
    ) -> dict[str, list[T]]:
        """`trial(name, url, seed)` of each server that got through every turn."""
        up = [name for name in names if name in self.up]
        results: dict[str, list[T]] = {name: [] for name in up}

        async def attempt(name: str, seed: int) -> None:
            if (runs := results.pop(name, None)) is not None:
                with self.resumed(name, title) as server:
                    results[name] = [*runs, await trial(name, server.url, seed)]

        uvloop.run(take_turns({name: partial(attempt, name) for name in up}, count))
        return {name: results[name] for name in up if name in results}


async def warm_and_measure(
    generate: Generate, workload: Workload, vocab_size: int, seed: int, encode: Encode | None = None
) -> Measurement:
    """The warm-up also lets a resumed server catch up on its chores."""
    await warm_up(generate, workload, vocab_size)
    return await measure(generate, workload, workload.prompts(vocab_size, seed), encode)


def session(url: str) -> aiohttp.ClientSession:
    """A reply that is not a success raises, with its text."""

    async def check(response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")

    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=300),
        read_bufsize=1 << 20,  # An event may hold a whole prompt's logprobs.
        raise_for_status=check,
    )
