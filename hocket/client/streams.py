"""A reply's chunks. A stream that is cut is sent again with its tokens so far, and goes on."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import cast

from hocket import wire
from hocket.actors.tasks import cancel
from hocket.client.connection import Connection, Request, back_off
from hocket.outputs import Chunk
from hocket.runtime.errors import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    WeightsChangedError,
)


class ResumedStream:
    """A token depends only on logits, seed and position, so any replica can take it up.

    A request without a seed gets one from each replica, since any continues a sample as well.
    """

    def __init__(self, connection: Connection, request: Request) -> None:
        assert request.body is not None
        self._connection = connection
        self._body = dict(request.body)
        self._request = replace(request, body=self._body)
        self._generated: list[list[int] | None] = [[] for _ in range(self._body.get("n", 1))]
        self._fingerprint: str | None = None
        self._version = 0  # of the fingerprint, on the server of the current attempt
        self._checksum: int | None = None
        self._has_given = False
        self._was_accepted = False  # by the server, in the current attempt
        self._cuts = 0  # since the last chunk
        self._deadline: float | None = None  # for a server to accept it again

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        connection = self._connection
        async with connection.places(len(self._generated)):
            while True:
                self._was_accepted = False
                self._version = 0
                try:
                    async with (
                        connection.streamed(self._next_request()) as content,
                        aclosing(connection.chunks(content)) as chunks,
                    ):
                        self._was_accepted = True
                        self._deadline = None
                        async for chunk in chunks:
                            self._remember(chunk)
                            yield chunk
                    return
                except (InvalidRequestError, WeightsChangedError) as error:
                    if self._was_accepted or not self._has_given:
                        raise
                    kind = type(error) if isinstance(error, EngineError) else EngineError
                    raise kind(f"the stream was cut, and cannot go on: {error}") from None
                except (EngineError, OverloadedError) as error:
                    if all(tokens is None for tokens in self._generated):
                        return
                    if not self._may_go_on(error):
                        raise
                await back_off(self._cuts)

    def _next_request(self) -> Request:
        if not self._fingerprint:
            return self._request
        return replace(
            self._request,
            body=self._body | {"generated": self._generated, "prompt_checksum": self._checksum},
            headers={**self._request.headers, wire.FINGERPRINT_HEADER: self._fingerprint},
            patient=True,
        )

    def _remember(self, chunk: Chunk) -> None:
        self._has_given = True
        self._cuts = 0
        if self._checksum is None and chunk.prompt_token_ids is not None:
            self._checksum = wire.prompt_checksum(chunk.prompt_token_ids)
        # An update may keep the stream, and its choices then name the new weights one by one.
        if chunk.fingerprint and chunk.weights_version >= self._version:
            self._fingerprint = chunk.fingerprint
            self._version = chunk.weights_version
        if chunk.finish_reason:
            self._generated[chunk.index] = None
        else:
            cast(list[int], self._generated[chunk.index]).extend(chunk.token_ids)

    def _may_go_on(self, error: Exception) -> bool:
        """An older server sends no fingerprint."""
        connection = self._connection
        if not connection.may_pass(error):
            return False
        self._cuts += self._was_accepted
        if self._cuts > connection.max_retries:
            return False
        if not self._has_given:
            return self._was_accepted  # Any other has had its retries.
        self._deadline = self._deadline or time.monotonic() + connection.resume_timeout
        return bool(self._fingerprint) and time.monotonic() < self._deadline


async def all_chunks(connection: Connection, request: Request) -> list[Chunk]:
    """Its caller sees none before the last, so a reply that fails part of the way begins again."""
    cuts = 0
    async with connection.places(1):
        while True:
            content = None
            try:
                async with connection.streamed(request) as content:
                    return [chunk async for chunk in connection.chunks(content)]
            except (EngineError, OverloadedError) as error:
                cuts += 1
                # One that the server did not accept has had its retries.
                if (
                    content is None
                    or not connection.may_pass(error)
                    or cuts > connection.max_retries
                ):
                    raise
            await back_off(cuts)


async def read_ahead(stream: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
    """Reads on while its caller does not, so that an unread stream ends, and frees its place."""
    unread: dict[tuple[int, int], Chunk] = {}  # by choice and version
    changed = asyncio.Event()

    async def read() -> None:
        async with aclosing(stream):
            async for chunk in stream:
                key = chunk.index, chunk.weights_version
                if unread.setdefault(key, chunk) is not chunk:
                    unread[key].extend(chunk)
                changed.set()

    reading = asyncio.create_task(read())
    reading.add_done_callback(lambda _: changed.set())
    try:
        while unread or not reading.done():
            if unread:
                yield unread.pop(next(iter(unread)))
            else:
                changed.clear()
                await changed.wait()
        reading.result()
    finally:
        await cancel(reading)
