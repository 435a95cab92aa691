"""The card, or the CPU in a rehearsal: its clock, its limits, and engines on it."""

import tempfile
import time
import tomllib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import torch

from benchmarks.harness.launches import ROOT
from hocket import Engine, EngineConfig
from hocket.bench.measure import Generate, Measurement, measure, warm_up
from hocket.bench.workloads import Workload, write_config

T = TypeVar("T")
Config = dict[str, Any]

_SHAPES = tomllib.loads((ROOT / "scripts/shapes.toml").read_text())
# A rehearsal has these in the place of those that its shape has.
_REHEARSED = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "kv_lora_rank": 32,
}


class Card:
    def __init__(self, rehearse: bool) -> None:
        self.is_real = not rehearse
        self.device = "cuda" if self.is_real else "cpu"

    def figure(self, text: str) -> None:
        """`scripts/gpu-check` shows the lines that begin so."""
        print("figure:", self.either(text, f"(rehearsal, means nothing) {text}"), flush=True)

    def either(self, real: T, rehearsed: T) -> T:
        return real if self.is_real else rehearsed

    def shape(self, name: str) -> Config:
        """One of scripts/shapes.toml."""
        config = {"max_position_embeddings": 4096, "dtype": "bfloat16"} | _SHAPES[name]
        if "q_lora_rank" in config:  # TOML has no null.
            config["q_lora_rank"] = config["q_lora_rank"] or None
        smaller = {key: size for key, size in _REHEARSED.items() if key in config}
        return self.either(config, config | smaller)

    @asynccontextmanager
    async def engine(self, model: Config, **settings: Any) -> AsyncIterator[Engine]:
        settings = {"executor": "local", "load_format": "dummy", "device": self.device} | settings
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            async with Engine(EngineConfig(write_config(folder, model), **settings)) as engine:
                self.figure(f"An engine started in {time.perf_counter() - began:.0f} s")
                yield engine

    def mark(self) -> Any:
        """A point in the current stream's time, for `seconds`."""
        if not self.is_real:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self.is_real:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def timed(self, work: Callable[[], object]) -> float:
        work()
        start = self.mark()
        for _ in range(10):
            work()
        return self.seconds(start, self.mark()) / 10

    def captured(self, work: Callable[[], object]) -> Callable[[], object]:
        if not self.is_real:
            return work
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def limits(self) -> tuple[float, float]:
        """Bytes and operations a second that this card reaches in a copy and in a product."""
        side = self.either(8192, 64)
        square = torch.randn(side, side, device=self.device, dtype=torch.bfloat16)
        large = square.repeat(8, 1)
        bandwidth = 2 * large.nbytes / self.timed(large.clone)
        rate = 2 * side**3 / self.timed(lambda: square @ square)
        return bandwidth, rate


async def best_of_three(
    engine: Engine, workload: Workload, generate: Generate | None = None
) -> Measurement:
    vocab = engine.info.vocab_size
    generate = generate or engine.generate
    await warm_up(generate, workload, vocab)
    runs = [await measure(generate, workload, workload.prompts(vocab, seed)) for seed in (1, 2, 3)]
    return min(runs, key=lambda run: run.seconds)


async def one_stream(engine: Engine, tokens: int = 256) -> float:
    """Tokens a second."""
    return 1000 / (await best_of_three(engine, Workload(1, 1, 32, tokens))).between_tokens_ms


def layer_shapes(model: Config) -> dict[str, tuple[int, int]]:
    """Of a Llama's matrices, by their names in a checkpoint."""
    hidden = model["hidden_size"]
    inner = model["intermediate_size"]
    queries = model["num_attention_heads"] * model["head_dim"]
    keys = model["num_key_value_heads"] * model["head_dim"]
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        f"model.layers.{layer}.{name}.weight": shape
        for layer in range(model["num_hidden_layers"])
        for name, shape in shapes.items()
    }
