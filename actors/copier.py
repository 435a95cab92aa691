"""The copy actor: waits for each step's tokens to reach the host, and sends them on."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from hocket.runtime.messages import StepResult

if TYPE_CHECKING:
    from hocket.runtime.execution.launched import Launched


class Copier:
    """It polls only while a step is in flight; an idle engine sleeps on the empty queue."""

    def __init__(self, delivered: asyncio.Event | None = None) -> None:
        """An engine on this same event loop sets `delivered` when it has taken a step's tokens."""
        self._launched: asyncio.Queue[Launched] = asyncio.Queue()
        self._delivered = delivered
        self.serving = False

    async def post(self, launched: "Launched") -> None:
        """The next forward holds the event loop, so tokens that are ready leave before it."""
        self._launched.put_nowait(launched)
        await asyncio.sleep(0)  # `serve` was woken just above, so it runs first.
        if self._delivered:
            await self._delivered.wait()

    async def serve(self, send: Callable[[StepResult], None]) -> None:
        self.serving = True
        if self._delivered:
            self._delivered.set()
        while True:
            launched = await self._launched.get()
            send(await launched.read())
            if self._delivered:
                self._delivered.clear()
