"""Steps a coroutine by hand: inside a device's scope, or with no event loop at all."""

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def within(
    scope: Callable[[], AbstractContextManager[Any]], work: Coroutine[Any, Any, T]
) -> Generator[Any, None, T]:
    """Await `work` inside `scope`, leaving the scope whenever it suspends.

    The current stream and inference mode belong to the thread, which other tasks share.
    """
    thrown = None
    try:
        while True:
            with scope():
                try:
                    awaited = resume(work, thrown)
                except StopIteration as end:
                    return end.value
            thrown = yield from suspend(awaited)
    finally:
        with scope():
            work.close()


def resume(work: Coroutine[Any, Any, Any], thrown: BaseException | None) -> Any:
    return work.send(None) if thrown is None else work.throw(thrown)


def suspend(awaited: Any) -> Generator[Any, None, BaseException | None]:
    """Hand `awaited` to the event loop. Returns the exception that it throws in, if any."""
    try:
        yield awaited
    except GeneratorExit:
        raise
    except BaseException as error:
        return error
    return None


def run_now(work: Awaitable[T]) -> T:
    """Run work that never suspends, with no other task in between: as a graph capture needs."""
    steps = _awaited(work)
    try:
        steps.send(None)
    except StopIteration as end:
        return end.value
    steps.close()
    raise RuntimeError("a step waited on the host while its graph was being captured")


async def _awaited(work: Awaitable[T]) -> T:
    return await work
