"""Running things side by side so that no failure goes unseen."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from hocket.runtime.errors import EngineError

S = TypeVar("S")
T = TypeVar("T")


def check_loop(own: asyncio.AbstractEventLoop, owner: str) -> None:
    """Nothing would ever wake a caller on another loop. One on no loop does not wait."""
    try:
        running = asyncio.get_running_loop()
    except RuntimeError:
        return
    if running is not own:
        raise EngineError(
            f"this {owner} works only on the event loop that opened it: use one `asyncio.run` for "
            "all its life, and `asyncio.run_coroutine_threadsafe` from other threads"
        )


async def together(*works: Coroutine[Any, Any, T]) -> list[T]:
    """Every result. The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def each(work: Callable[[S], Awaitable[T]], items: Sequence[S], at_once: int) -> list[T]:
    """`work` for every item, a bounded number at a time. Results keep the items' order."""
    waiting = enumerate(items)
    results = {}

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    await together(*(worker() for _ in range(min(at_once, len(items)))))
    return [results[index] for index in range(len(items))]


async def off_loop(work: Callable[..., T], *args: Any) -> T:
    """Run blocking work on a thread that then ends.

    A pooled thread would keep its OpenMP team, and OpenMP slows every team down once there are
    more of their threads than cores.
    """
    executor = ThreadPoolExecutor(1)
    future = executor.submit(work, *args)
    executor.shutdown(wait=False)
    return await asyncio.wrap_future(future)


async def cancel(task: asyncio.Task[Any]) -> None:
    """End a task that this code owns, and wait until it has ended."""
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def to_the_end(work: Awaitable[T]) -> T:
    """For work that must not be left half done: a cancellation takes effect only after it."""
    task = asyncio.ensure_future(work)
    interruption = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            interruption = error
    if interruption:
        raise interruption from task.exception()
    return task.result()
