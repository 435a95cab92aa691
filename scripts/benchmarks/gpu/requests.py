"""Qwen3-0.6B on 256 requests of mixed lengths, beside transformers' continuous batching."""

import importlib.util
import random
import time

import torch

from benchmarks.gpu.card import Card
from benchmarks.harness.engines import greedy
from benchmarks.harness.turns import timed

_PEER_SECONDS = 35

Requests = list[tuple[list[int], int]]  # prompts, and the lengths of their replies


async def qwen(card: Card) -> None:
    draw = random.Random(0)
    count, low, high = card.either((256, 100, 1024), (4, 4, 16))
    requests = [
        (draw.choices(range(500), k=draw.randint(low, high)), draw.randint(low, high))
        for _ in range(count)
    ]
    executor = "ray" if card.is_real and importlib.util.find_spec("ray") else "local"
    ours = await _our_rate(card, requests, executor)
    card.figure(f"Qwen3-0.6B, mixed requests, {executor} executor: {ours:.0f} tokens/s")
    theirs = _peer_rate(card, requests)
    ratio = f"Hocket is {ours / theirs:.2f}x that (aim 3x)"
    card.figure(f"Qwen3-0.6B, mixed requests, transformers: {theirs:.0f} tokens/s; {ratio}")


async def _our_rate(card: Card, requests: Requests, executor: str) -> float:
    prompts, lengths = zip(*requests, strict=True)
    async with card.engine(card.shape("qwen3-0.6b"), executor=executor) as engine:
        seconds, results = await timed(engine.complete(prompts, list(map(greedy, lengths))))
    assert tuple(len(result.token_ids) for result in results) == lengths
    return sum(lengths) / seconds


def _peer_rate(card: Card, requests: Requests) -> float:
    """The machinery of `generate_batch`, which alone cannot give each request its own length.

    It is stopped after `_PEER_SECONDS`, and its rate is that of the tokens made by then.
    """
    import transformers

    config = transformers.AutoConfig.for_model(**card.shape("qwen3-0.6b"))
    with torch.device(card.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generation = transformers.GenerationConfig(
        do_sample=False, eos_token_id=-1, max_new_tokens=1024
    )
    options = {}
    if not card.is_real:
        small = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
        options["continuous_batching_config"] = small
    made: dict[str, int] = {}
    with model.continuous_batching_context_manager(generation, block=False, **options) as manager:
        wanted = sum(length for _, length in requests)
        start = time.perf_counter()
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length, streaming=True)
        while sum(made.values()) < wanted and time.perf_counter() - start < _PEER_SECONDS:
            if output := manager.get_result(timeout=1):
                made[output.request_id] = len(output.generated_tokens)
        rate = sum(made.values()) / (time.perf_counter() - start)
        for request_id in made:
            manager.cancel_request(request_id)
    return rate
