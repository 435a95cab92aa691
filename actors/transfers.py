"""A shard's links to other replicas, and the transfers that run beside its steps."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from hocket.actors.tasks import cancel, off_loop
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import Moved, Transfer

if TYPE_CHECKING:
    from hocket.runtime.cache.transfer import Link
    from hocket.runtime.execution.runner import Runner

logger = logging.getLogger(__name__)


class Transfers:
    """Every transfer is answered with one `Moved`. One that fails spends its link, and no more."""

    def __init__(self, timeout: float, model: str = "") -> None:
        """`timeout` is for each piece. A first piece may wait for a peer's other transfers."""
        self._timeout = timeout
        self._log = ModelLog(logger, model)
        self.links: dict[int, Link] = {}
        self._turns: dict[int, asyncio.Lock] = {}  # of the links that still work
        self._closing: dict[int, asyncio.Task[None]] = {}  # of those that failed
        self._dropped: set[int] = set()
        self._tasks: dict[asyncio.Task[bool], int] = {}

    def start(self, runner: "Runner", transfer: Transfer, send: Callable[[Moved], None]) -> None:
        def ended(task: asyncio.Task[bool]) -> None:
            del self._tasks[task]
            send(Moved(transfer.number, not task.cancelled() and task.result()))

        task = asyncio.create_task(self._move(runner, transfer))
        self._tasks[task] = transfer.link
        task.add_done_callback(ended)

    async def add(self, number: int, link: "Link") -> None:
        self.links[number] = link
        self._turns[number] = asyncio.Lock()
        if number in self._dropped:  # It was given up while it was being made.
            await self.drop(number)

    async def drop(self, number: int) -> None:
        self._dropped.add(number)
        self._turns.pop(number, None)
        link = self.links.pop(number, None)
        moving = [task for task, over in self._tasks.items() if over == number]
        await asyncio.gather(*map(cancel, moving))
        if link:
            await (self._closing.pop(number, None) or off_loop(link.close))

    async def _move(self, runner: "Runner", transfer: Transfer) -> bool:
        """Tasks start, and get the lock, in the order of their transfers."""
        number = transfer.link
        if number not in self._turns:
            return False
        async with self._turns[number]:
            if number not in self._turns:
                return False
            link = self.links[number]
            try:
                await self._move_blocks(runner, link, transfer)
            except Exception as error:
                self._log.warning("A KV transfer failed: %r", error)
                # Closing it ends a kernel that still waits here, and tells the other end.
                if self._turns.pop(number, None):
                    self._closing[number] = asyncio.create_task(off_loop(link.close))
                return False
        return True

    async def _move_blocks(self, runner: "Runner", link: "Link", transfer: Transfer) -> None:
        clock = asyncio.get_running_loop().time
        async with asyncio.timeout(self._timeout) as limit:
            await runner.transfer(link, transfer, lambda: limit.reschedule(clock() + self._timeout))
