"""A shard's links to other replicas, and the transfers that run beside its steps."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from hocket.actors.tasks import cancel, off_loop
from hocket.runtime.messages import Moved, Transfer

if TYPE_CHECKING:
    from hocket.runtime.comms.transfer import Link
    from hocket.runtime.execution.runner import Runner

logger = logging.getLogger(__name__)


class Transfers:
    """Every transfer is answered with one `Moved`. One that fails harms nothing else."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.links: dict[int, Link] = {}
        self._broken: set[int] = set()
        self._tasks: dict[asyncio.Task[None], int] = {}

    def start(self, runner: "Runner", transfer: Transfer, send: Callable[[Moved], None]) -> None:
        if transfer.link not in self.links or transfer.link in self._broken:
            send(Moved(transfer.number, False))
            return

        def ended(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            rest.close()
            if not task.cancelled() and task.exception():
                logger.warning("A KV transfer failed: %r", task.exception())
            send(Moved(transfer.number, not task.cancelled() and not task.exception()))

        try:
            rest = runner.start_transfer(self.links[transfer.link], transfer.pages)
        except RuntimeError as error:  # The two ends are out of step now, so the link is spent.
            logger.warning("A KV transfer could not start: %r", error)
            self._broken.add(transfer.link)
            send(Moved(transfer.number, False))
            return
        task = asyncio.create_task(self._finish(rest))
        self._tasks[task] = transfer.link
        task.add_done_callback(ended)

    async def add(self, number: int, link: "Link") -> None:
        self.links[number] = link
        if number in self._broken:  # It was given up while it was being made.
            await self.drop(number)

    async def drop(self, number: int) -> None:
        self._broken.add(number)
        link = self.links.pop(number, None)
        await asyncio.gather(
            *(cancel(t) for t, over in list(self._tasks.items()) if over == number)
        )
        if link:
            await off_loop(link.close)

    async def _finish(self, rest: Coroutine[Any, Any, None]) -> None:
        async with asyncio.timeout(self._timeout):
            await rest
