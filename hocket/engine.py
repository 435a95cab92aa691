"""`Engine`: a model that serves requests from this program."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

import msgspec

from hocket.actors.replica import Replica, start_replica
from hocket.actors.tasks import off_loop, together
from hocket.models.checkpoint import Checkpoint
from hocket.models.spec import read_spec
from hocket.outputs import Chunk, Result, ShardInfo, Stats
from hocket.params import SamplingParams
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.runtime.messages import Counters, CountersQuery, Report
from hocket.runtime.settings import Settings
from hocket.streams import Streams
from hocket.validation import Job, Prompt, Validator

logger = logging.getLogger(__name__)


class Engine:
    """Use it as `async with Engine(config) as engine`, on one event loop."""

    _validator: Validator
    _replica: Replica

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._streams = Streams(lambda command: None, None)
        self._streams.fail(EngineError("the engine is not started: use `async with Engine(...)`"))
        self._queries: deque[asyncio.Future[Counters | None]] = deque()
        self._life: asyncio.Task[None] | None = None
        self._ending = False

    async def __aenter__(self) -> Self:
        if self._life:
            raise EngineError("an Engine starts only once")
        started = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(started))
        try:
            await asyncio.wait([started, self._life], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.close()
            raise
        if not started.done():
            await self._life
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End open streams with `EngineError`, and give back every actor and device."""
        if self._life:
            if not self._ending:
                self._life.cancel()
            self._end(EngineError("the engine is closed"))
            await asyncio.wait([self._life])

    @property
    def settings(self) -> Settings:
        """What the running engine chose: `device`, `dtype`, `max_model_len` and more."""
        self._streams.check()
        return self._replica.settings

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Continue text or token ids. Closing the iterator aborts the request."""
        return self._stream(lambda limit: self._validator.completion(prompt, params, limit))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Answer a conversation through the model's chat template."""
        return self._stream(lambda limit: self._validator.chat(messages, params, limit))

    async def complete(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Result]:
        """A whole result for each prompt, in order. All are checked before any is run."""
        limit = self.settings.max_model_len
        if isinstance(prompts, str):
            raise InvalidRequestError("prompts: expected a list of prompts, not one string")
        prompts = list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequestError(f"params: {len(each)} given for {len(prompts)} prompts")
        jobs: deque[tuple[int, Job]] = deque()
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                jobs.append((index, await self._validator.completion(prompt, own, limit)))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{error} (in prompts[{index}])") from None
            await asyncio.sleep(0)  # Other callers' streams go on during a long list.
        results: dict[int, Result] = {}

        async def feed() -> None:
            while jobs:
                index, job = jobs.popleft()
                async with aclosing(self._streams.run(job)) as chunks:
                    results[index] = Result.of([chunk async for chunk in chunks])

        # Twice what can run keeps the scheduler's queue from running dry.
        await together(*(feed() for _ in range(min(len(jobs), 2 * self.config.max_num_seqs))))
        return [results[index] for index in range(len(prompts))]

    async def stats(self) -> Stats:
        self._streams.check()
        answer = asyncio.get_running_loop().create_future()
        self._queries.append(answer)
        self._replica.channel.send(CountersQuery())
        counters = await answer
        self._streams.check()
        seats = enumerate(self._replica.seats)
        shards = [ShardInfo("both", 0, rank, seat.pid) for rank, seat in seats]
        return Stats(**msgspec.structs.asdict(counters), shards=shards)

    async def _stream(self, check: Callable[[int], Awaitable[Job]]) -> AsyncGenerator[Chunk, None]:
        job = await check(self.settings.max_model_len)
        async with aclosing(self._streams.run(job)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _live(self, started: asyncio.Future[None]) -> None:
        """The one task that owns the actors, from their start to their end."""
        settings = await off_loop(self._read_checkpoint)
        try:
            async with start_replica(settings) as self._replica:
                self._streams = Streams(self._replica.channel.send, self._validator.tokenizer)
                started.set_result(None)
                try:
                    await self._replica.watch(self._deliver)
                except EngineError as failure:
                    logger.error("The engine failed: %s", failure, exc_info=failure.__cause__)
                    self._end(failure)
                finally:
                    self._end(EngineError("the engine is closed"))
        except (EngineError, ValueError):
            raise
        except Exception as error:
            raise EngineError(f"could not start {self.config.model}: {error!r}") from error

    def _read_checkpoint(self) -> Settings:
        """Everything that can be refused before an actor starts."""
        config = self.config
        logger.info("Reading %s", config.model)
        checkpoint = Checkpoint.open(config.model, config.revision)
        spec = read_spec(checkpoint)
        self._validator = Validator(checkpoint, spec.vocab_size, config.chat_template)
        tokenizer = self._validator.tokenizer
        return Settings.resolve(config, checkpoint, spec, tokenizer.size if tokenizer else None)

    def _deliver(self, report: Report) -> None:
        if isinstance(report, list):
            self._streams.deliver(report)
        elif not (answer := self._queries.popleft()).done():
            answer.set_result(report)

    def _end(self, failure: EngineError) -> None:
        self._ending = True
        self._streams.fail(failure)
        for answer in self._queries:
            if not answer.done():
                answer.set_result(None)
