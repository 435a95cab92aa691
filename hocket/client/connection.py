"""Sends a client's requests: how many at once, and which of them again."""

import asyncio
import math
import random
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import aiohttp

from hocket import wire
from hocket.actors.tasks import check_loop
from hocket.api.errors import from_status
from hocket.client.payloads import payload
from hocket.client.session import base_url, check_reply, open_session
from hocket.descriptors import make_room_for_sockets
from hocket.outputs import Chunk
from hocket.runtime.errors import EngineError, OverloadedError, RequestTimeoutError

_NOT_ACTED_ON = (408, 429)
_MAY_PASS = (502, 503)


@dataclass(frozen=True)
class Request:
    path: str
    body: Mapping[str, Any] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    repeatable: bool = True  # it changes nothing on the server
    patient: bool = False  # it waits for room in the server's queue


class Connection:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        max_retries: int,
        max_concurrency: int,
        resume_timeout: float,
    ) -> None:
        if max_concurrency < 1:
            raise ValueError("max_concurrency: must be 1 or more")
        self._url = base_url(url)
        self._api_key = api_key
        self.name = re.sub(r"//.*@", "//", self._url)  # for messages, so with no password
        self.timeout = timeout or math.inf
        self.max_retries = max_retries
        self.max_concurrency = max_concurrency
        self.resume_timeout = min(resume_timeout, self.timeout) if max_retries else 0
        self._session: aiohttp.ClientSession | None = None
        self._replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._was_reached = False
        self._away_since: float | None = None

    def open(self) -> None:
        timeout = None if self.timeout == math.inf else self.timeout
        make_room_for_sockets(self.max_concurrency)
        self._session = open_session(self._url, self._api_key, timeout)
        self._loop = asyncio.get_running_loop()
        self._places = asyncio.Semaphore(self.max_concurrency)
        self._turn = asyncio.Lock()

    async def close(self) -> None:
        session = self._session
        self._session = None
        for reply in list(self._replies):  # Closing the session wakes none of their readers.
            reply.close()
        if session:
            await session.close()

    @asynccontextmanager
    async def places(self, sequences: int) -> AsyncIterator[None]:
        """Of `max_concurrency`. A request with more sequences than that runs alone."""
        self._open_session()
        held = 0
        try:
            async with self._turn:  # Two that each held a part would wait for ever.
                while held < min(sequences, self.max_concurrency):
                    await self._places.acquire()
                    held += 1
            yield
        finally:
            for _ in range(held):
                self._places.release()

    async def fetch(self, request: Request) -> tuple[str, bytes]:
        """A whole reply's media type and content."""
        with self._translating_errors():
            reply, content = await self._send(request, whole=True)
            await check_reply(reply)
            return reply.content_type, content

    @asynccontextmanager
    async def streamed(self, request: Request) -> AsyncIterator[aiohttp.StreamReader]:
        with self._translating_errors():
            reply, _ = await self._send(request, whole=False)
            async with reply:
                await check_reply(reply)
                yield reply.content

    async def chunks(self, content: aiohttp.StreamReader) -> AsyncGenerator[Chunk, None]:
        """Of a reply that is `streamed`. If it was kept alive, a refusal comes inside it."""
        heard = time.monotonic()
        while True:
            size = int.from_bytes(await content.readexactly(4))
            match wire.FRAMES.decode(await content.readexactly(size)):
                case []:  # It only keeps the connection open.
                    if time.monotonic() - heard > self.timeout:
                        raise self._timed_out()
                case list() as chunks:
                    heard = time.monotonic()
                    for chunk in chunks:
                        yield chunk
                case wire.Failure(status, message, code):
                    raise from_status(status, message, code)
                case _:
                    await content.read()  # To its end, so that the connection is used again.
                    return

    def may_pass(self, error: Exception) -> bool:
        """Other errors are the request's own."""
        return type(error) in (EngineError, OverloadedError) and self._session is not None

    def _timed_out(self) -> RequestTimeoutError:
        return RequestTimeoutError(
            f"{self.name} did not answer within the client's timeout of {self.timeout:g} seconds"
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.SocketTimeoutError as error:
            raise self._timed_out() from error
        except (aiohttp.ClientError, asyncio.IncompleteReadError) as error:
            raise EngineError(f"the connection to {self.name} failed: {error}") from error

    def _open_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            raise EngineError("the client is not open: use `async with Client(...)`")
        check_loop(self._loop, "Client")
        return self._session

    async def _send(self, request: Request, whole: bool) -> tuple[aiohttp.ClientResponse, bytes]:
        """Waits that are the server's own, for room or for a new replica, use up no retry."""
        data = None if request.body is None else payload(request.body)
        patience = time.monotonic() + self.timeout
        retries = 0
        attempt = 0
        while True:
            is_last = retries >= self.max_retries
            try:
                reply = await self._attempt(request, data)
                self._replies.add(reply)
                waits = self._is_waited_out(request, reply, patience)
                if not waits and (is_last or not _is_retried(request, reply)):
                    return reply, await reply.read() if whole else b""
                reply.release()
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                waits = self._awaits_return()
                if not waits and (is_last or isinstance(error, TimeoutError)):
                    raise
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                self._was_reached = True
                waits = False
                if is_last or isinstance(error, TimeoutError) or not request.repeatable:
                    raise
            await back_off(attempt)
            attempt += 1
            retries += not waits

    async def _attempt(
        self, request: Request, data: Callable[[], Any] | None
    ) -> aiohttp.ClientResponse:
        return await self._open_session().request(
            "POST" if data else "GET",
            self._url + request.path,
            data=data() if data else None,
            headers=request.headers,
        )

    def _is_waited_out(
        self, request: Request, reply: aiohttp.ClientResponse, patience: float
    ) -> bool:
        if reply.status in _MAY_PASS and _is_from_proxy(reply):
            return request.repeatable and self._awaits_return()
        self._was_reached = True
        self._away_since = None
        return request.patient and reply.status == 429 and time.monotonic() < patience

    def _awaits_return(self) -> bool:
        """A server that was there is probably being replaced. One that never was is a mistake."""
        now = time.monotonic()
        self._away_since = self._away_since or now
        return self._was_reached and now < self._away_since + self.resume_timeout


def _is_retried(request: Request, reply: aiohttp.ClientResponse) -> bool:
    """Ray Serve's proxy answers 500 for a replica that has died."""
    may_pass = reply.status in _MAY_PASS or (reply.status == 500 and _is_from_proxy(reply))
    return reply.status in _NOT_ACTED_ON or (request.repeatable and may_pass)


def _is_from_proxy(reply: aiohttp.ClientResponse) -> bool:
    return reply.content_type != "application/json"


async def back_off(attempt: int) -> None:
    await asyncio.sleep(0.25 * 2 ** min(attempt, 4) * random.uniform(0.5, 1.5))
