"""Feeds a file's rows to a backend, and writes each result as it finishes."""

import asyncio
import itertools
import random
from collections.abc import Iterator
from typing import Any, Protocol

from hocket.actors.tasks import together
from hocket.api.body import Json
from hocket.api.service import Service
from hocket.batch.requests import RequestFile
from hocket.batch.results import ResultFile
from hocket.batch.rows import Row
from hocket.bulk import OPEN_PER_SEQUENCE
from hocket.collector import rare_collections
from hocket.engine import Engine
from hocket.runtime.errors import EngineError, InvalidRequestError

_READ_AT_ONCE = 64


class Backend(Protocol):
    """What answers the rows: the job's own engine, or a server."""

    capacity: int  # sequences at once

    async def answer(self, path: str, body: Json, row: int) -> Any:
        """The reply. Any error but `InvalidRequestError` and `EngineError` ends the job."""

    async def check(self) -> None:
        """Raises `EngineError` if no more rows can run."""


class EngineBackend:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._service = Service(engine, patient=True)
        self.capacity = engine.capacity

    async def answer(self, path: str, body: Json, row: int) -> Any:
        # Seeds drawn in order of arrival would come round again when the job resumes.
        job_seed = self._engine.config.seed
        seed = None if job_seed is None else random.Random(f"{job_seed} {row}").getrandbits(63)
        return await self._service.answer(path, body, seed=seed)

    async def check(self) -> None:
        self._engine.check()


async def run_rows(backend: Backend, requests: RequestFile, results: ResultFile) -> None:
    """If the backend gives up, the open rows are recorded as its failures and this raises."""
    workers = OPEN_PER_SEQUENCE * backend.capacity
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
                custom_id, body, outcome = await _answer(backend, row, requests.repeats[row.number])
                results.write(row, custom_id, body, outcome)
                if isinstance(outcome, EngineError) and not failures:
                    await check()

    async def check() -> None:
        try:
            await backend.check()
        except EngineError as error:
            failures.append(error)

    rows = (row for row in requests.rows() if not results.done[row.number])
    with rare_collections():
        await together(read(rows), *(work() for _ in range(workers)))
    if failures:
        raise failures[0]


async def _answer(backend: Backend, row: Row, repeated: bool) -> tuple[object, Json | None, Any]:
    """The row's `custom_id`, and its body and reply, or else None and its error."""
    custom_id = None
    try:
        custom_id, path, body = row.request()
        if repeated:
            raise InvalidRequestError(f"custom_id: {custom_id!r} is used by an earlier row")
        reply = await backend.answer(path, body, row.number)
        return custom_id, body, {"text": reply} if isinstance(reply, str) else reply
    except (InvalidRequestError, EngineError) as error:
        return row.readable_id() if custom_id is None else custom_id, None, error
