"""Answers a call that a gateway has passed on, as ASGI messages for the gateway to send."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.types import Message

from hocket.actors.tasks import cancel
from hocket.serve.calls import Call
from hocket.serve.replies import Handler, answer
from hocket.serve.request_log import RequestLog

_BATCH_SECONDS = 0.02  # A message through Ray costs several times the engine's work on a token.


async def relay(
    handler: Handler, call: Call, log: RequestLog
) -> AsyncGenerator[list[Message], None]:
    """The first batch is empty, and says that the call has been taken."""
    messages: list[Message] = []
    changed = asyncio.Event()

    async def send(message: Message) -> None:
        if messages and "body" in messages[-1]:
            message["body"] = messages.pop()["body"] + message["body"]
        messages.append(message)
        changed.set()

    answering = asyncio.create_task(answer(handler, call, log, send))
    answering.add_done_callback(lambda _: changed.set())
    try:
        yield []
        while messages or not answering.done():
            await changed.wait()
            changed.clear()
            if batch := messages.copy():
                messages.clear()
                yield batch
                await asyncio.wait([answering], timeout=_BATCH_SECONDS)
    finally:
        await cancel(answering)
