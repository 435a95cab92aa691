"""Times `update_weights` on an idle engine, beside a warm `copy_` of as many bytes.

    python scripts/update_bench.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --dtype bfloat16

It prints the median of each: the pause in which no request runs, and the whole call.
"""

import argparse
import asyncio
import statistics
import time

import torch
from safetensors.torch import load_file
from torch import Tensor

from hocket import Engine, EngineConfig, SamplingParams
from hocket.models.weights.checkpoint import Checkpoint


def read_tensors(model: str, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
    """In memory of their own, as a trainer has them."""
    checkpoint = Checkpoint.open(model)
    return {
        name: tensor.to(device, dtype, copy=True)
        for file in checkpoint.weight_files()
        for name, tensor in load_file(checkpoint.path(file)).items()
    }


def time_copy(size: int, device: str, runs: int) -> float:
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = source.clone()
    seconds = []
    for _ in range(runs):
        target[0].item()  # It waits for a GPU.
        began = time.perf_counter()
        target.copy_(source)[0].item()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


async def time_updates(
    engine: Engine, source: str | dict[str, Tensor], runs: int
) -> tuple[float, float]:
    """The pause, and the whole call. Each update must leave the reply as it was."""
    params = SamplingParams(max_tokens=4, temperature=0)
    (before,) = await engine.complete(["The capital of France is"], params)
    pauses = []
    calls = []
    for _ in range(runs):
        began = time.perf_counter()
        await engine.update_weights(source)
        calls.append(time.perf_counter() - began)
        pauses.append((await engine.stats()).weights_pause_seconds)
        (after,) = await engine.complete(["The capital of France is"], params)
        if after.token_ids != before.token_ids:
            raise SystemExit(f"the reply changed from {before.text!r} to {after.text!r}")
    return statistics.median(pauses), statistics.median(calls)


async def main(args: argparse.Namespace) -> None:
    tensors = read_tensors(
        args.model, getattr(torch, args.trainer_dtype or args.dtype), args.device
    )
    size = sum(tensor.nbytes for tensor in tensors.values())
    copy = time_copy(size, args.device, 2 * args.runs + 1)
    print(f"{size / 1e9:.2f} GB; a copy on {torch.get_num_threads()} threads takes {copy:.3f} s")
    config = EngineConfig(
        model=args.model,
        dtype=args.dtype,
        device=args.device,
        executor=args.executor,
        tensor_parallel_size=args.tensor_parallel_size,
        max_model_len=512,
    )
    print("| From | Pause, s | Pause over copy | Whole call, s |\n|---|---|---|---|")
    async with Engine(config) as engine:
        for name, source in ("a checkpoint", args.model), ("tensors", tensors):
            pause, call = await time_updates(engine, source, args.runs)
            print(f"| {name} | {pause:.3f} | {pause / copy:.2f} | {call:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", help="of the engine")
    parser.add_argument("--trainer-dtype", help="of the tensors; by default the engine's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--executor", choices=["ray", "local"], default="ray")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    asyncio.run(main(parser.parse_args()))
