"""The copy actor: waits for each step's tokens to reach the host, and sends them on."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from hocket.runtime.messages import StepResult

if TYPE_CHECKING:
    from hocket.runtime.execution.launched import Launched


class Copier:
    """It polls only while a step is in flight; an idle engine sleeps on the empty queue."""

    def __init__(self) -> None:
        self._launched: asyncio.Queue[Launched] = asyncio.Queue()
        self.serving = False

    async def post(self, launched: "Launched") -> None:
        self._launched.put_nowait(launched)
        # Tokens that are ready leave before the next forward starts. Under the local executor
        # the scheduler and the caller share this loop, and each needs a turn or two.
        for _ in range(8):
            await asyncio.sleep(0)

    async def serve(self, send: Callable[[StepResult], None]) -> None:
        self.serving = True
        while True:
            launched = await self._launched.get()
            send(await launched.read())
