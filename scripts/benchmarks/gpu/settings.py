"""Llama-8B with quantised weights, `batch_invariant` or adapters, beside itself without."""

from functools import partial
from typing import Any

import torch

from benchmarks.gpu.card import Card, best_of_three, layer_shapes, one_stream
from benchmarks.harness.engines import load_random_adapters, with_adapters
from hocket.bench.workloads import WORKLOADS, Workload
from hocket.models.formats import Format, format_for
from hocket.models.weights.quantise import quantise
from hocket.runtime.devices.device import open_device

_QUANTISED_AIMS = {"fp8": 1.5, "int4": 2.0}  # one stream, as a multiple of bf16's speed
_ROLL_OUTS = {name: WORKLOADS[name] for name in ("single", "chat", "prefill")} | {
    "128 at once": Workload(128, 128, 128, 128)
}
_ADAPTERS = 8
_ADAPTER_RANK = 16


async def quantised(card: Card) -> None:
    async def speed(quantization: str | None) -> float:
        settings = {"quantization": quantization, "max_num_seqs": 1, "kv_cache_tokens": 4096}
        async with card.engine(card.shape("llama-8b"), **settings) as engine:
            return await one_stream(engine, 128)

    plain = await speed(None)
    for name, aim in _QUANTISED_AIMS.items():
        rate = await speed(name)
        ratio = f"{rate / plain:.2f}x bf16 (aim {aim}x)"
        card.figure(f"Llama-3.1-8B in {name}, one stream: {rate:.0f} tokens/s, {ratio}")


async def packed(card: Card) -> None:
    """Llama-8B's products alone, beside cuBLAS. This shows which of them misses an aim."""
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    for outputs, inputs in card.either(shapes, [(64, 128)]):
        plain = _product_seconds(card, outputs, inputs, None)
        for name in _QUANTISED_AIMS:
            seconds = _product_seconds(card, outputs, inputs, format_for(name, inputs))
            gains = [f"{plain[rows] / seconds[rows]:.2f}x at {rows}" for rows in plain]
            card.figure(f"{outputs} x {inputs} in {name}, against bf16: {', '.join(gains)} rows")


def _product_seconds(
    card: Card, outputs: int, inputs: int, format: Format | None
) -> dict[int, float]:
    """By the count of rows. Matrices take turns, so that none stays in the cache."""
    ops = open_device(card.either("cuda:0", "cpu"), "bfloat16", threads=None).ops
    weight = torch.randn(outputs, inputs, device=card.device) * 0.02
    written = quantise(weight, format) if format else weight
    matrices = [ops.matrix(outputs, inputs, format) for _ in range(16)]
    for matrix in matrices:
        matrix.write(0, written)

    def multiply(x: torch.Tensor) -> None:
        for matrix in matrices:
            matrix.multiply(x)

    seconds = {}
    for rows in card.either([1, 16, 64, 256, 512, 4096], [1, 16]):
        x = torch.randn(rows, inputs, device=card.device, dtype=ops.dtype)
        seconds[rows] = card.timed(card.captured(partial(multiply, x))) / len(matrices)
    return seconds


async def _roll_outs(card: Card, adapters: int = 0, **settings: Any) -> dict[str, float]:
    """Tokens a second on each workload."""
    model = card.shape("llama-8b")
    workloads = card.either(_ROLL_OUTS, {"chat": Workload(8, 8, 8, 4)})
    settings |= {"max_num_seqs": card.either(128, 8), "kv_cache_tokens": 40_960}
    async with card.engine(model, **settings) as engine:
        names = await load_random_adapters(engine, layer_shapes(model), adapters, _ADAPTER_RANK)
        generate = with_adapters(engine, names, logprobs=0)
        return {
            name: (await best_of_three(engine, workload, generate)).tokens_per_second
            for name, workload in workloads.items()
        }


async def _compare(card: Card, title: str, adapters: int = 0, **settings: Any) -> None:
    plain = await _roll_outs(card)
    for name, rate in (await _roll_outs(card, adapters, **settings)).items():
        share = f"{rate / plain[name]:.0%} of the speed without"
        card.figure(f"Llama-3.1-8B with {title}, {name}: {rate:.0f} tokens/s, {share}")


async def bits(card: Card) -> None:
    await _compare(card, "batch_invariant", batch_invariant=True)


async def adapters(card: Card) -> None:
    room = {"enable_lora": True, "max_loras": _ADAPTERS, "max_lora_rank": _ADAPTER_RANK}
    await _compare(card, f"{_ADAPTERS} adapters of rank {_ADAPTER_RANK}", _ADAPTERS, **room)
