"""Holds an async context open for callers that block."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import uvloop

S = TypeVar("S")
T = TypeVar("T")


class Background(Generic[T]):
    """Enters `context` on a thread with its own event loop. `value` is what the context gave."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._closing: Future[None] = Future()
        entered: Future[T] = Future()
        self._thread = threading.Thread(
            target=uvloop.run, args=[self._hold(context, entered)], name="hocket-data", daemon=True
        )
        self._thread.start()
        self.value = entered.result()

    def submit(self, work: Coroutine[Any, Any, S]) -> Future[S]:
        """From any thread. Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self, timeout: float | None = None) -> None:
        self._closing.set_result(None)
        self._thread.join(timeout)

    async def _hold(self, context: AbstractAsyncContextManager[T], entered: Future[T]) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            async with context as value:
                entered.set_result(value)
                await asyncio.wrap_future(self._closing)
        except BaseException as error:
            if entered.done():
                raise
            entered.set_exception(error)
