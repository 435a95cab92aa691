"""Prints the share of the base model's speed that requests keep when several adapters share steps.

    python scripts/lora_bench.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu

The workload is `chat`, through `Engine`: 32 requests, 16 at once, 128 tokens in and 64 out. Each
adapter is random, and on all the linear layers of a Llama. An engine without `enable_lora` and one
with it stay up and take turns. A share is the median of the turns' ratios.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hocket import Engine, EngineConfig, SamplingParams
from hocket.models.weights.checkpoint import Checkpoint

_REQUESTS = 32
_AT_ONCE = 16
_TOKENS_IN = 128
_TOKENS_OUT = 64


@dataclass(frozen=True)
class Case:
    name: str
    engine: Engine
    loras: Sequence[str | None] = (None,)


def random_adapter(model: str, rank: int, seed: int) -> dict[str, np.ndarray]:
    checkpoint = Checkpoint.open(model)
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, file in checkpoint.tensor_files().items():
        if name.endswith("_proj.weight"):
            with checkpoint.open_file(file, "numpy") as opened:
                outputs, inputs = opened.get_slice(name).get_shape()
            for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = 0.01 * generator.standard_normal(shape, np.float32)
                tensors[name.replace(".weight", f".lora_{side}.weight")] = values
    return tensors


async def tokens_a_second(case: Case) -> float:
    numbers = iter(range(_REQUESTS))

    async def caller() -> None:
        for number in numbers:
            lora = case.loras[number % len(case.loras)]
            params = SamplingParams(
                max_tokens=_TOKENS_OUT, temperature=0, ignore_eos=True, lora=lora
            )
            await case.engine.complete([random.choices(range(100, 10_000), k=_TOKENS_IN)], params)

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(_AT_ONCE)))
    return _REQUESTS * _TOKENS_OUT / (time.perf_counter() - began)


async def main(args: argparse.Namespace) -> None:
    common = {name: getattr(args, name) for name in ("model", "device", "executor", "quantization")}
    room = {"enable_lora": True, "max_loras": args.adapters, "max_lora_rank": args.rank}
    names = [f"adapter-{number}" for number in range(args.adapters)]
    async with (
        Engine(EngineConfig(**common)) as plain,
        Engine(EngineConfig(**common | room)) as adaptable,
    ):
        for seed, name in enumerate(names):
            tensors = random_adapter(args.model, args.rank, seed)
            await adaptable.load_lora(name, tensors, config={"r": args.rank})
        cases = [
            Case("without enable_lora", plain),
            Case(f"{args.adapters} adapters", adaptable, names),
            Case("1 adapter", adaptable, names[:1]),
            Case("no adapter", adaptable),
        ]
        _, *turns = [[await tokens_a_second(each) for each in cases] for _ in range(args.turns + 1)]
    print(f"{f'Rank {args.rank}, medians of {args.turns}':<24}{'tokens/s':>10}{'share':>8}")
    for column, case in enumerate(cases):
        rate = statistics.median(turn[column] for turn in turns)
        share = statistics.median(turn[column] / turn[0] for turn in turns)
        print(f"{case.name:<24}{rate:>10.0f}{share:>8.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--executor", default="ray")
    parser.add_argument("--quantization")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    asyncio.run(main(parser.parse_args()))
