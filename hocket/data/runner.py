"""Runs the rows of every open batch on one engine, and tells a row's failure from the engine's."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext

from hocket.bulk import OPEN_PER_SEQUENCE
from hocket.collector import rare_collections
from hocket.data.tasks import Request, Task
from hocket.data.values import Row, RowError
from hocket.engine import Engine
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, FatalRequestError, InvalidRequestError

_ATTEMPTS = 3  # With vLLM as the engine, a replica that dies takes its open streams with it.


class Runner:
    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._task = task
        self._places = asyncio.Semaphore(OPEN_PER_SEQUENCE * engine.capacity)
        # Batches enter in the order that they came, so they end in turn, and not all at once.
        self._entering = asyncio.Lock()

    async def run(self, requests: Sequence[Request | RowError]) -> list[Row | RowError]:
        """Raises `EngineError` if the engine gives up: a checkpoint would keep rows' errors."""
        answers = []
        try:
            async with asyncio.TaskGroup() as group, self._entering:
                for request in requests:
                    await self._places.acquire()
                    answers.append(group.create_task(self._answer(request)))
                    answers[-1].add_done_callback(lambda _: self._places.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [answer.result() for answer in answers]

    async def _answer(self, request: Request | RowError) -> Row | RowError:
        if isinstance(request, RowError):
            return request
        try:
            return await self._keep_trying(request)
        except (InvalidRequestError, FatalRequestError) as error:
            return RowError(str(error))

    async def _keep_trying(self, request: Request) -> Row:
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._task.run(self._engine, request)
            except FatalRequestError:
                raise
            except EngineError:
                self._engine.check()
        return await self._task.run(self._engine, request)


@asynccontextmanager
async def running(config: EngineConfig, task: Task, owns_process: bool) -> AsyncIterator[Runner]:
    async with Engine(config) as engine:
        await task.check(engine)
        with rare_collections() if owns_process else nullcontext():
            yield Runner(engine, task)
