"""Running things side by side so that no failure goes unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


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
