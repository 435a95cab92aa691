"""Puts numbered calls in order. Ray does not order the calls to an async actor."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Mailbox:
    def __init__(self) -> None:
        self._next = 0
        self._early: dict[int, asyncio.Event] = {}

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        """Wait until every lower number has had its turn."""
        if number < self._next or number in self._early:
            raise ValueError(f"step {number} came twice")
        self._early[number] = asyncio.Event()
        try:
            if number > self._next:
                await self._early[number].wait()
            yield
        finally:
            del self._early[number]
            if number == self._next:
                self._next += 1
                if self._next in self._early:
                    self._early[self._next].set()
