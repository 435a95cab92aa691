"""vLLM as a replica. It takes the scheduler's messages, so everything above it is shared."""

import asyncio
import dataclasses
import logging
import math
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import numpy as np
import psutil

from hocket.actors.channel import Address, Channel, Listener
from hocket.actors.hosts.host import ShardLocation, load_host
from hocket.actors.names import ReplicaName
from hocket.actors.replica import Replica, serving
from hocket.actors.supervision.vllm_watch import VllmWatch
from hocket.actors.tasks import off_loop
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.log import ModelLog
from hocket.runtime.messages import (
    NOT_FINITE,
    Abort,
    Command,
    Counters,
    Logprob,
    Output,
    Ping,
    Prefilled,
    Refusal,
    Report,
    Request,
    Started,
)
from hocket.runtime.settings import EngineInfo

logger = logging.getLogger(__name__)

_GUESSED_PAGES = 1 << 14  # of its prefix cache, for routing
_SAME_SETTINGS = (
    *("model", "revision", "dtype", "load_format", "logprobs_mode", "tensor_parallel_size"),
    *("enable_prefix_caching", "enforce_eager", "gpu_memory_utilization"),
    *("pipeline_parallel_size", "kv_cache_dtype", "quantization"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("trust_remote_code", "hf_overrides", "tokenizer", "tokenizer_revision"),
)
_OWN_SETTINGS = (
    "double_sparsity",
    "enable_lora",
    "kv_cache_tokens",
    "lora_modules",
    "micro_batching_layers",
    "mm_processor_kwargs",
    "prefill_replicas",
    "speculative_model",
    "trace",
)
# vLLM's arguments that `vllm_args` may not set either, each with the reason.
_TAKEN_ARGUMENTS = {
    **{
        name: f"set Hocket's own {name}"
        for name in (
            *_SAME_SETTINGS,
            *("data_parallel_size", "generation_config", "model_impl", "seed"),
            *("override_generation_config", "served_model_name", "reasoning_parser"),
        )
    },
    "async_scheduling": "set Hocket's own overlap_scheduling",
    "disable_log_stats": "Hocket reads vLLM's steps itself",
    "distributed_executor_backend": "Hocket places vLLM's processes",
    "scheduling_policy": "requests have priorities",
    "skip_tokenizer_init": "grammars need the tokenizer",
    "structured_outputs_config": "Hocket's grammars are for the guidance backend",
}
# vLLM has more values for these than Hocket's settings take.
_WIDER_ARGUMENTS = {"kv_cache_dtype", "load_format", "quantization"}
_SAME_SAMPLING = (
    *("temperature", "top_k", "min_p", "min_tokens", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def check_settings(config: EngineConfig) -> None:
    if config.micro_batching == "on":
        raise ValueError('micro_batching="on" cannot be honoured with engine="vllm"')
    if config.quantization in ("int8", "int4"):
        raise ValueError(
            f'quantization="{config.quantization}" cannot be honoured with engine="vllm": '
            "give it a checkpoint that is quantised already"
        )
    if config.data_parallel_size > 1:
        raise ValueError('data_parallel_size cannot be honoured with engine="vllm": set replicas')
    for name in _OWN_SETTINGS:
        if getattr(config, name):
            raise ValueError(f'{name} cannot be honoured with engine="vllm"')
    free = _WIDER_ARGUMENTS - config.changed(_WIDER_ARGUMENTS).keys()
    for name in _passed_arguments(config):
        if name not in free and (reason := _TAKEN_ARGUMENTS.get(name)):
            raise ValueError(f"vllm_args cannot set {name}: {reason}")


def _passed_arguments(config: EngineConfig) -> dict[str, Any]:
    """A key may be spelled as its flag is."""
    given = config.vllm_args or {}
    return {name.lstrip("-").replace("-", "_"): value for name, value in given.items()}


@asynccontextmanager
async def start_vllm(
    config: EngineConfig, replica_sizes: tuple[int, ...], replica_id: int
) -> AsyncIterator[Replica]:
    secret = secrets.token_bytes(32)
    host = await load_host(config)
    name = ReplicaName(replica_id)
    log = ModelLog(logger, config.name)
    async with host.place(config, secret, replica_sizes, name) as placement:
        log.info("Starting vLLM")
        location = placement.locations[0]
        address, info, kv_tokens = await placement.scheduler.call("listen", config, location)
        log.info(
            "%s runs vLLM with a KV pool of %s tokens; "
            "max_model_len is %s, and %s sequences run at once",
            name,
            f"{kv_tokens:,}",
            f"{info.max_model_len:,}",
            f"{config.max_num_seqs:,}",
            extra={"lasting": True},
        )
        channel: Channel[Report] = await Channel.connect(address, secret, Report, "vLLM")
        async with serving(Replica(config, info, placement, channel, _GUESSED_PAGES)) as replica:
            yield replica


class VllmActor:
    """Its life is `listen`, `serve`, `close`."""

    _progress: VllmWatch

    def __init__(self, secret: bytes) -> None:
        self._listener = Listener(secret)
        self._counters = Counters()
        self._llm: Any = None
        self._steps = 0  # unlike the counters', also those that gave no token
        self._asking = False
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def listen(
        self, config: EngineConfig, location: ShardLocation
    ) -> tuple[Address, EngineInfo, int]:
        """Also returns the tokens that the KV pool holds."""
        # vLLM reports usage, and probes for its own address, unless it is told otherwise.
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
        for name, value in {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",
            "VLLM_LOGGING_LEVEL": "WARNING",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # This process has threads.
        }.items():
            os.environ.setdefault(name, value)
        if config.batch_invariant:
            if not location.device.startswith("cuda"):  # Only its GPU worker reads the variable.
                raise EngineError('batch_invariant with engine="vllm" needs a GPU')
            os.environ["VLLM_BATCH_INVARIANT"] = "1"
        others = set(psutil.Process().children())
        self._llm = await off_loop(self._load, config, location)
        started = set(psutil.Process().children()) - others
        device = location.device.partition(":")[0]
        self._progress = VllmWatch(started, device, config.stuck_timeout)
        model = self._llm.vllm_config.model_config
        cache = self._llm.vllm_config.cache_config
        self._counters.kv_tokens_total = (cache.num_gpu_blocks or 0) * cache.block_size
        info = EngineInfo(
            device=device,
            dtype=str(model.dtype).removeprefix("torch."),
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            hidden_size=model.get_hidden_size(),
            quantization=model.quantization,
        )
        return await self._listener.open(location.host), info, self._counters.kv_tokens_total

    def _load(self, config: EngineConfig, location: ShardLocation) -> Any:
        try:
            import vllm
        except ModuleNotFoundError as error:
            raise EngineError(f'engine="vllm" needs the extra `vllm` installed: {error}') from None
        from vllm.config import StructuredOutputsConfig
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.metrics.loggers import StatLoggerBase

        built_for = current_platform.device_type or "no device"
        if not location.device.startswith(built_for):
            raise EngineError(f"device: this vLLM runs on {built_for}, not on {location.device}")
        passed = _passed_arguments(config)
        known = {field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)}
        if unknown := sorted(passed.keys() - known):
            raise EngineError(f"vllm_args: vLLM has no engine argument {', '.join(unknown)}")
        actor = self
        counters = self._counters

        class Recorder(StatLoggerBase):
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            def log_engine_initialized(self) -> None:
                pass

            def record(
                self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any
            ) -> None:
                actor._steps += 1
                if scheduler_stats:
                    counters.waiting = scheduler_stats.num_waiting_reqs
                    held = scheduler_stats.kv_cache_usage * counters.kv_tokens_total
                    counters.kv_tokens_held = round(held)
                if iteration_stats:
                    counters.steps += 1
                    counters.preemptions += iteration_stats.num_preempted_reqs

        settings = {name: getattr(config, name) for name in _SAME_SETTINGS}
        settings["gpu_memory_utilization"] *= location.memory_share
        settings["model_impl"] = "vllm" if config.model_impl == "native" else config.model_impl
        settings["scheduling_policy"] = "priority"
        settings["structured_outputs_config"] = StructuredOutputsConfig(backend="guidance")
        if not config.overlap_scheduling:
            settings["async_scheduling"] = False
        if config.shards > 1:
            settings["distributed_executor_backend"] = "mp"
        given = {name: value for name, value in settings.items() if value is not None}
        arguments = vllm.AsyncEngineArgs(
            **given | passed, generation_config="vllm", disable_log_stats=True
        )
        return AsyncLLM.from_engine_args(arguments, stat_loggers=[Recorder])

    async def serve(self) -> None:
        """This ends only by raising."""
        engine = await self._listener.accept(Command, "the engine")
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._check_health())
                group.create_task(self._watch(engine))
                while True:
                    match await engine.receive():
                        case Request() as request:
                            self._tasks[request.id] = group.create_task(self._run(request, engine))
                        case Abort(request_id):
                            if task := self._tasks.pop(request_id, None):
                                task.cancel()
                        case Ping():
                            pass  # An answer would prove only that this actor is alive.
                        case _:
                            engine.send(self._count())
        except ExceptionGroup as failures:
            raise EngineError(f"vLLM failed: {failures.exceptions[0]!r}") from failures
        finally:
            engine.close()

    async def close(self) -> None:
        self._listener.close()
        llm = self._llm
        self._llm = None
        if llm:
            llm.shutdown()

    def _count(self) -> Counters:
        """vLLM reports only with a step's outputs, so its figures go stale when it falls idle."""
        counters = self._counters
        counters.waiting = min(counters.waiting, len(self._tasks))
        counters.running = len(self._tasks) - counters.waiting
        if not self._tasks:
            counters.kv_tokens_held = 0
        return counters

    async def _watch(self, engine: Channel[Command]) -> None:
        while True:
            awaited = bool(self._tasks) or self._asking
            if await off_loop(self._progress.advanced, self._steps, awaited):
                engine.send([])
            await asyncio.sleep(self._progress.interval)

    async def _check_health(self) -> None:
        """The question goes through vLLM's own loop, so a hang shows even with no request."""
        while True:
            await self._llm.check_health()
            self._asking = True
            await self._llm.is_sleeping()
            self._asking = False
            await asyncio.sleep(1)

    async def _run(self, request: Request, engine: Channel[Command]) -> None:
        from vllm.exceptions import VLLMClientError
        from vllm.v1.engine.exceptions import EngineGenerateError

        prompt = {"prompt_token_ids": request.prompt, "cache_salt": request.cache_salt}
        try:
            steps = self._llm.generate(
                prompt, _params(request), str(request.id), priority=request.priority
            )
            async with aclosing(steps):
                first = True
                queued = True
                async for step in steps:
                    if queued:
                        engine.send(_started(request, step))
                        queued = False
                    outputs = list(_outputs(request, step, first))
                    first = first and not outputs
                    if step.finished:
                        self._tasks.pop(request.id, None)
                    engine.send(outputs)
        except (VLLMClientError, ValueError) as error:
            engine.send(Refusal(request.id, f"vLLM refused the request: {error}", True))
        except EngineGenerateError as error:
            await self._llm.check_health()  # If all of vLLM has failed, the request may move on.
            engine.send(Refusal(request.id, f"vLLM failed the request: {error.__cause__!r}", False))
        except EngineError as error:
            engine.send(Refusal(request.id, str(error), False))
        finally:
            self._tasks.pop(request.id, None)


def _params(request: Request) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    asked = request.sampling
    bias = {token: amount for token, amount in asked.logit_bias.items() if amount > -math.inf}
    words = [[token] for token in asked.logit_bias.keys() - bias.keys()]
    words += map(list, asked.bad_words)
    allowed = np.unpackbits(np.frombuffer(asked.allowed, np.uint8), bitorder="little")
    return SamplingParams(
        **{name: getattr(asked, name) for name in _SAME_SAMPLING},
        top_p=max(asked.top_p, 1e-9),
        seed=asked.key[0] << 31 ^ asked.key[1],
        logit_bias=bias or None,
        allowed_token_ids=np.flatnonzero(allowed).tolist() or None,
        _bad_words_token_ids=words or None,  # what vLLM makes of `bad_words`, and then reads
        max_tokens=max(request.max_tokens, 1),  # vLLM cannot only score: its one token is dropped.
        prompt_logprobs=request.prompt_logprobs,
        stop_token_ids=sorted(asked.stop_ids),
        ignore_eos=not request.grammar,  # Where it counts, EOS is among the stop ids.
        structured_outputs=request.grammar and StructuredOutputsParams(grammar=request.grammar),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _started(request: Request, step: Any) -> Started:
    """vLLM tells only with a first output. Its core is on this node, and so on this clock."""
    scheduled_at = step.metrics.scheduled_ts if step.metrics else 0.0
    return Started([request.id], time.monotonic() - scheduled_at if scheduled_at else 0.0)


def _outputs(request: Request, step: Any, first: bool) -> Iterator[Output]:
    (new,) = step.outputs
    if new.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request with {new.finish_reason!r}")
    if step.metrics and step.metrics.is_corrupted:
        raise EngineError(NOT_FINITE)
    prefilled = None
    if first:
        scored = zip(request.prompt[1:], (step.prompt_logprobs or [None])[1:], strict=False)
        entries = [_scored(token, ranked, request.prompt_logprobs) for token, ranked in scored]
        prefilled = Prefilled(step.num_cached_tokens or 0, entries, [])
    if not request.max_tokens and step.finished:
        yield Output(request.id, None, None, "length", prefilled)
        return
    top = request.sampling.logprobs
    for index, token in enumerate(new.token_ids):
        logprob = None if top is None else _logprob(token, new.logprobs[index], top)
        reason = new.finish_reason if index == len(new.token_ids) - 1 else None
        yield Output(request.id, token, logprob, reason, None if index else prefilled)


def _scored(token: int, ranked: dict[int, Any], top: int | None) -> Logprob:
    entry = _logprob(token, ranked, top)
    entry.rank = ranked[token].rank
    return entry


def _logprob(token: int, ranked: dict[int, Any], top: int | None) -> Logprob:
    if math.isnan(ranked[token].logprob):
        raise EngineError(NOT_FINITE)
    best = sorted(ranked.items(), key=lambda item: -item[1].logprob)[:top]
    kept = {other: entry.logprob for other, entry in best if entry.logprob > float("-inf")}
    return Logprob(token, ranked[token].logprob, kept)
