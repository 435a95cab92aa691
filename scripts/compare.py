"""Hocket beside vLLM, llama.cpp or another Hocket on the CPU, each behind its own OpenAI server.

They take paired turns at each workload. A peer is measured if its option is given, by default with
the settings that suit this processor best. Tables go to standard output, and progress to error.

    python scripts/compare.py --vllm VENV --llama-cpp DIR
    python scripts/compare.py --vllm VENV --llama-cpp DIR --quantization int8 int4
    python scripts/compare.py --model-impl transformers native   # hosted beside native
    python scripts/compare.py --checkout DIR                     # this code beside other code
"""

import argparse
import os
import statistics
from contextlib import ExitStack
from pathlib import Path

import peers
import tokenizers
import uvloop
from contenders import Contender, Contest, contenders
from limits import Limits, kv_values, least_seconds
from turns import (
    Failures,
    note,
    print_header,
    print_row,
    resumed,
    speed_ratio,
    start_paused,
    take_turns,
    unwind_on_sigterm,
)

from hocket import Client, SamplingParams, Stats
from hocket.bench.measure import Measurement, measure, warm_up
from hocket.bench.remote import openai_stream
from hocket.bench.server import Server, memory
from hocket.bench.workloads import SHORT_WORKLOADS, WORKLOADS, Workload
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint

Turns = dict[str, list[Measurement]]  # by server


class Match:
    """The servers that hold one model's weights in about as many bits, all up at once."""

    def __init__(self, contest: Contest, failures: Failures) -> None:
        self._contest = contest
        self._failures = failures
        self._contenders: dict[str, Contender] = {}
        self._servers: dict[str, Server] = {}
        self._limits: dict[str, Limits] = {}  # by workload

    def start(self, contender: Contender, stack: ExitStack) -> None:
        with self._failures.survived(f"starting {contender.name}"):
            server = start_paused(contender.name, contender.launch(), stack)
            if self._contest.tokenizer:
                with resumed(server):
                    uvloop.run(self._check_answer(server.url))
            self._contenders[contender.name] = contender
            self._servers[contender.name] = server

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
        for name, server in self._servers.items():
            with self._failures.survived(f"the memory of {name}"):
                total = memory(server.process, "pss")
                weights = self._contenders[name].held_bytes()
                kv = self._contenders[name].kv_bytes or self._hocket_kv_bytes(server)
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

        def trial(name: str, seed: int) -> Measurement:
            result = uvloop.run(self._time(self._servers[name].url, workload, seed))
            note(f"{title}, {name}: {result}")
            return result

        servers = {
            name: server
            for name, server in self._servers.items()
            if self._contenders[name].runs(title)
        }
        return take_turns(title, servers, trial, count, self._failures)

    async def _time(self, url: str, workload: Workload, seed: int) -> Measurement:
        vocab_size = self._contest.info.vocab_size
        encode = self._encode if workload.turns > 1 else None
        async with openai_stream(url) as generate:
            await warm_up(generate, workload, vocab_size)  # It also lets a resumed server catch up.
            return await measure(generate, workload, workload.prompts(vocab_size, seed), encode)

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
            rate = statistics.median(run.tokens_per_second for run in runs)
            first = statistics.median(run.first_token_ms for run in runs)
            between = statistics.median(run.between_tokens_ms for run in runs)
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

    def _hocket_kv_bytes(self, server: Server) -> int:
        """Beyond what it touches at the start, its pool takes memory only as it is written."""

        async def read_stats() -> Stats:
            async with Client(server.url) as client:
                return await client.stats()

        with resumed(server):
            stats = uvloop.run(read_stats())
        written = stats.prompt_tokens - stats.cached_tokens + stats.completion_tokens
        token_bytes = kv_values(self._contest.info) * peers.HOCKET_KV_ITEMSIZE
        touched = max(written * token_bytes, peers.HOCKET_KV_TOUCHED_BYTES)
        return min(touched, stats.kv_tokens_total * token_bytes)


def run(arguments: argparse.Namespace, contest: Contest, failures: Failures) -> None:
    title = f"{Path(contest.model).name}, {contest.quantization or 'not quantised'}"
    print(f"\n## {title}", flush=True)
    with failures.survived(title), ExitStack() as stack:
        match = Match(contest, failures)
        for contender in contenders(arguments, contest):
            match.start(contender, stack)
        match.time_workloads(arguments.turns)
        match.report_limits()
        match.report_memory()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--short", action="store_true", help="the workloads for a large model")
    parser.add_argument(
        "--workload", action="extend", nargs="+", choices=WORKLOADS, help="default: all"
    )
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--quantization",
        nargs="+",
        choices=["none", *peers.GGUF_PEERS],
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
    parser.add_argument(
        "--checkout",
        action="append",
        type=Path,
        default=[],
        metavar="DIR",
        help="another Hocket's source, which runs at its defaults in this environment",
    )
    peers.add_vllm_option(parser)
    parser.add_argument("--vllm-dtype", nargs="+", default=[peers.VLLM_DTYPE])
    peers.add_llama_cpp_option(parser)
    parser.add_argument("--llama-cpp-dtype", nargs="+", default=[peers.GGUF_DTYPE])
    for peer in "vllm", "llama-cpp":
        parser.add_argument(
            f"--{peer}-flags",
            action="append",
            default=[],
            metavar="FLAGS",
            help=f"one more server with these, to look for better: --{peer}-flags='-a 1 -b 2'",
        )
    peers.add_cache_option(parser)
    arguments = parser.parse_args()
    for checkout in arguments.checkout:
        if not (checkout / "hocket/__main__.py").is_file():  # The installed one would run instead.
            parser.error(f"{checkout} is no checkout of Hocket")
    if arguments.short and (unknown := set(arguments.workload or []) - SHORT_WORKLOADS.keys()):
        parser.error(f"--short has no workload {min(unknown)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    unwind_on_sigterm()
    failures = Failures()
    offered = SHORT_WORKLOADS if arguments.short else WORKLOADS
    workloads = {name: offered[name] for name in arguments.workload or offered}
    host = workloads.pop("host", None)
    if workloads:
        model = arguments.model
        if os.path.isdir(model):
            model = os.path.abspath(model)
        tokenizer = tokenizers.Tokenizer.from_file(str(peers.folder_of(model) / "tokenizer.json"))
        for choice in arguments.quantization:
            quantization = None if choice == "none" else choice
            info = describe(Checkpoint.open(model), quantization=quantization)
            run(arguments, Contest(model, info, workloads, tokenizer, quantization), failures)
    if host and "none" in arguments.quantization:
        model = peers.host_model(arguments.cache)
        run(arguments, Contest(model, describe(Checkpoint.open(model)), {"host": host}), failures)
    failures.exit()


if __name__ == "__main__":
    main()
