"""Starting an engine's replica, and ending every request when that replica ends."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from hocket.actors.replica import Replica
from hocket.actors.sharded import start_sharded
from hocket.actors.tasks import off_loop
from hocket.actors.vllm import check_settings, start_vllm
from hocket.models.checkpoint import Checkpoint
from hocket.models.spec import ModelSpec, read_spec
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Counters, CountersQuery, Refusal, Report
from hocket.runtime.settings import Settings
from hocket.streams import Streams
from hocket.text.profile import Profile
from hocket.validation import Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    profile: Profile
    spec: ModelSpec | None  # None where vLLM reads the model
    cannot: dict[str, str]
    start: Callable[[], AbstractAsyncContextManager[Replica]]


def read_blueprint(config: EngineConfig) -> Blueprint:
    """Refuses all that can be refused before an actor starts. This blocks."""
    logger.info("Reading %s", config.model)
    checkpoint = Checkpoint.open(config.model, config.revision)
    if config.engine == "vllm":
        check_settings(config)
        cannot = dict.fromkeys(["embed", "update"], 'not supported with engine="vllm"')
        profile = Profile(checkpoint, config.chat_template)
        return Blueprint(checkpoint, profile, None, cannot, lambda: start_vllm(config))
    if config.trace:
        Path(config.trace).open("ab").close()  # A bad path must show now, not after the run.
    spec = read_spec(checkpoint)
    profile = Profile(checkpoint, config.chat_template)
    settings = Settings.resolve(
        config, checkpoint, spec, profile.tokenizer.size if profile.tokenizer else None
    )
    cannot = {"generate": "it has no output head, and can only embed"} if spec.headless else {}
    return Blueprint(checkpoint, profile, spec, cannot, lambda: start_sharded(settings))


class Running:
    """What an engine has while it runs."""

    def __init__(self, config: EngineConfig, blueprint: Blueprint, replica: Replica) -> None:
        self.blueprint, self.replica = blueprint, replica
        self.validator = Validator(blueprint.profile, replica.info, blueprint.cannot)
        self.streams = Streams(replica.channel.send, self.validator.tokenizer, config.max_open_seqs)
        self._queries: deque[asyncio.Future[Counters]] = deque()

    async def counters(self) -> Counters:
        """With no request open, the answer also means that no step is in flight."""
        self.streams.check()
        answer = asyncio.get_running_loop().create_future()
        self._queries.append(answer)
        self.replica.channel.send(CountersQuery())
        counters = await answer
        self.streams.check()
        return counters

    def deliver(self, report: Report) -> None:
        if isinstance(report, list):
            self.streams.deliver(report)
        elif isinstance(report, Refusal):
            self.streams.refuse(report)
        elif not (answer := self._queries.popleft()).done():
            answer.set_result(report)

    def end(self, failure: EngineError) -> None:
        self.streams.fail(failure)
        for answer in self._queries:
            if not answer.done():
                answer.set_result(Counters())


class Lifecycle:
    """One task owns the actors from their start to their end, whoever starts and closes it."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._task: asyncio.Task[None] | None = None
        self._running: Running | None = None
        self._ending = False

    @property
    def running(self) -> Running:
        if self._running is None:
            raise EngineError("the engine is not started: use `async with Engine(...)`")
        self._running.streams.check()
        return self._running

    async def start(self) -> None:
        if self._task:
            raise EngineError("an Engine starts only once")
        started = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._live(started))
        try:
            await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.close()
            raise
        if not started.done():
            await self._task

    async def close(self, reason: str = "the engine is closed") -> None:
        if self._running:
            self._running.end(EngineError(reason))
        if self._task:
            if not self._ending:  # A second cancellation would cut the clean-up short.
                self._ending = True
                self._task.cancel()
            await asyncio.wait([self._task])

    async def _live(self, started: asyncio.Future[None]) -> None:
        try:
            blueprint = await off_loop(read_blueprint, self._config)
            async with blueprint.start() as replica:
                running = self._running = Running(self._config, blueprint, replica)
                started.set_result(None)
                try:
                    await replica.watch(running.deliver)
                except EngineError as failure:
                    logger.error("The engine failed: %s", failure, exc_info=failure.__cause__)
                    running.end(failure)
                finally:
                    self._ending = True
                    running.end(EngineError("the engine is closed"))
        except (EngineError, ValueError):
            raise
        except Exception as error:
            raise EngineError(f"could not start {self._config.model}: {error!r}") from error
