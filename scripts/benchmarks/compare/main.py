"""Hocket beside vLLM, llama.cpp or another Hocket on the CPU, each behind its own OpenAI server.

They take paired turns at each workload. A peer is measured if its option is given, by default with
the settings that suit this processor best.

    python scripts/bench.py compare --vllm VENV --llama-cpp DIR
    python scripts/bench.py compare --vllm VENV --llama-cpp DIR --quantization int8 int4
    python scripts/bench.py compare --model-impl transformers native   # hosted beside native
    python scripts/bench.py compare --checkout DIR                     # this code beside other code
"""

import argparse
import os
import statistics
from pathlib import Path

import tokenizers
import uvloop

from benchmarks.compare.contenders import Contender, Contest, contenders
from benchmarks.compare.limits import Limits, kv_values, least_seconds
from benchmarks.harness import checkpoints, launches, options
from benchmarks.harness.servers import Servers, warm_and_measure
from benchmarks.harness.tables import (
    median_of,
    note,
    print_header,
    print_row,
    speed_ratio,
    survived,
)
from hocket import Client, SamplingParams
from hocket.bench.measure import Measurement
from hocket.bench.remote import openai_stream
from hocket.bench.server import memory
from hocket.bench.workloads import SHORT_WORKLOADS, WORKLOADS
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint

Turns = dict[str, list[Measurement]]  # by server

# As in models/kernels/cpu/ops.py, which would import torch and so lower the servers' PSS.
_HOCKET_KV_ITEMSIZE = 2
_HOCKET_KV_TOUCHED_BYTES = 512 << 20


class Match:
    """The servers that hold one model's weights in about as many bits, all up at once."""

    def __init__(self, contest: Contest, servers: Servers) -> None:
        self._contest = contest
        self._servers = servers
        self._contenders: dict[str, Contender] = {}  # those that started, and answered right
        self._limits: dict[str, Limits] = {}  # by workload

    def start(self, contender: Contender) -> None:
        name = contender.name
        with survived(f"preparing {name}"):
            self._servers.start(name, contender.launch())
        if name in self._servers.up:
            with self._servers.resumed(name, "checking") as server:
                if self._contest.tokenizer:
                    uvloop.run(self._check_answer(server.url))
                self._contenders[name] = contender

    def time_workloads(self, count: int) -> None:
        ratios = [f"{name} / this" for name in self._hockets]
        figures = ["Tokens/s", "First token, ms", "Between, ms", "Of the limit", *ratios]
        print_header(["Workload", "Server"], figures)
        before = Limits.measure()
        for name in self._contest.workloads:
            turns = self._take_turns(name, count)
            after = Limits.measure()
            self._limits[name] = before.best(after)
            before = after
            self._report(name, turns)

    def report_limits(self) -> None:
        rates = ["Read, GB/s", "fp32, GFLOP/s", "bf16, GFLOP/s", "int8, GOP/s (assumed)"]
        print_header(["The limit for"], rates)
        for name, limits in self._limits.items():
            operations = limits.fp32_operations, limits.bf16_operations, limits.int8_operations
            cells = [f"{rate / 1e9:,.0f}" if rate else "none" for rate in operations]
            print_row(name, f"{limits.bytes_read / 1e9:.1f}", *cells)

    def report_memory(self) -> None:
        print_header(["Server"], ["Start-up, s", "PSS, GB", "Weights", "KV", "Besides those"])
        for name, contender in self._contenders.items():
            with self._servers.resumed(name, "memory") as server:
                total = memory(server.process, "pss")
                weights = contender.held_bytes()
                kv = contender.kv_bytes or uvloop.run(self._hocket_kv_bytes(server.url))
                parts = total, weights, kv, total - weights - kv
                print_row(name, f"{server.startup_seconds:.1f}", *(f"{n / 1e9:.2f}" for n in parts))

    @property
    def _hockets(self) -> list[str]:
        return [name for name, contender in self._contenders.items() if not contender.is_peer]

    def _encode(self, text: str) -> list[int]:
        return self._contest.tokenizer.encode(text, add_special_tokens=False).ids

    async def _check_answer(self, url: str) -> None:
        """Even a small model in 4 bits can count."""
        question = self._contest.tokenizer.encode("1, 2, 3, 4, 5,").ids
        async with openai_stream(url) as generate:
            chunks = generate(question, SamplingParams(max_tokens=8, temperature=0))
            text = "".join([chunk.text async for chunk in chunks])
        if "6, 7" not in text:
            raise ValueError(f"it counts on from 5 with {text!r}")

    def _take_turns(self, title: str, count: int) -> Turns:
        workload = self._contest.workloads[title]
        vocab_size = self._contest.info.vocab_size
        encode = self._encode if workload.turns > 1 else None

        async def trial(name: str, url: str, seed: int) -> Measurement:
            async with openai_stream(url) as generate:
                result = await warm_and_measure(generate, workload, vocab_size, seed, encode)
            note(f"{title}, {name}: {result}")
            return result

        names = [name for name, contender in self._contenders.items() if contender.runs(title)]
        return self._servers.take_turns(title, names, trial, count)

    def _report(self, title: str, turns: Turns) -> None:
        """Medians. The ratios to the best peer are bold."""
        seconds = {name: [run.seconds for run in runs] for name, runs in turns.items()}
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        best_peer = min(turns.keys() - self._hockets, key=medians.get, default=None)
        for name, runs in turns.items():
            ratios = [
                speed_ratio(seconds[ours], seconds[name]) if ours in turns and ours != name else ""
                for ours in self._hockets
            ]
            if name == best_peer:
                ratios = [ratio and f"**{ratio}**" for ratio in ratios]
            rate = median_of(runs, "tokens_per_second")
            first = median_of(runs, "first_token_ms")
            between = median_of(runs, "between_tokens_ms")
            share = self._least_seconds(title, name) / medians[name]
            cells = f"{rate:,.1f}", f"{first:,.0f}", f"{between:.1f}", f"{share:.0%}"
            print_row(title, name, *cells, *ratios)

    def _least_seconds(self, title: str, name: str) -> float:
        return least_seconds(
            self._contest.workloads[title],
            self._contest.info,
            self._contenders[name].weight_bytes(),
            self._contest.quantization is not None,
            self._limits[title],
        )

    async def _hocket_kv_bytes(self, url: str) -> int:
        """Beyond what it touches at the start, its pool takes memory only as it is written."""
        async with Client(url) as client:
            stats = await client.stats()
        written = stats.prompt_tokens - stats.cached_tokens + stats.completion_tokens
        token_bytes = kv_values(self._contest.info) * _HOCKET_KV_ITEMSIZE
        touched = max(written * token_bytes, _HOCKET_KV_TOUCHED_BYTES)
        return min(touched, stats.kv_tokens_total * token_bytes)


def _hold(contest: Contest, arguments: argparse.Namespace) -> None:
    title = f"{Path(contest.model).name}, {contest.quantization or 'not quantised'}"
    print(f"\n## {title}", flush=True)
    with survived(title), Servers() as servers:
        match = Match(contest, servers)
        for contender in contenders(arguments, contest):
            match.start(contender)
        match.time_workloads(arguments.turns)
        match.report_limits()
        match.report_memory()


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--short", action="store_true", help="the workloads for a large model")
    parser.add_argument(
        "--workload", action="extend", nargs="+", choices=WORKLOADS, help="default: all"
    )
    options.add_turns(parser, 3)
    parser.add_argument(
        "--quantization",
        nargs="+",
        choices=["none", *checkpoints.GGUF_PEERS],
        default=["none"],
        help="a match for each; vLLM joins that of int8, on a W8A8 checkpoint",
    )
    parser.add_argument(
        "--model-impl",
        nargs="+",
        choices=["auto", "native", "transformers"],
        default=["auto"],
        help="a Hocket for each",
    )
    other = "another Hocket's source, which runs at its defaults in this environment"
    options.add_checkout(parser, other, action="append", default=[])
    options.add_peers(parser, "vllm", "llama-cpp")
    parser.add_argument("--vllm-dtype", nargs="+", default=[launches.VLLM_DTYPE])
    parser.add_argument("--llama-cpp-dtype", nargs="+", default=[launches.GGUF_DTYPE])
    for peer in "vllm", "llama-cpp":
        parser.add_argument(
            f"--{peer}-flags",
            action="append",
            default=[],
            metavar="FLAGS",
            help=f"one more server with these, to look for better: --{peer}-flags='-a 1 -b 2'",
        )


def run(arguments: argparse.Namespace) -> None:
    offered = SHORT_WORKLOADS if arguments.short else WORKLOADS
    if unknown := set(arguments.workload or []) - offered.keys():
        raise SystemExit(f"--short has no workload {min(unknown)}")
    workloads = {name: offered[name] for name in arguments.workload or offered}
    host = workloads.pop("host", None)
    if workloads:
        model = arguments.model
        if os.path.isdir(model):
            model = os.path.abspath(model)
        file = checkpoints.folder_of(model) / "tokenizer.json"
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
        for choice in arguments.quantization:
            quantization = None if choice == "none" else choice
            info = describe(Checkpoint.open(model), quantization=quantization)
            _hold(Contest(model, info, workloads, tokenizer, quantization), arguments)
    if host and "none" in arguments.quantization:
        model = checkpoints.tiny_settings()["model"]
        _hold(Contest(model, describe(Checkpoint.open(model)), {"host": host}), arguments)
