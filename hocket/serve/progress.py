"""Brings the log of a replica's start to the `hocket serve` that waits for it."""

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


@dataclass(frozen=True)
class LogTarget:
    address: Address
    secret: bytes


@asynccontextmanager
async def receiving_log() -> AsyncIterator[LogTarget]:
    """What a replica on this machine sends to the target is logged here."""
    secret = secrets.token_bytes(32)
    listener = Listener(secret)
    address = await listener.open("127.0.0.1")
    task = asyncio.create_task(_relay(listener))
    try:
        yield LogTarget(address, secret)
    finally:
        await cancel(task)
        listener.close()


async def _relay(listener: Listener) -> None:
    channel = await listener.accept(tuple[int, str], "the replica")
    try:
        with suppress(ChannelClosedError):
            while True:
                level, message = await channel.receive()
                logger.log(level, "%s", message)
    finally:
        channel.close()


class _Sender(logging.Handler):
    def __init__(self, channel: Channel[None]) -> None:
        super().__init__()
        self._channel = channel
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._channel.send, (record.levelno, record.getMessage()))


@asynccontextmanager
async def sending_log(target: LogTarget | None) -> AsyncIterator[None]:
    """Only the first replica finds the command listening."""
    channel: Channel[None] | None = None
    if target:
        with suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                channel = await Channel.connect(target.address, target.secret, None, "the command")
    if channel is None:
        yield
        return
    sender = _Sender(channel)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(sender)
    try:
        yield
    finally:
        logger.removeHandler(sender)
        logger.setLevel(level)
        asyncio.get_running_loop().call_soon(channel.close)  # After the last records have left.
