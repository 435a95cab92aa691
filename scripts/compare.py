"""Hocket beside vLLM, llama.cpp or another Hocket on the CPU, each behind its own OpenAI server.

A core's speed varies by the minute. So all servers stay up and take turns at each workload, with
the idle ones paused, and a ratio is the median of the turns' ratios. A peer is measured if its
option is given, by default in the dtype that suits this processor best.

    python scripts/compare.py --model-impl transformers native   # hosted beside native
    python scripts/compare.py --checkout DIR                     # this code beside other code
"""

import argparse
import ctypes.util
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import uvloop

from hocket import SamplingParams
from hocket.bench.measure import Measurement, measure, warm_up
from hocket.bench.remote import openai_stream
from hocket.bench.server import Server, memory, served
from hocket.bench.workloads import (
    HOST_MODEL,
    SHORT_WORKLOADS,
    WORKLOADS,
    Workload,
    write_host_model,
)
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint

Launch = tuple[list[str], dict[str, str]]
Turns = dict[str, list[Measurement]]  # by server

ROOT = Path(__file__).resolve().parents[1]
CORES = sorted(os.sched_getaffinity(0))
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
LLAMA_SLOTS = 16


@dataclass(frozen=True)
class Contest:
    """One model, and what it is timed on."""

    model: str
    workloads: dict[str, Workload]
    vocab_size: int
    question: list[int] | None = None  # whose answer is Paris; None for random weights

    @property
    def context(self) -> int:
        longest = max(w.shared + w.tokens_in + w.tokens_out for w in self.workloads.values())
        return (longest // 256 + 1) * 256


def hocket(checkout: Path, contest: Contest, flags: list[str]) -> Launch:
    """It runs in `checkout`, since Python and Ray's workers import from the current folder."""
    command = [sys.executable, "-m", "hocket", "serve", contest.model, *flags]
    return ["env", "--chdir", str(checkout), *command], {"PYTHONPATH": str(checkout)}


def vllm(venv: Path, contest: Contest, dtype: str) -> Launch:
    """With every core, and the allocator and OpenMP that its documentation asks for."""
    entry = "vllm.entrypoints.launchers.api_server.entry"
    command = [f"{venv}/bin/python", "-m", entry, "--model", contest.model, "--dtype", dtype]
    preloads = [ctypes.util.find_library("tcmalloc_minimal"), *venv.glob("lib/libiomp5.so")]
    if not preloads[0]:
        raise SystemExit("vLLM is at its best only with tcmalloc: install libtcmalloc-minimal4")
    return [*command, "--max-model-len", str(contest.context)], {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "LD_PRELOAD": ":".join(map(str, preloads)),
        # It must report nothing, and listen on loopback only.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def llama_cpp(source: Path, contest: Contest, dtype: str, scratch: str) -> Launch:
    gguf = f"{scratch}/{dtype}.gguf"
    folder = Checkpoint.open(contest.model).path("config.json").parent
    convert = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", dtype]
    subprocess.run([*convert, "--outfile", gguf], check=True, stderr=subprocess.DEVNULL)
    flags = f"--offline -t {len(CORES)} -tb {len(CORES)} --cache-ram 0"
    flags += f" -np {LLAMA_SLOTS} -c {LLAMA_SLOTS * contest.context}"
    return [str(source / "build/bin/llama-server"), "-m", gguf, *flags.split()], {}


def launches(
    arguments: argparse.Namespace, contest: Contest, scratch: str
) -> Iterator[tuple[str, Launch]]:
    dummy = [] if contest.question else ["--load-format", "dummy"]
    for impl in arguments.model_impl:
        name = "Hocket" if impl == "auto" else f"Hocket, {impl}"
        yield name, hocket(ROOT, contest, ["--model-impl", impl, *dummy])
    for checkout in arguments.checkout:
        yield f"Hocket in {checkout}", hocket(checkout.resolve(), contest, dummy)
    for dtype in arguments.vllm_dtype if arguments.vllm else []:
        command, environment = vllm(arguments.vllm, contest, dtype)
        yield f"vLLM, {dtype}", ([*command, *dummy], environment)
    for dtype in arguments.llama_cpp_dtype if arguments.llama_cpp and not dummy else []:
        yield f"llama.cpp, {dtype}", llama_cpp(arguments.llama_cpp, contest, dtype, scratch)


async def check_answer(url: str, question: list[int]) -> None:
    async with openai_stream(url) as generate:
        chunks = generate(question, SamplingParams(max_tokens=2, temperature=0))
        text = "".join([chunk.text async for chunk in chunks])
    if "Paris" not in text:
        raise SystemExit(f"{url} says that the capital of France is {text!r}")


async def take_turn(url: str, workload: Workload, vocab_size: int, seed: int) -> Measurement:
    async with openai_stream(url) as generate:
        await warm_up(generate, workload, vocab_size)  # It also lets a resumed server catch up.
        return await measure(generate, workload, workload.prompts(vocab_size, seed))


def time_in_turns(
    servers: dict[str, Server], workload: Workload, vocab_size: int, count: int
) -> Turns:
    """In a turn all get the same prompts. Who goes first rotates."""
    names = list(servers)
    turns: Turns = {name: [] for name in names}
    for turn in range(count):
        seed = secrets.randbits(32)
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            servers[name].resume()
            turns[name].append(uvloop.run(take_turn(servers[name].url, workload, vocab_size, seed)))
            servers[name].pause()
            print(name, turns[name][-1], file=sys.stderr, flush=True)
    return turns


def run(arguments: argparse.Namespace, contest: Contest) -> None:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        servers = {}
        for name, launch in launches(arguments, contest, scratch):
            print(f"Starting {name}", file=sys.stderr, flush=True)
            server = stack.enter_context(served(*launch))
            servers[name] = server
            stack.callback(server.resume)
            if contest.question:
                uvloop.run(check_answer(server.url, contest.question))
            server.pause()
        ratio = f"{next(iter(servers))} / this"
        print(f"| Workload | Server | Tokens/s | First token, ms | Between, ms | {ratio} |")
        print("|---|---|--:|--:|--:|--:|")
        for name, workload in contest.workloads.items():
            report(name, time_in_turns(servers, workload, contest.vocab_size, arguments.turns))
        print("\n| Server | Start-up, s | Memory (PSS), GB |\n|---|--:|--:|")
        for name, server in servers.items():
            gigabytes = memory(server.process, "pss") / 1e9
            print(f"| {name} | {server.startup_seconds:.0f} | {gigabytes:.1f} |", flush=True)


def report(workload: str, turns: Turns) -> None:
    """Medians, and the range of the turns' ratios: the first server's rate to each other's."""
    ours = next(iter(turns.values()))
    for name, runs in turns.items():
        rate = statistics.median(run.tokens_per_second for run in runs)
        first = statistics.median(run.first_token_ms for run in runs)
        between = statistics.median(run.between_tokens_ms for run in runs)
        ratio = "" if runs is ours else paired_ratio(ours, runs)
        cells = f"{rate:,.1f} | {first:,.0f} | {between:.1f} | {ratio}"
        print(f"| {workload} | {name} | {cells} |", flush=True)


def paired_ratio(ours: list[Measurement], theirs: list[Measurement]) -> str:
    pairs = zip(ours, theirs, strict=True)
    ratios = [our.tokens_per_second / their.tokens_per_second for our, their in pairs]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--short", action="store_true", help="the workloads for a large model")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--model-impl",
        nargs="+",
        choices=["auto", "native", "transformers"],
        default=["auto"],
        help="a Hocket for each; ratios are the first one's",
    )
    parser.add_argument(
        "--checkout",
        action="append",
        type=Path,
        default=[],
        metavar="DIR",
        help="another Hocket's source, which runs at its defaults in this environment",
    )
    parser.add_argument("--vllm", type=Path, metavar="VENV", help="as scripts/test-vllm makes")
    parser.add_argument("--vllm-dtype", nargs="+", default=["bfloat16" if HAS_BF16 else "float32"])
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="its source, built in build/")
    parser.add_argument("--llama-cpp-dtype", nargs="+", default=["bf16" if HAS_BF16 else "f16"])
    arguments = parser.parse_args()
    for checkout in arguments.checkout:
        if not (checkout / "hocket/__main__.py").is_file():  # The installed one would run instead.
            parser.error(f"{checkout} is no checkout of Hocket")
    offered = SHORT_WORKLOADS if arguments.short else WORKLOADS
    if unknown := set(arguments.workload or []) - offered.keys():
        parser.error(f"--short has no workload {min(unknown)}")
    workloads = {name: offered[name] for name in arguments.workload or offered}

    host = workloads.pop("host", None)
    if workloads:
        checkpoint = Checkpoint.open(arguments.model)
        checkpoint.download_weights()
        tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
        question = tokenizer.encode("The capital of France is").ids
        vocab_size = describe(checkpoint).vocab_size
        model = arguments.model
        if os.path.isdir(model):
            model = os.path.abspath(model)
        run(arguments, Contest(model, workloads, vocab_size, question))
    if host:
        with tempfile.TemporaryDirectory() as folder:
            model = write_host_model(folder)
            run(arguments, Contest(model, {"host": host}, HOST_MODEL["vocab_size"]))


if __name__ == "__main__":
    main()
