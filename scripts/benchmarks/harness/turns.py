"""Paired turns. A core's speed varies by the minute, so what is compared runs close together."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


async def take_turns(
    trials: Mapping[K, Callable[[int], Awaitable[T]]], count: int, repeatable: bool = False
) -> dict[K, list[T]]:
    """What each `trial(seed)` gives in each turn. Who goes first rotates.

    All have the same seed in a turn. No turn has another's, so its prompts are in no cache.
    `repeatable` seeds are the turns' numbers, for figures that depend on the tokens.
    """
    results: dict[K, list[T]] = {name: [] for name in trials}
    order = list(trials)
    for turn in range(count):
        seed = turn if repeatable else secrets.randbits(32)
        for name in order:
            results[name].append(await trials[name](seed))
        order = order[1:] + order[:1]
    return results


async def timed(work: Awaitable[T]) -> tuple[float, T]:
    """Its seconds, and its result."""
    began = time.perf_counter()
    result = await work
    return time.perf_counter() - began, result
