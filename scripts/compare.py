"""Hocket beside vLLM and llama.cpp on the CPU, each behind its own OpenAI server.

Servers run in turn, never together. A peer is measured if its option is given.
"""

import argparse
import ctypes.util
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import uvloop

from hocket import SamplingParams
from hocket.bench.measure import Measurement, measure, warm_up
from hocket.bench.remote import openai_stream
from hocket.bench.server import memory, served
from hocket.bench.workloads import HOST_MODEL, WORKLOADS, write_host_model
from hocket.models.checkpoint import Checkpoint
from hocket.models.spec import read_spec
from hocket.profile import Profile

Launch = tuple[list[str], dict[str, str]]


def launches(
    arguments: argparse.Namespace, model: str, scratch: Path
) -> Iterator[tuple[str, Launch]]:
    dummy = ["--load-format", "dummy"] if model != arguments.model else []
    cores = sorted(os.sched_getaffinity(0))
    if "hocket" not in arguments.skip:
        yield "hocket", ([sys.executable, "-m", "hocket", "serve", model, *dummy], {})
    if arguments.vllm:
        entry = "vllm.entrypoints.launchers.api_server.entry"
        command = [f"{arguments.vllm}/bin/python", "-m", entry, "--model", model, *dummy]
        preloads = [
            ctypes.util.find_library("tcmalloc_minimal"),
            *arguments.vllm.glob("lib/libiomp5.so"),
        ]
        environment = {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
            "LD_PRELOAD": ":".join(str(library) for library in preloads if library),
            # It must report nothing, and listen on loopback only.
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        yield "vllm", ([*command, "--dtype", arguments.vllm_dtype], environment)
    if arguments.llama_cpp and not dummy:
        gguf = scratch / "model.gguf"
        if not gguf.exists():
            folder = Checkpoint.open(model).path("config.json").parent
            convert = [arguments.llama_cpp / "convert_hf_to_gguf.py", folder, "--outtype", "f16"]
            python = arguments.vllm / "bin/python" if arguments.vllm else sys.executable
            subprocess.run(
                [python, *convert, "--outfile", gguf], check=True, stderr=subprocess.DEVNULL
            )
        flags = f"--offline -t {len(cores)} -tb {len(cores)} -np 16 -c 20480 --cache-ram 0".split()
        server = arguments.llama_cpp / "build/bin/llama-server"
        yield "llama.cpp", ([str(server), "-m", str(gguf), *flags], {})


async def run_workloads(
    url: str, names: list[str], vocab: int, repeats: int, known: list[int] | None
) -> dict[str, list[Measurement]]:
    results = defaultdict(list)
    async with openai_stream(url) as generate:
        if known:
            chunks = generate(known, SamplingParams(max_tokens=2, temperature=0))
            if "Paris" not in (text := "".join([chunk.text async for chunk in chunks])):
                raise SystemExit(f"{url} says that the capital of France is {text!r}")
        for name in names:
            workload = WORKLOADS[name]
            await warm_up(generate, workload, vocab)
            for _ in range(repeats):
                prompts = workload.prompts(vocab, secrets.randbits(32))
                results[name].append(await measure(generate, workload, prompts))
                print(name, results[name][-1], file=sys.stderr, flush=True)
    return results


def report(
    runs: dict[str, dict[str, list[Measurement]]], costs: dict[str, list[list[float]]]
) -> None:
    """Medians, as Markdown tables."""
    print("| Workload | Server | Tokens/s | First token, ms | Between tokens, ms | Hocket / this |")
    print("|---|---|--:|--:|--:|--:|")
    for name, servers in runs.items():
        fields = "tokens_per_second", "first_token_ms", "between_tokens_ms"
        medians = {
            server: [statistics.median(getattr(run, field) for run in found) for field in fields]
            for server, found in servers.items()
        }
        for server, (rate, first, between) in medians.items():
            ratio = f"{medians['hocket'][0] / rate:.2f}" if server != "hocket" in medians else ""
            print(f"| {name} | {server} | {rate:,.1f} | {first:,.0f} | {between:.1f} | {ratio} |")
    print("\n| Server | Start-up, s | Resident, GB | Counting shared pages once, GB |")
    print("|---|--:|--:|--:|")
    for server, found in costs.items():
        seconds, rss, pss = map(statistics.median, zip(*found, strict=True))
        print(f"| {server} | {seconds:.0f} | {rss / 1e9:.2f} | {pss / 1e9:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", type=Path, metavar="VENV", help="as scripts/test-vllm makes")
    parser.add_argument("--vllm-dtype", default="float32")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="its source, built in build/")
    parser.add_argument("--skip", nargs="*", choices=["hocket"], default=[])
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each server gets")
    parser.add_argument("--repeats", type=int, default=2, help="of each workload in a turn")
    arguments = parser.parse_args()

    checkpoint, names = Checkpoint.open(arguments.model), arguments.workload or list(WORKLOADS)
    checkpoint.download_weights()
    known = uvloop.run(Profile(checkpoint, None).tokenizer.encode("The capital of France is"))
    runs, costs = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        real = [name for name in names if name != "host"]
        plans = [(arguments.model, real, read_spec(checkpoint).vocab_size, known)] if real else []
        if "host" in names:
            plans.append((write_host_model(folder), ["host"], HOST_MODEL["vocab_size"], None))
        for model, workloads, vocab, question in plans * arguments.rounds:
            for server, launch in launches(arguments, model, Path(folder)):
                print(f"Starting {server}", file=sys.stderr, flush=True)
                with served(*launch) as up:
                    work = run_workloads(up.url, workloads, vocab, arguments.repeats, question)
                    for name, found in uvloop.run(work).items():
                        runs[name][server] += found
                    if question:
                        sizes = memory(up.process), memory(up.process, "pss")
                        costs[server].append([up.startup_seconds, *sizes])
    report(runs, costs)


if __name__ == "__main__":
    main()
