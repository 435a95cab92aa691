"""Paired turns. A core's speed varies by the minute, so what is compared must run close together.

All servers stay up, the idle ones paused. One that fails is named, and the others go on.
"""

import secrets
import shlex
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from peers import Launch

from hocket.bench.server import Server, served

T = TypeVar("T")


class Failures:
    """What went wrong in a run. Each is told as it happens, and all again at the end."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @contextmanager
    def survived(self, what: str, server: Server | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).partition("\n")[0][:300]
            self._lines.append(f"FAILED: {what}: {type(error).__name__}: {reason}")
            note(f"FAILED: {what}: {error!s}")
            if server:
                note(f"Its log ends:\n{server.log_tail()[-3000:]}")

    def exit(self) -> None:
        print("", *self._lines, sep="\n")
        sys.exit(1 if self._lines else 0)


def unwind_on_sigterm() -> None:
    """Otherwise the paused servers would stay behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def note(text: str) -> None:
    sys.stderr.write(f"{text}\n")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(labels: Sequence[str], figures: Sequence[str]) -> None:
    print()
    print_row(*labels, *figures)
    print_row(*["---"] * len(labels), *["--:"] * len(figures))


def start_paused(name: str, launch: Launch, stack: ExitStack) -> Server:
    """It ends with `stack`."""
    note(f"Starting {name}: {shlex.join(launch.command)}")
    server = stack.enter_context(served(*launch))
    stack.callback(server.resume)
    server.pause()
    return server


@contextmanager
def resumed(server: Server) -> Iterator[None]:
    server.resume()
    try:
        yield
    finally:
        server.pause()


def take_turns(
    title: str,
    servers: dict[str, Server],
    trial: Callable[[str, int], T],
    count: int,
    failures: Failures,
) -> dict[str, list[T]]:
    """`trial(name, seed)` of each server that got through every turn.

    All have the same seed in a turn, and no turn has another's. Who goes first rotates.
    """
    results: dict[str, list[T]] = {name: [] for name in servers}
    order = list(servers)
    for turn in range(count):
        seed = secrets.randbits(32)
        for name in order:
            if len(results[name]) == turn:
                with failures.survived(f"{title}, {name}", servers[name]), resumed(servers[name]):
                    results[name].append(trial(name, seed))
        order = order[1:] + order[:1]
    return {name: runs for name, runs in results.items() if len(runs) == count}


def speed_ratio(our_seconds: Sequence[float], their_seconds: Sequence[float]) -> str:
    """The median of the turns' ratios, with their range. Above 1, ours is the faster."""
    ratios = [their / our for our, their in zip(our_seconds, their_seconds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
