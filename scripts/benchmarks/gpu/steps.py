"""The speed of decode and prefill steps, and the card's idle time between them."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu.card import Card, Config, best_of_three, layer_shapes, one_stream
from benchmarks.harness.engines import decode_rate, greedy
from hocket import Engine
from hocket.actors.shard import Shard
from hocket.actors.tasks import together
from hocket.bench.workloads import Workload
from hocket.runtime.comms import collectives
from hocket.runtime.comms.events import StreamEvent
from hocket.runtime.comms.groups import Groups
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Step

# An all-reduce of 4,096 tokens of hidden size 8,192 over 8 H100s, as TokenWeave measured it.
_LINK_SECONDS_PER_TOKEN = 348e-6 / 4096
_PREFILL = Workload(8, 8, 1024, 1)


def _layer_weights(model: Config) -> int:
    return sum(map(math.prod, layer_shapes(model).values()))


async def _idle_share(
    card: Card, work: Callable[[], Awaitable[object]], counts: Callable[[Step], bool]
) -> float:
    """Of the time up to the end of each step that `counts`, from the end of the one before."""
    marks = []
    launch = Runner._launch

    async def marked(runner: Runner, step: Step) -> Any:
        start = card.mark()
        launched = await launch(runner, step)
        marks.append((start, card.mark(), counts(step)))
        return launched

    with patch.object(Runner, "_launch", marked):
        await work()
    idle = 0.0
    whole = 0.0
    for (_, before, _), (start, end, is_counted) in itertools.pairwise(marks[8:]):
        if is_counted:
            idle += card.seconds(before, start)
            whole += card.seconds(before, end)
    return idle / whole


async def _report_idle(card: Card, engine: Engine, name: str) -> None:
    """In a mixed step, one stream decodes beside the short prompts of three other callers."""
    prompts = Workload(96, 3, 48, 1).prompts(engine.info.vocab_size, seed=4)

    async def stream() -> None:
        await engine.complete([[5] * 32], greedy(128))

    async def caller() -> None:
        while prompts:
            await engine.complete([prompts.pop()], greedy(1))

    def is_mixed(step: Step) -> bool:
        return min(step.counts) == 1 < max(step.counts)

    decode = await _idle_share(card, stream, lambda step: True)
    mixed = await _idle_share(
        card, lambda: together(stream(), caller(), caller(), caller()), is_mixed
    )
    shares = f"{decode:.1%} before decode steps, {mixed:.1%} before mixed ones"
    card.figure(f"{name}, idle: {shares} (aim under 2%)")


async def _report_stream(
    card: Card, engine: Engine, name: str, model: Config, bandwidth: float, aim: str
) -> None:
    rate = await one_stream(engine)
    read = 2 * (_layer_weights(model) + model["vocab_size"] * model["hidden_size"])
    share = f"{read * rate / bandwidth:.0%} of memory bandwidth"
    card.figure(f"{name}, one stream: {rate:.0f} tokens/s, {share} ({aim})")
    await _report_idle(card, engine, name)


async def llama_8b(card: Card) -> None:
    bandwidth, rate = card.limits()
    model = card.shape("llama-8b")
    async with card.engine(model, max_num_seqs=8) as engine:
        await _report_stream(card, engine, "Llama-3.1-8B", model, bandwidth, "aim 160 tokens/s")
        seconds = (await best_of_three(engine, _PREFILL)).seconds
    share = 2 * _layer_weights(model) * 8192 / seconds / rate
    card.figure(f"Llama-3.1-8B, prefill of 8 x 1,024: {share:.0%} of the multiply rate (aim 70%)")


async def top_p(card: Card) -> None:
    """The prompts are cached after a first run, so all streams begin within a few steps."""
    streams, context = card.either((256, 1024), (8, 32))
    async with card.engine(card.shape("llama-8b"), max_num_seqs=streams) as engine:
        prompts = Workload(streams, streams, context, 1).prompts(engine.info.vocab_size, seed=1)
        await engine.complete(prompts, greedy(1))
        milliseconds = []
        for params in greedy(64), greedy(64, temperature=0.8, top_p=0.9):
            rate = max([await decode_rate(engine, prompts, params) for _ in range(3)])
            milliseconds.append(1000 * streams / rate)
    plain, sampled = milliseconds
    card.figure(
        f"Llama-3.1-8B, {streams} streams at {context:,} tokens with top-p: {sampled:.2f} ms a "
        f"step (aim 20), {sampled / plain - 1:+.1%} on greedy (aim within 3%)"
    )


async def llama_1b(card: Card, name: str = "Llama-3.2-1B", **settings: Any) -> None:
    bandwidth, _ = card.limits()
    model = card.shape("llama-1b")
    async with card.engine(model, max_num_seqs=8, **settings) as engine:
        await _report_stream(card, engine, name, model, bandwidth, "the native path's aim is 55%")


async def hosted(card: Card) -> None:
    await llama_1b(card, "Llama-3.2-1B, hosted", model_impl="transformers")


async def _stream_and_prefill(card: Card, name: str, model: Config, aim: str = "") -> None:
    length = card.either(2048, 64)
    async with card.engine(model, max_num_seqs=8, kv_cache_tokens=16_384) as engine:
        rate = await one_stream(engine, card.either(256, 8))
        seconds = (await best_of_three(engine, Workload(1, 1, length, 1))).seconds
    card.figure(f"{name}, one stream: {rate:.0f} tokens/s{aim}")
    card.figure(f"{name}, prefill of {length:,}: {length / seconds:.0f} tokens/s")


async def experts(card: Card) -> None:
    await _stream_and_prefill(card, "Qwen3-30B-A3B", card.shape("qwen3-30b-a3b"), " (aim 210)")


async def latent(card: Card) -> None:
    await _stream_and_prefill(card, "Moonlight-16B-A3B", card.shape("moonlight-16b"))


async def recurrent(card: Card) -> None:
    one_period = card.either({}, {"num_hidden_layers": 4})
    await _stream_and_prefill(card, "Qwen3.5-0.8B", card.shape("qwen3.5-0.8b") | one_period)


async def sparse(card: Card) -> None:
    context = card.either(16_000, 160)
    model = card.shape("llama-1b") | {"max_position_embeddings": 16_384}
    gaps = []
    for setting in None, {"channels": 16, "tokens": context // 8}:
        async with card.engine(model, max_num_seqs=16, double_sparsity=setting) as engine:
            run = await best_of_three(engine, Workload(16, 16, context, 256))
            gaps.append(run.between_tokens_ms)
    card.figure(
        f"Llama-3.2-1B, 16 streams at {context} tokens: {gaps[0]:.2f} ms a step, "
        f"and {gaps[1]:.2f} with an eighth of them chosen"
    )


async def link(card: Card) -> None:
    """One rank's share of Llama-70B, with a timed kernel in place of each all-reduce."""
    stream = torch.cuda.Stream(priority=-1) if card.is_real else None
    clock = 10**7 / card.timed(lambda: torch.cuda._sleep(10**7)) if card.is_real else 0

    class Free(collectives.Group):
        capturable = False  # A step of this size is in no graph.

    class Link(Free):
        def all_reduce(self, x: torch.Tensor) -> Awaitable[None]:
            if stream is None:
                return asyncio.ensure_future(asyncio.sleep(len(x) * 10**-5))
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(int(len(x) * _LINK_SECONDS_PER_TOKEN * clock))
            return StreamEvent(stream)

    async def prefill(group: collectives.Group, split: str) -> float:
        model = card.shape("llama-70b-eighth")
        settings = {"kv_cache_tokens": 16384, "max_num_seqs": 8}
        with patch.object(Shard, "_join_groups", return_value=Groups(group)):
            async with card.engine(model, micro_batching=split, **settings) as engine:
                return (await best_of_three(engine, _PREFILL)).seconds

    free = await prefill(Free(), "off")
    whole = await prefill(Link(), "off")
    split = await prefill(Link(), "on")
    hidden = (whole - split) / (whole - free)
    card.figure(f"Split prefill over a simulated link: {hidden:.0%} of its time hidden (aim 80%)")
