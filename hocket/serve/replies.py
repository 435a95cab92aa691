"""Writes a handler's reply, whole, streamed or an error, and logs how the request ended."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Send

from hocket.actors.tasks import cancel
from hocket.api.errors import EXPECTED, describe
from hocket.engine.context import RequestContext
from hocket.runtime.errors import EngineError
from hocket.serve.calls import Call
from hocket.serve.dialects import Dialect, count_named_events, dialect_of
from hocket.serve.request_log import RequestLog

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0  # A stream is silent for twice this at most.
CLIENT_LEFT = 499

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass(frozen=True)
class Streamed:
    items: AsyncGenerator[Any, None]


@dataclass(frozen=True)
class Relayed:
    """Another replica's reply, as ASGI messages. From its first batch on, that replica logs it."""

    batches: AsyncGenerator[list[Message], None]
    will_stream: bool


Reply = Response | Streamed | Relayed
Handler = Callable[[Call, RequestContext], Awaitable[Reply]]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS.get(status), "application/json")


async def answer(
    handler: Handler,
    call: Call,
    log: RequestLog,
    send: Send,
    headers: Sequence[tuple[bytes, bytes]] = (),
) -> None:
    """It is cancelled if the client leaves. `headers` are added to any reply."""
    context = call.new_context()
    dialect = dialect_of(call.path)
    writer = _Writer(send, headers, dialect)
    status: int | None = CLIENT_LEFT
    code = None
    try:
        reply = await handler(call, context)
        if isinstance(reply, Relayed):
            async with aclosing(reply.batches) as batches:
                async with writer.keeping_alive(reply.will_stream):  # A replica may have to start.
                    await anext(batches)
                status = None
                await writer.relay(batches)
        elif isinstance(reply, Streamed):
            await writer.stream(reply)
            status = 200
            await writer.end(dialect.end)
        else:
            status = reply.status_code
            await writer.whole(reply)
    except ClientDisconnect:
        pass
    except Exception as error:
        status, described = _described(error, call)
        code = described["code"]
        await writer.fail(status, described)
    finally:
        if status:
            log.record(call, context, status, code)


def _described(error: Exception, call: Call) -> tuple[int, dict[str, Any]]:
    if isinstance(error, EXPECTED):
        return describe(error)
    logger.error("The request %r failed with %s", call.id, _without_messages(error))
    return 500, describe(EngineError("an internal error; the server's log has the cause"))[1]


def _without_messages(error: BaseException) -> str:
    """Its type and frames, and those of its causes. A message may quote the request."""
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    own = f"{type(error).__name__} at\n" + "".join(traceback.format_tb(error.__traceback__))
    return own + "".join(f"caused by {_without_messages(cause)}" for cause in causes if cause)


class _Writer:
    def __init__(
        self, send: Send, headers: Sequence[tuple[bytes, bytes]], dialect: Dialect
    ) -> None:
        self._send = send
        self._dialect = dialect
        self._headers = headers
        self._has_started = False
        self._is_stream = False
        self._items_sent = 0
        self._is_silent = True

    async def whole(self, response: Response) -> None:
        await self._start(response.status_code, response.raw_headers)
        await self.end(bytes(response.body))

    async def stream(self, reply: Streamed) -> None:
        """The status waits for the first item, so that a refusal still gets its own."""
        async with self.keeping_alive(True), aclosing(reply.items) as items:
            async for item in items:
                await self._write(self._dialect.item(item))
                self._items_sent += 1
        if not self._has_started:
            await self._write(b"")

    async def relay(self, batches: AsyncIterator[list[Message]]) -> None:
        late_status = 200  # of a reply whose stream was begun here while it waited
        async for batch in batches:
            for message in batch:
                if "status" in message and self._has_started:
                    late_status = message["status"]
                elif "status" in message:
                    await self._start(message["status"], message["headers"])
                elif late_status != 200:
                    await self.fail(late_status, msgspec.json.decode(message["body"])["error"])
                else:
                    await self._send(message)
                    self._items_sent += count_named_events(message["body"])

    @asynccontextmanager
    async def keeping_alive(self, will_stream: bool) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_alive()) if will_stream else None
        try:
            yield
        finally:
            if task:
                await cancel(task)

    async def fail(self, status: int, error: dict[str, Any]) -> None:
        if not self._has_started:
            await self.whole(json_response(self._dialect.error_body(status, error), status))
        elif self._is_stream:
            await self.end(self._dialect.failure(status, error, self._items_sent))

    async def end(self, last: bytes) -> None:
        await self._send({"type": "http.response.body", "body": last, "more_body": False})

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_started = True
        self._is_stream = dict(headers).get(b"content-type") == self._dialect.media_type
        all_headers = [*headers, *self._headers]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def _write(self, data: bytes) -> None:
        self._is_silent = False
        if not self._has_started:
            await self._start(200, [(b"content-type", self._dialect.media_type), *_STREAM_HEADERS])
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _keep_alive(self) -> None:
        """Proxies close a connection that is silent, as a queued request's would be."""
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent:
                await self._write(self._dialect.keep_alive)
