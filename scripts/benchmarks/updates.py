"""Times `update_weights` on an idle engine, beside a warm `copy_` of as many bytes.

    python scripts/bench.py updates --model HuggingFaceTB/SmolLM2-1.7B-Instruct

It prints the median of each: the pause in which no request runs, and the whole call.
"""

import argparse
import statistics
import time

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.harness import options
from benchmarks.harness.engines import known_reply
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.turns import timed
from hocket import Engine, EngineConfig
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
    expected = await known_reply(engine)
    pauses = []
    calls = []
    for _ in range(runs):
        seconds, _ = await timed(engine.update_weights(source))
        calls.append(seconds)
        pauses.append((await engine.stats()).weights_pause_seconds)
        if await known_reply(engine) != expected:
            raise SystemExit("the reply has changed")
    return statistics.median(pauses), statistics.median(calls)


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser, tiny=False)
    parser.add_argument("--trainer-dtype", help="of the tensors; by default the engine's")
    options.add_turns(parser, 5)


async def run(arguments: argparse.Namespace) -> None:
    usual = {"dtype": "bfloat16", "device": "cpu", "max_model_len": 512}
    config = EngineConfig(**options.engine_settings(arguments, **usual))
    dtype = getattr(torch, arguments.trainer_dtype or config.dtype)
    tensors = read_tensors(config.model, dtype, config.device)
    size = sum(tensor.nbytes for tensor in tensors.values())
    copy = time_copy(size, config.device, 2 * arguments.turns + 1)
    print(f"{size / 1e9:.2f} GB; a copy on {torch.get_num_threads()} threads takes {copy:.3f} s")
    async with Engine(config) as engine:
        print_header(["From"], ["Pause, s", "Pause over copy", "Whole call, s"])
        for name, source in ("a checkpoint", config.model), ("tensors", tensors):
            pause, call = await time_updates(engine, source, arguments.turns)
            print_row(name, f"{pause:.3f}", f"{pause / copy:.2f}", f"{call:.2f}")
