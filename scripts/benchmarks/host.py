"""The host's cost of a decode step, by batch size and context length.

"Scheduler" plans, encodes, decodes and commits. "Shard" is everything that a shard does on the host
but the model's layers, for which a stand-in returns at once.
"""

import argparse
import statistics
import tempfile
import time
from unittest.mock import patch

import torch
from msgspec.msgpack import decode, encode

from benchmarks.harness import options
from benchmarks.harness.tables import print_header, print_row
from hocket import EngineConfig
from hocket.bench.workloads import HOST_MODEL, write_config
from hocket.models.batch import Batch, Collectives
from hocket.models.caches import pages_for
from hocket.models.describe import describe
from hocket.models.native.decoder import Decoder
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import open_device
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Request, Step, StepResult
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.ranks import plan_steps
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.split import SplitPolicy
from hocket.runtime.settings import Settings

STEPS = 320


async def no_model(self: Decoder, batch: Batch, collectives: Collectives) -> torch.Tensor:
    return torch.zeros(len(batch), HOST_MODEL["hidden_size"])


async def step_costs(settings: Settings, batch: int, context: int) -> list[float]:
    """Mean milliseconds in the scheduler and in the shard."""
    runner = Runner(settings, open_device("cpu", "float32", 1), Groups())
    pages = batch * pages_for(context + STEPS + 16)
    scheduler = Scheduler(Limits(pools=PoolSizes(pages, batch, (pages,)), step_tokens=1 << 30))
    for index in range(batch):
        prompt = [0] * (context + index % 16)
        scheduler.add(Request(index, prompt, STEPS, cache_salt=str(index)))
    costs = []
    for _ in range(STEPS - 1):
        t0 = time.perf_counter()
        sent = encode(plan_steps([scheduler], SplitPolicy())[0])
        t1 = time.perf_counter()
        answer = encode((await runner.launch(decode(sent, type=Step))).result())
        t2 = time.perf_counter()
        encode(scheduler.commit(decode(answer, type=StepResult)))
        costs.append((t1 - t0 + time.perf_counter() - t2, t2 - t1))
    return [1000 * statistics.mean(column) for column in zip(*costs[2:], strict=True)]


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_turns(parser, 5)


async def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, patch.object(Decoder, "forward", no_model):
        model = write_config(
            folder, HOST_MODEL | {"max_position_embeddings": 4096, "vocab_size": 8}
        )
        config = EngineConfig(model, load_format="dummy")
        checkpoint = Checkpoint.open(model)
        settings = Settings.resolve(config, checkpoint, describe(checkpoint), None)
        print_header([], ["Sequences", "Context", "Scheduler, ms", "Shard, ms"])
        for batch, context in (16, 256), (64, 256), (256, 256), (256, 2560):
            runs = [await step_costs(settings, batch, context) for _ in range(arguments.turns)]
            scheduler, shard = map(statistics.median, zip(*runs, strict=True))
            print_row(batch, f"{context:,}", f"{scheduler:.2f}", f"{shard:.2f}")
