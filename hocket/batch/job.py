"""Feeds a file's rows to an engine, and writes each result as it finishes."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

from hocket.actors.tasks import together
from hocket.api.body import Fields, decode, with_numbers
from hocket.api.errors import TooLargeError
from hocket.api.service import Service
from hocket.batch.requests import RequestFile, Row
from hocket.batch.results import ResultFile
from hocket.engine import Engine
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.wire import MAX_BODY_BYTES

_READ_AT_ONCE = 64


async def run_rows(engine: Engine, requests: RequestFile, results: ResultFile) -> None:
    """If the engine gives up, the open rows are recorded as its failures and this raises."""
    service = Service(engine, patient=True)
    workers = 2 * engine.capacity
    queue: asyncio.Queue[Row | None] = asyncio.Queue(_READ_AT_ONCE)
    failures: list[EngineError] = []

    async def read(rows: Iterator[Row]) -> None:
        # On a thread, since the input may be on slow storage.
        while not failures and (
            some := await asyncio.to_thread(list, itertools.islice(rows, _READ_AT_ONCE))
        ):
            for row in some:
                await queue.put(row)
        for _ in range(workers):
            await queue.put(None)

    async def work() -> None:
        while row := await queue.get():
            if not failures:
                custom_id, outcome = await _answer(service, row, requests.repeats[row.number])
                results.write(row, custom_id, outcome)
                try:
                    engine.check()
                except EngineError as error:
                    failures.append(error)

    rows = (row for row in requests.rows() if not results.done[row.number])
    await together(read(rows), *(work() for _ in range(workers)))
    if failures:
        raise failures[0]


async def _answer(service: Service, row: Row, repeated: bool) -> tuple[object, Any]:
    """The row's `custom_id`, and its reply or its error."""
    custom_id = None
    try:
        if row.data is None:
            raise TooLargeError(f"a row may have at most {MAX_BODY_BYTES} characters")
        fields = Fields(decode(row.data))
        custom_id = fields.need("custom_id", str)
        if repeated:
            raise InvalidRequestError(f"custom_id: {custom_id!r} is used by an earlier row")
        if fields.take("method", str, "POST").upper() != "POST":
            raise InvalidRequestError("method: must be POST")
        url = fields.need("url", str)
        body = fields.need("body", dict)
        if body.get("stream"):
            raise InvalidRequestError("stream: a batch cannot stream")
        reply = await service.answer(url, with_numbers(body))
        return custom_id, {"text": reply} if isinstance(reply, str) else reply
    except (InvalidRequestError, EngineError) as error:
        return row.readable_id() if custom_id is None else custom_id, error
