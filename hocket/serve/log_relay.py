"""Takes a replica's log to the `hocket serve` that started it, or else into Serve's own."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from hocket.actors.channel import Address, Channel, ChannelClosedError, Listener
from hocket.actors.tasks import cancel

logger = logging.getLogger("hocket")

_CONNECT_SECONDS = 10
_Record = tuple[int, str, bool]  # its level, its text, and whether it outlasts a spinner


@dataclass(frozen=True)
class LogTarget:
    address: Address
    secret: bytes


@asynccontextmanager
async def receiving_log() -> AsyncIterator[LogTarget]:
    """What the replicas on this machine send to the target, one after another, is logged here."""
    secret = secrets.token_bytes(32)
    listener = Listener(secret)
    address = await listener.open("127.0.0.1")
    task = asyncio.create_task(_receive_all(listener))
    try:
        yield LogTarget(address, secret)
    finally:
        await cancel(task)
        listener.close()


async def _receive_all(listener: Listener) -> None:
    async with asyncio.TaskGroup() as replicas:
        while True:
            replicas.create_task(_receive(await listener.next_peer(_Record | None, "the replica")))


async def _receive(channel: Channel[_Record | None]) -> None:
    """A replica that ends in good order says so with None."""
    try:
        while record := await channel.receive():
            level, text, lasting = record
            logger.log(level, "%s", text, extra={"lasting": lasting})
    except ChannelClosedError:
        logger.error("The Serve replica's process has died, and its open requests are cut")
    finally:
        channel.close()


class _Sender(logging.Handler):
    def __init__(self, channel: Channel[None]) -> None:
        super().__init__()
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        channel.batch_sends()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="backslashreplace").decode()
        lasting = getattr(record, "lasting", False)
        self._loop.call_soon_threadsafe(self._channel.send, (record.levelno, text, lasting))


class _ToServe(logging.Handler):
    """Serve writes to standard error, and to the replica's file, as `logging_config` says."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("ray.serve").handle(record)


@asynccontextmanager
async def sending_log(level: int, target: LogTarget | None) -> AsyncIterator[None]:
    channel: Channel[None] | None = None
    if target:
        with suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                channel = await Channel.connect(target.address, target.secret, None, "the command")
    logger.setLevel(level)
    logger.handlers = [_Sender(channel) if channel else _ToServe()]
    logger.propagate = False
    try:
        yield
    finally:
        if channel:
            logger.handlers = [_ToServe()]
            asyncio.get_running_loop().call_soon(channel.send, None)  # After the last records.
            with suppress(ChannelClosedError, TimeoutError):
                await asyncio.wait_for(channel.receive(), 1)  # The command closes its end.
            channel.close()
