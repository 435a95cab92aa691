"""How any route meets HTTP: keys, the body's limit, errors, streams and clients that leave."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hocket import wire
from hocket.actors.tasks import cancel
from hocket.api.body import decode
from hocket.api.errors import EXPECTED, StalledError, TooLargeError, describe
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.serve.forms import MAX_FORM_BYTES, decode_form, is_form

logger = logging.getLogger("ray.serve")

STALL_SECONDS = 15.0  # for which a client may keep the server waiting in mid-request
_SLOWEST_BYTES_A_SECOND = 500

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


@dataclass(frozen=True)
class Framing:
    media_type: bytes
    item: Callable[[Any], bytes]
    failure: Callable[[int, dict[str, Any]], bytes]
    end: bytes


def _event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


EVENTS = Framing(
    b"text/event-stream", _event, lambda _, e: _event({"error": e}), b"data: [DONE]\n\n"
)
FRAMES = Framing(
    b"application/vnd.msgpack",
    lambda chunk: wire.frame([chunk]),
    lambda status, error: wire.frame(wire.Failure(status, error["message"])),
    wire.frame(wire.End()),
)


@dataclass(frozen=True)
class Streamed:
    items: AsyncGenerator[Any, None]
    framing: Framing


Handler = Callable[[Request, dict[str, Any]], Awaitable[Response | Streamed]]


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS.get(status), "application/json")


def _described(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, EXPECTED):
        return describe(error)
    logger.error("A request failed", exc_info=error)
    return 500, describe(EngineError("an internal error; the server's log has the cause"))[1]


@dataclass(frozen=True)
class RouteApp:
    """An ASGI application for one route."""

    handler: Handler
    authorise: Callable[[str], None]
    takes_forms: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self.authorise(request.headers.get("authorization", ""))
            body = await self._body(request) if request.method == "POST" else {}
        except ClientDisconnect:
            return
        except EXPECTED as error:
            await self._refuse(error, request, send)
            return
        answering = asyncio.create_task(self._answer(request, body, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            await cancel(answering)
            await cancel(leaving)

    async def _body(self, request: Request) -> dict[str, Any]:
        if self.takes_forms and is_form(request.headers):
            return await decode_form(request.headers, await _read(request, MAX_FORM_BYTES))
        if self.takes_forms and request.headers.get("content-type", "").startswith("audio/"):
            raise InvalidRequestError("file: send it as this field of a multipart form")
        return decode(await _read(request, wire.MAX_BODY_BYTES))

    async def _answer(self, request: Request, body: dict[str, Any], send: Send) -> None:
        try:
            reply = await self.handler(request, body)
            if isinstance(reply, Streamed):
                await _stream(reply, send)
            else:
                await reply(request.scope, request.receive, send)
        except Exception as error:
            await self._refuse(error, request, send)

    async def _refuse(self, error: Exception, request: Request, send: Send) -> None:
        status, described = _described(error)
        await json_response({"error": described}, status)(request.scope, request.receive, send)


async def _read(request: Request, most: int) -> bytes:
    too_large = TooLargeError(f"the body may have at most {most} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    clock = asyncio.get_running_loop().time
    deadline = clock() + STALL_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as limit:
            async for part in request.stream():
                body += part
                if len(body) > most:
                    raise too_large
                # Bytes earn time, so that a trickle cannot hold the connection for ever.
                earned = len(part) / _SLOWEST_BYTES_A_SECOND
                deadline = min(deadline + earned, clock() + STALL_SECONDS)
                limit.reschedule(deadline)
    except TimeoutError:
        raise StalledError(f"the body stalled after {len(body)} bytes") from None
    return bytes(body)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stream(reply: Streamed, send: Send) -> None:
    """The status waits for the first item, so that a refusal still gets its own."""
    framing = reply.framing
    body = {"type": "http.response.body", "more_body": True}
    async with aclosing(reply.items) as items:
        first = framing.item(await anext(items))
        headers = [(b"content-type", framing.media_type), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send(body | {"body": first})
        try:
            async for item in items:
                await send(body | {"body": framing.item(item)})
            last = framing.end
        except Exception as error:
            last = framing.failure(*_described(error))
    await send(body | {"body": last, "more_body": False})
