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
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.harness import launches, options
from benchmarks.harness.engines import Settings, engines, greedy
from benchmarks.harness.turns import take_turns, timed
from hocket import Engine, EngineConfig, Result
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


def call(*command: str) -> None:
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
            call("ip", "netns", "add", node)
            stack.callback(call, "ip", "netns", "delete", node)
        pair = ["wire", "type", "veth", "peer", "wire", "netns", nodes[1]]
        call("ip", "-n", nodes[0], "link", "add", *pair)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            call("ip", "-n", node, "address", "add", f"{address}/30", "dev", "wire")
            for device in "wire", "lo":
                call("ip", "-n", node, "link", "set", device, "up")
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


def settings_of(arguments: argparse.Namespace) -> Settings:
    layout = "data_parallel_size" if arguments.data_parallel else "tensor_parallel_size"
    return {"model": arguments.model, layout: 2}


async def trial(engine: Engine, kind: str, rows: int, seed: int) -> tuple[float, list[float]]:
    """Seconds for a prompt of `rows` tokens on each rank, or a few steps of `rows` sequences.

    With them comes the logprob of each reply's first token.
    """
    total = rows * engine.config.data_parallel_size
    ids = random.Random(f"{rows} {seed}").choices(range(1000, 40_000), k=total)
    length = rows if kind == "prefill" else 1
    prompts = [ids[first : first + length] for first in range(0, total, length)]
    tokens = 1 if kind == "prefill" else DECODE_STEPS
    params = greedy(tokens, logprobs=0)
    jobs = [await engine.validator.completion(prompt, params) for prompt in prompts]
    seconds, result = await timed(Result.collect(engine.run(jobs)))
    return seconds, [choice.logprobs[0].logprob for choice in result.choices]


async def compare(by_mode: dict[str, Engine], kind: str, rows: int, count: int) -> dict[str, Any]:
    """The speed-ups over "off", and the share of its steps that "auto" split."""
    before = await by_mode["auto"].stats()
    trials = {mode: partial(trial, engine, kind, rows) for mode, engine in by_mode.items()}
    turns = await take_turns(trials, count)
    after = await by_mode["auto"].stats()
    seconds = {mode: np.array([took for took, _ in turns[mode]]) for mode in MODES}
    gaps = np.ptp([[logprobs for _, logprobs in turns[mode]] for mode in MODES], axis=0)
    if np.median(gaps) > LOGPROB_TOLERANCE:
        raise SystemExit(f"The modes disagree, by {gaps}")
    return {
        "auto_split": (after.split_steps - before.split_steps) / (after.steps - before.steps),
        "off_ms": 1000 * np.median(seconds["off"]),
        **{mode: np.median(seconds["off"] / seconds[mode]) for mode in ("on", "auto")},
    }


async def measure(arguments: argparse.Namespace, link: str) -> None:
    """Runs inside the first node, and prints a JSON line for each size."""
    modes = [{"micro_batching": mode} for mode in MODES]
    async with engines(settings_of(arguments), *modes) as started:
        for engine in started:
            await trial(engine, "prefill", 64, -1)
        by_mode = dict(zip(MODES, started, strict=True))
        for kind in "decode", "prefill":
            for rows in getattr(arguments, kind):
                figures = await compare(by_mode, kind, rows, arguments.turns)
                print(json.dumps({"link": link, "kind": kind, "rows": rows} | figures), flush=True)


async def trace(arguments: argparse.Namespace) -> None:
    async with Engine(EngineConfig(**settings_of(arguments), trace=arguments.trace)) as engine:
        await trial(engine, "prefill", 512, 0)


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--data-parallel", action="store_true", help="for a model with experts")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--decode", nargs="*", type=int, default=[2, 8, 32])
    parser.add_argument("--prefill", nargs="*", type=int, default=[16, 64, 256, 512, 1024])
    options.add_turns(parser, 5)
    only = "only trace one prefill on the first link"
    parser.add_argument("--trace", type=os.path.abspath, metavar="FILE", help=only)


def run(arguments: argparse.Namespace) -> None:
    if os.path.isdir(arguments.model):
        arguments.model = os.path.abspath(arguments.model)
    Checkpoint.open(arguments.model).download_weights()  # The nodes cannot reach the hub.
    RequestSettings(EngineConfig(arguments.model), Checkpoint.open(arguments.model))
    with cluster() as (nodes, environment):
        for link in arguments.links[:1] if arguments.trace else arguments.links:
            shaper = "tbf rate 1gbit burst 128kb latency 100ms" if link == "1gbit" else "pfifo"
            for node in nodes:
                call("tc", "-n", node, "qdisc", "replace", "dev", "wire", "root", *shaper.split())
            driver, variables = launches.program(__name__, json.dumps(vars(arguments)), link)
            variables |= {"HF_HUB_OFFLINE": "1"}
            inside = ["ip", "netns", "exec", nodes[0], *driver]
            subprocess.run(inside, env=environment | variables, check=True)


if __name__ == "__main__":  # as the driver in the first node
    given = argparse.Namespace(**json.loads(sys.argv[1]))
    uvloop.run(trace(given) if given.trace else measure(given, sys.argv[2]))
