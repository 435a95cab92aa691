"""Holds an async context open for callers that block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import uvloop

from hocket.runtime.errors import EngineError

S = TypeVar("S")
T = TypeVar("T")

_END = object()
_ABANDONED = object()


class Background(Generic[T]):
    """Enters `context` on a thread with its own event loop. `value` is what the context gave."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._closing: Future[None] = Future()
        entered: Future[T] = Future()
        self._thread = threading.Thread(
            target=uvloop.run, args=[self._run(context, entered)], name="hocket", daemon=True
        )
        self._thread.start()
        try:
            self.value = entered.result()
        except BaseException:
            self.close()
            raise

    def submit(self, work: Coroutine[Any, Any, S]) -> Future[S]:
        """From any other thread. Cancelling the future cancels the work."""
        try:
            self._check_caller()
        except EngineError:
            work.close()
            raise
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, S]) -> S:
        with self._attended(work) as future:
            return _result(future)

    def feed(
        self, work: Callable[[Iterator[Any]], Coroutine[Any, Any, S]], items: Iterator[Any]
    ) -> S:
        """`call`, for work that reads `items` off the loop. They are made on the caller's thread.

        torch's current device, stream and gradient mode all belong to a thread.
        """
        wanted: SimpleQueue[bool] = SimpleQueue()
        made: SimpleQueue[Any] = SimpleQueue()

        def relayed() -> Iterator[Any]:
            wanted.put(True)
            while (item := made.get()) is not _END:
                if item is _ABANDONED:
                    raise EngineError("the caller has left")
                yield item
                wanted.put(True)

        with self._attended(work(relayed())) as future:
            future.add_done_callback(lambda _: wanted.put(False))
            try:
                for item in items if wanted.get() else ():
                    made.put(item)
                    if not wanted.get():
                        break
                made.put(_END)
                return _result(future)
            finally:
                made.put(_ABANDONED)

    def close(self, timeout: float | None = None) -> None:
        """From any thread, any number of times. In a forked child it does nothing."""
        if self._thread.is_alive():
            self._closing.cancel()
            if threading.current_thread() is not self._thread:
                self._thread.join(timeout)

    @contextmanager
    def _attended(self, work: Coroutine[Any, Any, S]) -> Iterator[Future[S]]:
        """An interrupt cancels the work, and passes on once that has ended and can do no more."""
        tasks: list[Any] = []

        async def run() -> S:
            tasks.append(asyncio.current_task())
            return await work

        async def ended() -> None:
            await asyncio.gather(*tasks, return_exceptions=True)

        try:
            future = self.submit(run())
        except EngineError:
            work.close()
            raise
        try:
            yield future
        finally:
            if future.cancel():
                with suppress(EngineError):
                    _result(self.submit(ended()))

    def _check_caller(self) -> None:
        if self._closing.done():
            raise EngineError("the engine is closed")
        if not self._thread.is_alive():
            raise EngineError("the engine belongs to the process from which this one was forked")
        if threading.current_thread() is self._thread:
            raise EngineError("a callback cannot wait for the engine that called it")

    async def _run(self, context: AbstractAsyncContextManager[T], entered: Future[T]) -> None:
        self._loop = asyncio.get_running_loop()
        holding = asyncio.create_task(_hold(context, entered))
        asyncio.wrap_future(self._closing).add_done_callback(lambda _: holding.cancel())
        with suppress(asyncio.CancelledError):
            await holding


async def _hold(context: AbstractAsyncContextManager[T], entered: Future[T]) -> None:
    try:
        async with context as value:
            entered.set_result(value)
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
    except BaseException as error:
        if entered.done():
            raise
        entered.set_exception(error)


def _result(future: Future[S]) -> S:
    try:
        return future.result()
    except CancelledError:  # The loop has ended under it.
        raise EngineError("the engine is closed") from None
