"""What `Engine` and `Client` do alike with many inputs: bounded work, errors in place, progress."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Sized
from contextlib import aclosing, contextmanager
from itertools import islice
from typing import Any, TypeVar

from hocket.runtime.errors import EngineError, InvalidRequestError, OverloadedError

S = TypeVar("S")
T = TypeVar("T")

# True draws a bar. A function is given the count that is done, and the total if that is known.
Progress = bool | Callable[[int, int | None], object]
OPEN_PER_SEQUENCE = 2  # Twice what can run keeps the scheduler's queue from running dry.
REQUEST_ERRORS = (InvalidRequestError, OverloadedError, EngineError)


async def as_finished(
    work: Callable[[S], Coroutine[Any, Any, T]],
    items: Iterable[S],
    at_once: int,
    field: str,
    return_exceptions: bool = False,
    progress: Progress = False,
) -> AsyncGenerator[tuple[int, Any], None]:
    """Each item's place and result. Items are read only as there is room for them."""
    waiting = enumerate(items)
    places: dict[asyncio.Task[T], int] = {}
    finished: asyncio.Queue[asyncio.Task[T]] = asyncio.Queue()

    def fill() -> None:
        for place, item in islice(waiting, at_once - len(places)):
            task = asyncio.create_task(work(item))
            task.add_done_callback(finished.put_nowait)
            places[task] = place

    with counting(progress, len(items) if isinstance(items, Sized) else None) as advance:
        try:
            fill()
            while places:
                task = await finished.get()
                place = places.pop(task)
                outcome = _outcome(task, f"{field}[{place}]", return_exceptions)
                advance(1)
                fill()
                yield place, outcome
        finally:
            for task in places:
                task.cancel()
            await asyncio.gather(*places, return_exceptions=True)


def _outcome(task: asyncio.Task[T], place: str, return_exceptions: bool) -> T | Exception:
    try:
        return task.result()
    except REQUEST_ERRORS as error:
        if return_exceptions:
            return error
        if isinstance(error, InvalidRequestError):
            raise type(error)(f"{error} (in {place})") from None
        raise


async def in_order(results: AsyncGenerator[tuple[int, T], None]) -> list[T]:
    async with aclosing(results):
        by_place = {place: result async for place, result in results}
    return [by_place[place] for place in range(len(by_place))]


@contextmanager
def counting(progress: Progress, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of items that have just been done."""
    done = 0
    with _shown(progress, total) as show:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            show(done, total)

        yield advance


@contextmanager
def _shown(progress: Progress, total: int | None) -> Iterator[Callable[[int, int | None], object]]:
    if not progress or callable(progress):
        yield progress or (lambda *_: None)
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="request") as bar:
        yield lambda done, _: bar.update(done - bar.n)
