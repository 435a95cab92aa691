"""`Engine`: a model that serves requests from this program."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import msgspec

from hocket.actors.supervision.history import Version
from hocket.actors.supervision.supervisor import Supervisor
from hocket.actors.tasks import together
from hocket.bulk import OPEN_PER_SEQUENCE, Progress, as_finished, in_order
from hocket.chat.parts import with_parsed, with_parts
from hocket.chat.tools import ChatArguments, read_options
from hocket.engine.context import RequestContext
from hocket.engine.jobs import Job, LoadedAdapter, accepted, check_each, check_size
from hocket.engine.lifecycle import Lifecycle, end_forked_child
from hocket.engine.pooling import relevances
from hocket.engine.sleep import Sleeper
from hocket.engine.streams import PauseMode
from hocket.engine.updates import Source, Updater
from hocket.engine.validation import Validator
from hocket.models.adapters.adapter import Adapter
from hocket.models.weights.checkpoint import Checkpoint
from hocket.outputs import Chunk, Result, ShardInfo, Stats, Transcription
from hocket.params import (
    AnyPrompt,
    ManyParams,
    Messages,
    SamplingParams,
    TranscriptionParams,
    check_transcription,
    pair_up,
)
from hocket.prompts import AudioFile, Prompt, read_audio
from hocket.runtime.config import EngineConfig, Role
from hocket.runtime.errors import EngineError, InvalidRequestError
from hocket.runtime.messages import Counters
from hocket.runtime.settings import EngineInfo


class Engine:
    """Use it as `async with Engine(config) as engine`, on one event loop."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._lifecycle = Lifecycle(config)
        self._updater = Updater(self._lifecycle)
        self._sleeper = Sleeper(self._lifecycle, self._updater.one_at_a_time)

    async def __aenter__(self) -> Self:
        await self._lifecycle.start()
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._lifecycle.inherited:
            end_forked_child(error)
        await self.close()

    async def close(self) -> None:
        """End open streams with `EngineError`, and give back every actor and device."""
        await self._lifecycle.close()

    @property
    def info(self) -> EngineInfo:
        return self._lifecycle.running.info

    @property
    def weights(self) -> Version:
        """The weights that serve: their `number`, and the `fingerprint` of all their content."""
        return self._lifecycle.running.supervisor.history.current

    @property
    def fingerprint(self) -> str:
        """Of the weights that serve, and of the settings that change results."""
        return self._lifecycle.running.streams.fingerprint.current

    def fingerprint_of(self, lora: str | None) -> str:
        """That of a request for this adapter."""
        return self._lifecycle.running.streams.fingerprint.under([self.validator.adapter(lora)])

    @property
    def loras(self) -> dict[str, str]:
        """The adapters that a request may name, each with the digest of its content."""
        return self._lifecycle.running.adapters.digests

    @property
    def ready(self) -> bool:
        """Whether a replica can generate right now. If not, requests wait for one."""
        return self._lifecycle.running.supervisor.ready and not self.sleeping

    @property
    def sleeping(self) -> int:
        """The level, or 0. After level 2 it stays 2 until a whole update has come too."""
        return self._sleeper.level

    @property
    def missing_weights(self) -> list[str]:
        """The tensors that `sleep(2)` dropped, and no update has brought since."""
        return self._sleeper.missing

    def check(self) -> None:
        """Raises `EngineError` if the engine is closed, or has no replica and cannot start one."""
        if error := self._lifecycle.running.supervisor.router.unavailable:
            raise EngineError(*error.args)

    @property
    def capacity(self) -> int:
        """How many sequences can run at once."""
        running = self._lifecycle.running
        replicas = running.supervisor.managed.values()
        return sum(running.resolved.running_seqs[managed.role] for managed in replicas)

    @property
    def validator(self) -> Validator:
        """Makes the jobs that `run` takes."""
        return self._lifecycle.running.validator

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Continue text, token ids or embeddings. Closing the iterator aborts the request."""
        return with_parsed(self._stream(lambda: self.validator.completion(prompt, params)), params)

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **chat: Unpack[ChatArguments],
    ) -> AsyncGenerator[Chunk, None]:
        """Answer a conversation through the model's chat template."""
        stream = self._stream(lambda: self.validator.chat(messages, params, read_options(chat)))
        return with_parsed(stream, params)

    def check_decoding(self) -> None:
        """Raises `OverloadedError` if requests that wait for their media fill the queue."""
        if self._lifecycle.running.streams.decoding:
            self._check_room(1)

    def run(
        self, jobs: Sequence[Job], patient: bool = False, context: RequestContext | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Several checked requests as one stream. A `patient` caller limits its own queue."""
        streams = self._lifecycle.running.streams
        check_size(jobs)
        if not patient:
            self._check_room(sum(len(job.open_choices) for job in jobs))
        return streams.run(jobs, context or RequestContext())

    async def complete(
        self,
        prompts: Iterable[AnyPrompt],
        params: ManyParams = None,
        *,
        return_exceptions: bool = False,
        progress: Progress = False,
        **chat: Unpack[ChatArguments],
    ) -> list[Any]:
        """A `Result` for each prompt or conversation, in order.

        All are checked before any is run. With `return_exceptions`, a failed one's place holds its
        error.
        """
        pairs = list(pair_up(prompts, params))
        options = read_options(chat)
        validator = self.validator.for_one_call()
        context = RequestContext()
        checks = (validator.prompt(prompt, own, options) for prompt, own in pairs)
        jobs = await check_each("prompts", checks, return_exceptions)

        async def run(place: int) -> Result:
            return await self._result(accepted(jobs[place]), pairs[place][1], context)

        places = range(len(pairs))
        return await in_order(
            as_finished(run, places, self._at_once, "prompts", return_exceptions, progress)
        )

    def as_completed(
        self,
        prompts: Iterable[AnyPrompt],
        params: ManyParams = None,
        *,
        return_exceptions: bool = False,
        progress: Progress = False,
        **chat: Unpack[ChatArguments],
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Each prompt's place and `Result`, as it finishes. Prompts are read as there is room."""
        options = read_options(chat)
        validator = self.validator.for_one_call()
        context = RequestContext()

        async def run(pair: tuple[Any, Any]) -> Result:
            prompt, own = pair
            job = await validator.prompt(prompt, own, options)
            return await self._result(job, own, context)

        pairs = pair_up(prompts, params)
        return as_finished(run, pairs, self._at_once, "prompts", return_exceptions, progress)

    async def embed(
        self,
        inputs: Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
        return_exceptions: bool = False,
        progress: Progress = False,
    ) -> list[Any]:
        """A vector of length 1 for each input, in order."""
        if isinstance(inputs, str):
            inputs = [inputs]
        adapter = self.validator.adapter(lora)
        embedding = self.validator.vectors.embedding
        checks = (embedding(each, None, prompt_name, truncate_prompt_tokens) for each in inputs)
        jobs = await check_each("inputs", checks, return_exceptions)
        return await self._vectors(jobs, adapter, return_exceptions, progress)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
    ) -> list[float]:
        """Each document's relevance to the query, in order."""
        adapter = self.validator.adapter(lora)
        texts = [documents] if isinstance(documents, str) else list(documents)
        jobs = await self.validator.vectors.ranking(query, texts, truncate_prompt_tokens)
        return relevances(await self._vectors(jobs, adapter), len(texts))

    async def transcribe(
        self, audio: AudioFile, params: TranscriptionParams | None = None
    ) -> Transcription:
        """Given a file's bytes, its `Path` or its URL."""
        stages = self.transcribing(await read_audio(audio), params, patient=True)
        return await Transcription.collect(stages)

    def transcribing(
        self,
        audio: bytes | str,
        params: TranscriptionParams | None,
        patient: bool = False,
        context: RequestContext | None = None,
    ) -> AsyncGenerator[Transcription, None]:
        """The transcription as it grows. One free place in the queue admits any file."""
        streams = self._lifecycle.running.streams
        params = check_transcription(params)
        transcriber = self.validator.transcriber(streams, context or RequestContext(), params.lora)
        check_room = None if patient else partial(self._check_room, 1)
        return transcriber.transcribe(audio, params, check_room)

    async def update_weights(
        self,
        source: Source,
        mode: PauseMode = "wait",
        *,
        revision: str | None = None,
        version: int | None = None,
        fingerprint: str | None = None,
    ) -> int:
        """Swap in a checkpoint's weights, or named tensors. Returns the version that now serves.

        Open requests first finish ("wait"), go on under the new weights ("keep"), or end with what
        they have ("abort"). With a `fingerprint`, a checkpoint that has another is refused.
        """
        async with self._sleeper.updating():
            return await self._updater.update(source, revision, version, fingerprint, mode)

    async def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        """Give the devices' memory back. Requests wait until `wake_up`; `mode` is for open ones.

        The KV is dropped. Level 1 moves the weights to host memory, or from a CPU to a file.
        Level 2 drops them too, and the engine serves again only after a whole update.
        """
        await self._sleeper.sleep(level, mode)

    async def wake_up(self) -> None:
        """With too little memory this raises `EngineError`, and may be called again."""
        await self._sleeper.wake_up()

    async def check_weights(
        self, source: Source, *, revision: str | None = None
    ) -> Checkpoint | None:
        """Raise what `update_weights` would refuse with, and change nothing.

        For a checkpoint, this returns its files as they were checked.
        """
        async with self._sleeper.updating():
            return await self._updater.check(source, revision)

    async def load_lora(
        self,
        name: str,
        source: Source | Adapter,
        *,
        config: Any = None,
        revision: str | None = None,
    ) -> None:
        """From a PEFT folder or hub id, or from named tensors and their `config`.

        It replaces an adapter of that name for new requests. Open ones finish on theirs.
        """
        async with self._sleeper.updating():  # It needs a replica, even if the last died asleep.
            await self._lifecycle.running.adapters.load(name, source, config, revision)

    async def read_lora(
        self, source: Source, *, config: Any = None, revision: str | None = None
    ) -> Adapter:
        """Read it once, for the `load_lora` of several engines. This changes nothing."""
        return await self._lifecycle.running.adapters.read(source, config, revision)

    async def unload_lora(self, name: str) -> None:
        """New requests can no longer name it. Open ones finish on it."""
        self._lifecycle.running.adapters.unload(name)

    async def add_replica(self, role: Role = "both") -> int:
        """Returns the new replica's id, once it serves."""
        if role not in self.config.roles:
            raise ValueError(f"role must be one of {list(self.config.roles)} in this engine")
        return await self._lifecycle.running.supervisor.add(role)

    async def remove_replica(self, replica_id: int) -> None:
        """It gets no new requests, and goes once its open ones have finished."""
        await self._lifecycle.running.supervisor.remove(replica_id)

    async def stats(self) -> Stats:
        supervisor = self._lifecycle.running.supervisor
        streams = self._lifecycle.running.streams
        router = supervisor.router
        await together(*(replica.counters() for replica in supervisor.replicas))
        counters = supervisor.retired + Counters(
            waiting=streams.held_back + streams.decoding + router.waiting,
            handoffs=router.handoffs,
            migrations=router.migrations,
        )
        for replica in supervisor.replicas:
            counters += replica.last_counters
        return msgspec.structs.replace(
            copy.deepcopy(streams.stats),
            **msgspec.structs.asdict(counters),
            capacity=self.capacity,
            weights_version=supervisor.history.current.number,
            sleeping=self.sleeping,
            shards=list(_shards(supervisor)),
        )

    def _check_room(self, sequences: int) -> None:
        places = self.capacity + self.config.max_waiting_seqs
        self._lifecycle.running.streams.check_room(sequences, places)

    @property
    def _at_once(self) -> int:
        return OPEN_PER_SEQUENCE * self.capacity

    async def _stream(self, check: Callable[[], Awaitable[Job]]) -> AsyncGenerator[Chunk, None]:
        job = await check()
        async with aclosing(with_parts(self.run([job]), job.form)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _result(
        self, job: Job, params: SamplingParams | None, context: RequestContext
    ) -> Result:
        stream = with_parts(self.run([job], True, context), job.form)
        return await Result.collect(with_parsed(stream, params))

    async def _vectors(
        self,
        jobs: Sequence[Job | InvalidRequestError],
        adapter: LoadedAdapter | None,
        return_exceptions: bool = False,
        progress: Progress = False,
    ) -> list[Any]:
        """All from one version of the weights."""
        streams = self._lifecycle.running.streams
        context = RequestContext()

        async def run(job: Job | InvalidRequestError) -> list[float] | None:
            stream = streams.run([replace(accepted(job), lora=adapter)], context, pinned=True)
            return (await Result.collect(stream)).embedding

        async with streams.pinned():
            return await in_order(
                as_finished(run, jobs, self._at_once, "inputs", return_exceptions, progress)
            )


def _shards(supervisor: Supervisor) -> Iterator[ShardInfo]:
    for managed in supervisor.managed.values():
        if managed.replica is None:
            continue
        placement = managed.replica.placement
        for rank, location in enumerate(placement.locations):
            yield ShardInfo(managed.role, managed.id, rank, location.pid, placement.scheduler_pid)
