"""The GPU benchmarks: random weights in real shapes. `scripts/gpu-check` runs each row."""

import argparse
import asyncio
import importlib.util
import itertools
import random
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import uvloop
from msgspec.structs import replace

from hocket import Engine, EngineConfig, SamplingParams
from hocket.actors.shard import Shard
from hocket.bench.measure import Generate, measure, warm_up
from hocket.bench.workloads import WORKLOADS, Workload, write_config
from hocket.models.formats import Format, format_for
from hocket.models.weights.quantise import quantise
from hocket.runtime.comms import collectives
from hocket.runtime.comms.events import StreamEvent
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import open_device
from hocket.runtime.execution.runner import Runner

Config = dict[str, Any]


def shape(
    family: str, vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, dim: int
) -> Config:
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": hidden <= 2048,
        "dtype": "bfloat16",
    }


LLAMA_8B = shape("llama", 128256, 4096, 14336, 32, 32, 8, 128)
LLAMA_1B = shape("llama", 128256, 2048, 8192, 16, 32, 8, 64)
QWEN = shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128)
EIGHTH_OF_70B = shape("llama", 16032, 8192, 3584, 80, 8, 1, 128)
# Three layers in four are gated delta nets, with 16 heads of 128 by 128.
DELTA_NET = shape("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256) | {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
REHEARSAL = shape("qwen3", 512, 32, 32, 1, 2, 1, 16)
DELTA_NET_REHEARSAL = shape("qwen3_5_text", 512, 32, 32, 4, 2, 1, 16) | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
ROWS = [
    "llama-8b",
    "quantised",
    "packed",
    "llama-1b",
    "hosted",
    "recurrent",
    "sparse",
    "link",
    "qwen",
    "qwen-transformers",
    "bits",
    "adapters",
]
QUANTISED_AIMS = {"fp8": 1.5, "int4": 2.0}  # one stream, as a multiple of bf16's speed
ROLL_OUTS = {name: WORKLOADS[name] for name in ("single", "chat", "prefill")} | {
    "128 at once": Workload(128, 128, 128, 128)
}
ADAPTERS = 8
ADAPTER_RANK = 16

# An all-reduce of 4,096 tokens of hidden size 8,192 over 8 H100s, as TokenWeave measured it.
LINK_SECONDS_PER_TOKEN = 348e-6 / 4096


def layer_weights(model: Config) -> int:
    heads = 2 * (model["num_attention_heads"] + model["num_key_value_heads"]) * model["head_dim"]
    width = heads + 3 * model["intermediate_size"]
    return model["num_hidden_layers"] * model["hidden_size"] * width


def random_adapter(model: Config) -> dict[str, torch.Tensor]:
    """On all linear layers, under PEFT's names."""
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
    tensors = {}
    for layer in range(model["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            prefix = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{prefix}.lora_A.weight"] = torch.randn(ADAPTER_RANK, inputs) * 0.01
            tensors[f"{prefix}.lora_B.weight"] = torch.randn(outputs, ADAPTER_RANK) * 0.01
    return tensors


class Bench:
    def __init__(self, rehearse: bool) -> None:
        self.gpu = not rehearse
        self.device = "cuda" if self.gpu else "cpu"

    def figure(self, text: str) -> None:
        print("figure:", text if self.gpu else f"(rehearsal, means nothing) {text}", flush=True)

    @asynccontextmanager
    async def engine(
        self, model: Config, rehearsal: Config = REHEARSAL, **settings: Any
    ) -> AsyncIterator[Engine]:
        settings = {"executor": "local", "load_format": "dummy", "device": self.device} | settings
        with tempfile.TemporaryDirectory() as folder:
            config = EngineConfig(
                write_config(folder, model if self.gpu else rehearsal), **settings
            )
            async with Engine(config) as engine:
                yield engine

    async def run(
        self, engine: Engine, workload: Workload, generate: Generate | None = None
    ) -> Any:
        """The best of three."""
        vocab = engine.info.vocab_size
        generate = generate or engine.generate
        await warm_up(generate, workload, vocab)
        runs = [await measure(generate, workload, workload.prompts(vocab, s)) for s in (1, 2, 3)]
        return min(runs, key=lambda run: run.seconds)

    def mark(self) -> Any:
        """A point in the current stream's time, for `seconds`."""
        if not self.gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self.gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def timed(self, work: Callable[[], object]) -> float:
        work()
        start = self.mark()
        for _ in range(10):
            work()
        return self.seconds(start, self.mark()) / 10

    def limits(self) -> tuple[float, float]:
        """Bytes and operations a second that this card reaches in a copy and in a product."""
        side = 8192 if self.gpu else 64
        square = torch.randn(side, side, device=self.device, dtype=torch.bfloat16)
        large = square.repeat(8, 1)
        bandwidth = 2 * large.nbytes / self.timed(large.clone)
        rate = 2 * side**3 / self.timed(lambda: square @ square)
        return bandwidth, rate

    async def one_stream(self, engine: Engine, name: str, model: Config, bandwidth: float) -> None:
        gap = (await self.run(engine, Workload(1, 1, 32, 256))).between_tokens_ms / 1000
        read = 2 * (layer_weights(model) + model["vocab_size"] * model["hidden_size"])
        share = read / gap / bandwidth
        self.figure(f"{name}, one stream: {1 / gap:.0f} tokens/s, {share:.0%} of memory bandwidth")

        marks = []
        launch = Runner._launch

        async def marked(runner: Runner, step: Any) -> Any:
            start = self.mark()
            launched = await launch(runner, step)
            marks.append((start, self.mark()))
            return launched

        with patch.object(Runner, "_launch", marked):
            await engine.complete([[5] * 32], SamplingParams(max_tokens=128, temperature=0))
        idle = sum(self.seconds(a[1], b[0]) for a, b in itertools.pairwise(marks[8:]))
        share = idle / self.seconds(marks[8][0], marks[-1][1])
        self.figure(f"{name}, idle between decode steps: {share:.1%}")

    async def llama_8b(self) -> None:
        bandwidth, rate = self.limits()
        async with self.engine(LLAMA_8B, max_num_seqs=8) as engine:
            await self.one_stream(engine, "Llama-3.1-8B", LLAMA_8B, bandwidth)
            seconds = (await self.run(engine, Workload(8, 8, 1024, 1))).seconds
        share = 2 * layer_weights(LLAMA_8B) * 8192 / seconds / rate
        self.figure(f"Llama-3.1-8B, prefill of 8 x 1,024: {share:.0%} of the multiply rate")

    async def quantised(self) -> None:
        async def speed(quantization: str | None) -> float:
            settings = {"quantization": quantization, "max_num_seqs": 1, "kv_cache_tokens": 4096}
            async with self.engine(LLAMA_8B, **settings) as engine:
                run = await self.run(engine, Workload(1, 1, 32, 128))
            return 1000 / run.between_tokens_ms

        plain = await speed(None)
        for name, aim in QUANTISED_AIMS.items():
            rate = await speed(name)
            ratio = f"{rate / plain:.2f}x bf16 (aim {aim}x)"
            self.figure(f"Llama-3.1-8B in {name}, one stream: {rate:.0f} tokens/s, {ratio}")

    async def packed(self) -> None:
        """Llama-8B's products alone, beside cuBLAS. This shows which of them misses an aim."""
        shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
        for outputs, inputs in shapes if self.gpu else [(64, 128)]:
            plain = self.product_seconds(outputs, inputs, None)
            for name in QUANTISED_AIMS:
                seconds = self.product_seconds(outputs, inputs, format_for(name, inputs))
                gains = [f"{plain[rows] / seconds[rows]:.2f}x at {rows}" for rows in plain]
                title = f"{outputs} x {inputs} in {name}, against bf16"
                self.figure(f"{title}: {', '.join(gains)} rows")

    def product_seconds(self, outputs: int, inputs: int, format: Format | None) -> dict[int, float]:
        """By the count of rows. Matrices take turns, so that none stays in the cache."""
        ops = open_device("cuda:0" if self.gpu else "cpu", "bfloat16", threads=None).ops
        weight = torch.randn(outputs, inputs, device=self.device) * 0.02
        written = quantise(weight, format) if format else weight
        matrices = [ops.matrix(outputs, inputs, format) for _ in range(16)]
        for matrix in matrices:
            matrix.write(0, written)

        def multiply(x: torch.Tensor) -> None:
            for matrix in matrices:
                matrix.multiply(x)

        seconds = {}
        for rows in (1, 16, 64, 256, 512, 4096) if self.gpu else (1, 16):
            x = torch.randn(rows, inputs, device=self.device, dtype=ops.dtype)
            seconds[rows] = self.timed(self.captured(partial(multiply, x))) / len(matrices)
        return seconds

    def captured(self, work: Callable[[], object]) -> Callable[[], object]:
        if not self.gpu:
            return work
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    async def llama_1b(self) -> None:
        bandwidth, _ = self.limits()
        async with self.engine(LLAMA_1B, max_num_seqs=8) as engine:
            await self.one_stream(engine, "Llama-3.2-1B", LLAMA_1B, bandwidth)

    async def hosted(self) -> None:
        bandwidth, _ = self.limits()
        async with self.engine(LLAMA_1B, max_num_seqs=8, model_impl="transformers") as engine:
            await self.one_stream(engine, "Llama-3.2-1B, hosted", LLAMA_1B, bandwidth)

    async def sparse(self) -> None:
        context = 16_000 if self.gpu else 160
        model = LLAMA_1B | {"max_position_embeddings": 16_384}
        gaps = []
        for setting in None, {"channels": 16, "tokens": context // 8}:
            async with self.engine(model, max_num_seqs=16, double_sparsity=setting) as engine:
                gaps.append(
                    (await self.run(engine, Workload(16, 16, context, 256))).between_tokens_ms
                )
        self.figure(
            f"Llama-3.2-1B, 16 streams at {context} tokens: {gaps[0]:.2f} ms a step, "
            f"and {gaps[1]:.2f} with an eighth of them chosen"
        )

    async def recurrent(self) -> None:
        async with self.engine(DELTA_NET, DELTA_NET_REHEARSAL, max_num_seqs=8) as engine:
            gap = (await self.run(engine, Workload(1, 1, 32, 256))).between_tokens_ms / 1000
            seconds = (await self.run(engine, Workload(1, 1, 2048, 1))).seconds
        self.figure(f"A 0.8B Qwen3.5, one stream: {1 / gap:.0f} tokens/s")
        self.figure(f"A 0.8B Qwen3.5, prefill of 2,048: {2048 / seconds:.0f} tokens/s")

    async def roll_outs(self, adapters: int = 0, **settings: Any) -> dict[str, float]:
        """Llama-8B's tokens a second on each workload. Requests take the adapters in turn."""
        names = [f"adapter-{number}" for number in range(adapters)]
        turns = itertools.cycle(names or [None])
        config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}
        workloads = ROLL_OUTS if self.gpu else {"chat": Workload(8, 8, 8, 4)}
        settings |= {"max_num_seqs": 128 if self.gpu else 8, "kv_cache_tokens": 40_960}
        async with self.engine(LLAMA_8B, **settings) as engine:
            for name in names:
                tensors = random_adapter(LLAMA_8B if self.gpu else REHEARSAL)
                await engine.load_lora(name, tensors, config=config)

            def generate(prompt: list[int], params: SamplingParams) -> Any:
                return engine.generate(prompt, replace(params, logprobs=0, lora=next(turns)))

            return {
                name: (await self.run(engine, workload, generate)).tokens_per_second
                for name, workload in workloads.items()
            }

    def compare(self, title: str, rates: dict[str, float], plain: dict[str, float]) -> None:
        for name, rate in rates.items():
            share = f"{rate / plain[name]:.0%} of the speed without"
            self.figure(f"Llama-3.1-8B with {title}, {name}: {rate:.0f} tokens/s, {share}")

    async def bits(self) -> None:
        plain = await self.roll_outs()
        self.compare("batch_invariant", await self.roll_outs(batch_invariant=True), plain)

    async def adapters(self) -> None:
        plain = await self.roll_outs()
        room = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": ADAPTER_RANK}
        title = f"{ADAPTERS} adapters of rank {ADAPTER_RANK}"
        self.compare(title, await self.roll_outs(ADAPTERS, **room), plain)

    def mixed_requests(self) -> list[tuple[list[int], int]]:
        draw = random.Random(0)
        count, low, high = (256, 100, 1024) if self.gpu else (4, 4, 16)
        return [
            (draw.choices(range(500), k=draw.randint(low, high)), draw.randint(low, high))
            for _ in range(count)
        ]

    async def qwen(self) -> None:
        executor = "ray" if self.gpu and importlib.util.find_spec("ray") else "local"
        prompts, lengths = zip(*self.mixed_requests(), strict=True)
        params = [SamplingParams(max_tokens=length, temperature=0) for length in lengths]
        async with self.engine(QWEN, executor=executor) as engine:
            start = time.perf_counter()
            results = await engine.complete(prompts, params)
            rate = sum(lengths) / (time.perf_counter() - start)
        assert tuple(len(result.token_ids) for result in results) == lengths
        self.figure(f"Qwen3-0.6B, mixed requests, {executor} executor: {rate:.0f} tokens/s")

    async def qwen_transformers(self) -> None:
        """The machinery of `generate_batch`, which alone cannot give each request its own length.

        It is stopped after 35 seconds, and its rate is that of the tokens made by then.
        """
        import transformers

        settings = dict(QWEN if self.gpu else REHEARSAL)
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        generation = transformers.GenerationConfig(
            do_sample=False, eos_token_id=-1, max_new_tokens=1024
        )
        options = {}
        if not self.gpu:
            small = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
            options["continuous_batching_config"] = small
        requests = self.mixed_requests()
        made: dict[str, int] = {}
        with model.continuous_batching_context_manager(
            generation, block=False, **options
        ) as manager:
            wanted = sum(length for _, length in requests)
            start = time.perf_counter()
            for prompt, length in requests:
                manager.add_request(prompt, max_new_tokens=length, streaming=True)
            while sum(made.values()) < wanted and time.perf_counter() - start < 35:
                if output := manager.get_result(timeout=1):
                    made[output.request_id] = len(output.generated_tokens)
            rate = sum(made.values()) / (time.perf_counter() - start)
            self.figure(f"Qwen3-0.6B, mixed requests, transformers: {rate:.0f} tokens/s")
            for request_id in made:
                manager.cancel_request(request_id)

    async def link(self) -> None:
        """One rank's share of Llama-70B, with a timed kernel in place of each all-reduce."""
        stream = torch.cuda.Stream(priority=-1) if self.gpu else None
        clock = 10**7 / self.timed(lambda: torch.cuda._sleep(10**7)) if self.gpu else 0

        class Link(collectives.Group):
            def all_reduce(self, x: torch.Tensor) -> Awaitable[None]:
                if stream is None:
                    return asyncio.ensure_future(asyncio.sleep(len(x) * 10**-5))
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(int(len(x) * LINK_SECONDS_PER_TOKEN * clock))
                return StreamEvent(stream)

        async def prefill(group: collectives.Group, split: str) -> float:
            settings = {"enforce_eager": True, "kv_cache_tokens": 16384, "max_num_seqs": 8}
            with patch.object(Shard, "_join_groups", return_value=Groups(group)):
                async with self.engine(EIGHTH_OF_70B, micro_batching=split, **settings) as engine:
                    return (await self.run(engine, Workload(8, 8, 1024, 1))).seconds

        free = await prefill(collectives.Group(), "off")
        whole = await prefill(Link(), "off")
        split = await prefill(Link(), "on")
        hidden = (whole - split) / (whole - free)
        self.figure(f"Split prefill over a simulated link: {hidden:.0%} of its time hidden")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    uvloop.run(getattr(Bench(arguments.rehearse), arguments.row.replace("-", "_"))())
