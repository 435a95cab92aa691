"""How any request arrives over HTTP: its key, its body's limits, and a client that leaves."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from hocket import wire
from hocket.actors.tasks import cancel
from hocket.api.body import decode
from hocket.api.errors import StalledError, TooLargeError
from hocket.api.routes import FORM_PATHS
from hocket.engine.context import RequestContext
from hocket.runtime.errors import InvalidRequestError
from hocket.serve.calls import ID_HEADER, Call
from hocket.serve.dialects import dialect_of
from hocket.serve.forms import MAX_FORM_BYTES, decode_form, is_form
from hocket.serve.keys import shown_keys
from hocket.serve.replies import Handler, Reply, answer
from hocket.serve.request_log import RequestLog

STALL_SECONDS = 15.0  # for which a client may keep the server waiting in mid-request
_SLOWEST_BYTES_A_SECOND = 500
_QUERY_PATHS = (wire.SLEEP_PATH, wire.WAKE_PATH)  # As at vLLM, they need no body.
_UPLOAD_PATHS = (wire.UPDATE_PATH, wire.LOAD_LORA_PATH)


@dataclass(frozen=True)
class HttpApp:
    handler: Handler
    admit: Callable[[Call, list[bytes]], None]  # given its keys, before its body is read
    log: RequestLog
    sends_id: bool = True  # Serve's proxy does that itself.

    def asgi(self, allowed_origins: Sequence[str] = ()) -> ASGIApp:
        """A bare router: `answer` writes every error, and error middleware slows each chunk."""
        cors = Middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "request-id", "retry-after"],
        )
        return Router([Route("/{path:path}", self)], middleware=[cors] if allowed_origins else [])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = Call.of(request)
        is_read = asyncio.Event()

        async def handle(call: Call, context: RequestContext) -> Reply:
            self.admit(call, shown_keys(request.headers))
            call.body = await _body(request, call)
            is_read.set()
            return await self.handler(call, context)

        async def until_disconnect() -> None:
            await is_read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass

        headers = [(ID_HEADER.encode(), call.id.encode())] if self.sends_id else []
        if id_header := dialect_of(call.path).id_header:
            headers.append((id_header, call.id.encode()))
        answering = asyncio.create_task(answer(handle, call, self.log, send, headers))
        leaving = asyncio.create_task(until_disconnect())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            await cancel(answering)
            await cancel(leaving)


async def _body(request: Request, call: Call) -> dict[str, Any]:
    if call.method != "POST":
        return dict(request.query_params)
    if call.path in _QUERY_PATHS:
        body = await _read(request, wire.MAX_BODY_BYTES)
        return (decode(body) if body else {}) | dict(request.query_params)
    if call.path in _UPLOAD_PATHS and request.headers.get("content-type") == wire.MSGPACK:
        return _decode_upload(await _read(request, wire.MAX_UPLOAD_BYTES + wire.MAX_BODY_BYTES))
    takes_forms = call.path in FORM_PATHS
    if takes_forms and is_form(request.headers):
        return await decode_form(request.headers, await _read(request, MAX_FORM_BYTES))
    if takes_forms and request.headers.get("content-type", "").startswith("audio/"):
        raise InvalidRequestError("file: send it as this field of a multipart form")
    return decode(await _read(request, wire.MAX_BODY_BYTES))


def _decode_upload(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.msgpack.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"expected a map in msgpack: {error}") from None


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
    if not body and _offers_upgrade_with_body(request.headers):
        raise InvalidRequestError(
            "Ray Serve's proxy drops the body of a request that offers HTTP/2; "
            "set the client to HTTP/1.1"
        )
    return bytes(body)


def _offers_upgrade_with_body(headers: Headers) -> bool:
    """Never on a replica's own port, where `DecliningProtocol` has removed the offer."""
    connection = ",".join(headers.getlist("connection")).lower()
    offers = bool(headers.get("upgrade")) and "upgrade" in connection
    return offers and ("transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0)
