"""`micro_batching` off, on and auto, on a Ray cluster of two nodes. It needs root and iproute2.

Each node is a network namespace with its own half of the cores, one address and no default route.
A veth pair joins them: held to 1 Gbit/s, then unshaped. Modes are measured in interleaved turns.
With --data-parallel the nodes are attention ranks, and each gets the stated rows.
Ray warns that it finds no route to the outside; that is as intended.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from hocket import Engine, EngineConfig, Result, SamplingParams
from hocket.actors.hosts.ray_cluster import private_environment
from hocket.bench.server import end_family
from hocket.engine.request_settings import RequestSettings
from hocket.models.weights.checkpoint import Checkpoint

ADDRESSES = "10.213.0.1", "10.213.0.2"
MODES = "off", "on", "auto"
LINKS = "1gbit", "unshaped"
DECODE_STEPS = 4
# Of the median reply. In bf16 a near tie, of tokens or of experts, may go either way.
LOGPROB_TOLERANCE = 0.15


def run(*command: str) -> None:
    subprocess.run(command, check=True)


@contextmanager
def cluster() -> Iterator[tuple[list[str], dict[str, str]]]:
    """The two namespaces, and the variables that a driver in the first one needs."""
    nodes = [f"hocket{os.getpid()}{side}" for side in "ab"]
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        environment = os.environ | stack.enter_context(private_environment())
        environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "GLOO_SOCKET_IFNAME": "wire",
            # A head that `ray start` runs reports even that reports are off.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        for node in nodes:
            run("ip", "netns", "add", node)
            stack.callback(run, "ip", "netns", "delete", node)
        pair = ["wire", "type", "veth", "peer", "wire", "netns", nodes[1]]
        run("ip", "-n", nodes[0], "link", "add", *pair)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            run("ip", "-n", node, "address", "add", f"{address}/30", "dev", "wire")
            for device in "wire", "lo":
                run("ip", "-n", node, "link", "set", device, "up")
        head = ["--head", "--port", "6379", "--include-dashboard=false"]
        for index, role in enumerate([head, ["--address", f"{ADDRESSES[0]}:6379"]]):
            pinned = ["taskset", "-c", ",".join(map(str, cores[index::2]))]
            ray = [str(Path(sys.executable).with_name("ray")), "start", "--block", *role]
            ray += ["--node-ip-address", ADDRESSES[index], "--num-cpus", "1", "--num-gpus", "0"]
            command = ["ip", "netns", "exec", nodes[index], *pinned, *ray]
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            stack.callback(end_family, process.pid)
            if not any("block forever" in line for line in process.stdout):
                raise SystemExit(f"Ray did not start in {nodes[index]}")
        yield nodes, environment | {"RAY_ADDRESS": f"{ADDRESSES[0]}:6379"}


def configured(arguments: argparse.Namespace, **settings: Any) -> EngineConfig:
    layout = "data_parallel_size" if arguments.data_parallel else "tensor_parallel_size"
    return EngineConfig(arguments.model, **{layout: 2} | settings)


async def timed(engine: Engine, kind: str, rows: int, seed: int) -> tuple[float, list[float]]:
    """Seconds for a prompt of `rows` tokens on each rank, or a few steps of `rows` sequences.

    With them comes the logprob of each reply's first token.
    """
    total = rows * engine.config.data_parallel_size
    ids = random.Random(f"{rows} {seed}").choices(range(1000, 40_000), k=total)
    length = rows if kind == "prefill" else 1
    prompts = [ids[first : first + length] for first in range(0, total, length)]
    tokens = 1 if kind == "prefill" else DECODE_STEPS
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=0)
    jobs = [await engine.validator.completion(prompt, params) for prompt in prompts]
    began = time.perf_counter()
    result = await Result.collect(engine.run(jobs))
    return time.perf_counter() - began, [choice.logprobs[0].logprob for choice in result.choices]


async def measure(arguments: argparse.Namespace) -> None:
    """Runs inside the first node, and prints a JSON line for each size."""
    async with AsyncExitStack() as stack:
        engines = {}
        for mode in MODES:
            config = configured(arguments, micro_batching=mode)
            engines[mode] = await stack.enter_async_context(Engine(config))
            await timed(engines[mode], "prefill", 64, -1)
        sizes = [("decode", rows) for rows in arguments.decode]
        for kind, rows in sizes + [("prefill", rows) for rows in arguments.prefill]:
            seconds = {mode: [] for mode in MODES}
            before = await engines["auto"].stats()
            gaps = []
            for repeat in range(arguments.repeats):
                outputs = []
                for mode in MODES[repeat % 3 :] + MODES[: repeat % 3]:
                    took, logprobs = await timed(engines[mode], kind, rows, repeat)
                    seconds[mode].append(took)
                    outputs.append(logprobs)
                gaps += np.ptp(outputs, axis=0).tolist()
            if statistics.median(gaps) > LOGPROB_TOLERANCE:
                raise SystemExit(f"The modes disagree, by {gaps}")
            after = await engines["auto"].stats()
            row = {"link": arguments.inside, "kind": kind, "rows": rows}
            steps = after.steps - before.steps
            row["auto_split"] = (after.split_steps - before.split_steps) / steps
            row["off_ms"] = 1000 * statistics.median(seconds["off"])
            for mode in "on", "auto":
                pairs = zip(seconds["off"], seconds[mode], strict=True)
                row[mode] = statistics.median(off / other for off, other in pairs)
            print(json.dumps(row), flush=True)


async def trace(arguments: argparse.Namespace) -> None:
    async with Engine(configured(arguments, trace=arguments.trace)) as engine:
        await timed(engine, "prefill", 512, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data-parallel", action="store_true", help="for a model with experts")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--decode", nargs="*", type=int, default=[2, 8, 32])
    parser.add_argument("--prefill", nargs="*", type=int, default=[16, 64, 256, 512, 1024])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--trace", metavar="FILE", help="only trace one prefill on the first link")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        uvloop.run((trace if arguments.trace else measure)(arguments))
        return
    Checkpoint.open(arguments.model).download_weights()  # The nodes cannot reach the hub.
    RequestSettings(EngineConfig(arguments.model), Checkpoint.open(arguments.model))
    with cluster() as (nodes, environment):
        for link in arguments.links[:1] if arguments.trace else arguments.links:
            shaper = "tbf rate 1gbit burst 128kb latency 100ms" if link == "1gbit" else "pfifo"
            for node in nodes:
                run("tc", "-n", node, "qdisc", "replace", "dev", "wire", "root", *shaper.split())
            driver = ["ip", "netns", "exec", nodes[0], sys.executable, *sys.argv, "--inside", link]
            subprocess.run(driver, env=environment | {"HF_HUB_OFFLINE": "1"}, check=True)


if __name__ == "__main__":
    main()
