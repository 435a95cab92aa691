"""Runs prompts through each of the engine's paths: whole, cached, chunked, split and long."""

import itertools
import random
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import msgspec

from hocket.engine import Engine
from hocket.outputs import Result
from hocket.params import SamplingParams
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.messages import Sampling

Start = Callable[[EngineConfig], AbstractAsyncContextManager[Engine]]

_TEXT = (
    "The ferry leaves the north quay at seven, unless there is fog. It carries 12 cars, the post, "
    "and whoever has business on the mainland. In winter the crossing takes about forty minutes; "
    "in summer, when the river is low, the pilot goes round the sandbank and needs an hour. "
    "Tickets are sold on board. Most passengers buy coffee, read the newspaper, and complain that "
    "the bridge, which was promised in 1987, has still not been built."
)
_PROMPT_TOKENS = (5, 41, 70)
_REPLY_TOKENS = 12
# No graph has so many rows, and outside graphs a GPU attends to a long prompt with other kernels.
_LONG_PROMPT_TOKENS = 1100
_LONG_DEVICE = "cuda"
# Chunks end inside pages, and share steps with decoding rows.
_STEP_TOKENS = {"chunked": 24, "long": _LONG_PROMPT_TOKENS}
_ALTERNATIVES = 4
_SEQUENCES = 8  # Graphs are captured for every batch size up to this.


@dataclass(frozen=True)
class Trial:
    path: str
    graphs: bool
    dtype: str = ""
    results: list[Result] = field(default_factory=list)
    failure: str | None = None
    skipped: str | None = None


def check_settings(config: EngineConfig) -> None:
    if config.load_format == "dummy":
        raise ValueError("check needs real weights: transformers cannot load dummy ones")
    if config.double_sparsity:
        raise ValueError("check compares exact results, and double_sparsity is approximate")
    if config.engine == "vllm":
        raise ValueError('check tests Hocket\'s own engine, not engine="vllm"')


class Trials:
    """Each path gets an engine with the user's settings, but for those that force the path."""

    def __init__(self, config: EngineConfig, start: Start) -> None:
        self._config = config
        self._start = start
        self._device: str | None = None

    async def run(self) -> AsyncIterator[Trial]:
        """Eager steps come first, since graphs only replay them."""
        for graphs in (False, True):
            if graphs and (reason := self._why_no_graphs()):
                yield Trial("all", graphs, skipped=reason)
                break
            for path in ("whole", "chunked", "split"):
                for trial in await self._try(path, graphs):
                    yield trial
        if self._device == _LONG_DEVICE and not self._config.enforce_eager:
            for trial in await self._try("long", graphs=True):
                yield trial

    def _why_no_graphs(self) -> str | None:
        if self._device != "cuda" and self._config.stage_shards > 1:
            return "a CPU has no graphs with tensor or data parallelism"
        if self._config.executor == "local" and self._config.stage_shards > 1:
            return "the local executor's collectives cannot be captured"
        return "enforce_eager is set" if self._config.enforce_eager else None

    async def _try(self, path: str, graphs: bool) -> list[Trial]:
        config = msgspec.structs.replace(
            self._config,
            enforce_eager=not graphs,
            logprobs_mode="raw_logprobs",
            max_num_batched_tokens=_STEP_TOKENS.get(path, 2 * sum(_PROMPT_TOKENS)),
            max_num_seqs=min(self._config.max_num_seqs, _SEQUENCES),
            micro_batching="on" if path == "split" else "off",
        )
        try:
            async with self._start(config) as engine:
                self._device = engine.info.device
                trials = [await self._answer(engine, path, graphs)]
                if path == "whole":
                    trials.append(await self._answer(engine, "cached", graphs))
                return trials
        except EngineError as error:
            if self._device is None:
                raise  # The model does not start at all.
            return [Trial(path, graphs, failure=str(error))]

    async def _answer(self, engine: Engine, path: str, graphs: bool) -> Trial:
        if path == "cached" and not engine.config.enable_prefix_caching:
            return Trial(path, graphs, skipped="prefix caching is off")
        sizes = [_LONG_PROMPT_TOKENS] if path == "long" else _PROMPT_TOKENS
        context = max(sizes) + _REPLY_TOKENS
        if engine.info.max_model_len < context:
            if path == "long":
                return Trial(path, graphs, skipped=f"the context is under {context} tokens")
            raise ValueError(f"check needs a context of at least {context} tokens")
        prompts = await _write_prompts(engine, sizes)
        params = SamplingParams(
            max_tokens=_REPLY_TOKENS,
            temperature=0,
            repetition_penalty=1,
            ignore_eos=True,
            logprobs=_ALTERNATIVES,
            prompt_logprobs=None if path == "cached" else 0,  # Scored prompts skip the cache.
        )
        results = await engine.complete(prompts, params)
        job = await engine.validator.completion(prompts[0], params)
        tokenizer = engine.validator.tokenizer
        vocab_size = tokenizer.size if tokenizer else engine.info.vocab_size
        failure = None
        if not all(_is_greedy(result, job.sampling, vocab_size) for result in results):
            failure = "a greedy reply has a token that was not the likeliest"
        if path == "cached" and not any(r.usage and r.usage.cached_tokens for r in results):
            failure = "no prompt hit the prefix cache"
        if path == "split" and not (await engine.stats()).split_steps:
            failure = "no step was split"
        return Trial(path, graphs, engine.info.dtype, results, failure)


def _is_greedy(result: Result, sampling: Sampling, vocab_size: int) -> bool:
    """Tokens that the checkpoint biases, or that its tokenizer lacks, are left out of account."""
    biased = sampling.logit_bias.keys() | sampling.suppressed_first
    return not any(
        logprob > entry.logprob and token < vocab_size and not {token, entry.token_id} & biased
        for entry in result.logprobs or []
        for token, logprob in entry.top.items()
    )


async def _write_prompts(engine: Engine, sizes: Sequence[int]) -> list[list[int]]:
    """Real text where the model has a tokenizer. No prompt is the start of another."""
    tokenizer = engine.validator.tokenizer
    if tokenizer is None:
        draw = random.Random(0)
        return [draw.choices(range(engine.info.vocab_size), k=size) for size in sizes]
    sentences = _TEXT.split(". ")
    prompts = []
    for first, size in enumerate(sizes):
        ids = await tokenizer.encode(". ".join(sentences[first:]))
        prompts.append(list(itertools.islice(itertools.cycle(ids), size)))
    return prompts
