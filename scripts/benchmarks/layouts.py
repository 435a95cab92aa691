"""A workload through each layout of a server, and through Ray Serve LLM, in paired turns.

`host` runs on the tiny model, and any other on SmolLM2-135M.
"""

import argparse

from benchmarks.harness import launches, options
from benchmarks.harness.checkpoints import SMALL_MODEL, tiny_settings
from benchmarks.harness.servers import Servers, warm_and_measure
from benchmarks.harness.tables import median_of, print_header, print_row, speed_ratio
from benchmarks.programs.serve_layouts import LAYOUTS, launch
from hocket import Client
from hocket.bench.measure import Measurement
from hocket.bench.remote import openai_stream
from hocket.bench.workloads import HOST_MODEL, WORKLOADS

PEER = "Ray Serve LLM"


def compare(servers: Servers, arguments: argparse.Namespace, is_native: bool) -> None:
    title = f"{arguments.workload}, {'`Client`' if is_native else 'OpenAI'}"
    workload = WORKLOADS[arguments.workload]

    async def trial(name: str, url: str, seed: int) -> Measurement:
        async with openai_stream(url) as api, Client(url) as client:
            generate = client.generate if is_native else api
            return await warm_and_measure(generate, workload, HOST_MODEL["vocab_size"], seed)

    names = arguments.layouts if is_native else [*arguments.layouts, PEER]
    turns = servers.take_turns(title, names, trial, arguments.turns)
    seconds = {name: [run.seconds for run in runs] for name, runs in turns.items()}
    print_header([title], ["Tokens/s", "First token, ms", f"This / {PEER}"])
    for name, runs in turns.items():
        rate = median_of(runs, "tokens_per_second")
        first = median_of(runs, "first_token_ms")
        ratio = speed_ratio(seconds[name], seconds[PEER]) if PEER in turns else ""
        print_row(name, f"{rate:,.0f}", f"{first:,.0f}", ratio)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", choices=["host", "chat", "single"], default="host")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options.add_turns(parser, 5)
    options.add_peers(parser, "ray-llm")


def run(arguments: argparse.Namespace) -> None:
    settings = tiny_settings() if arguments.workload == "host" else {"model": SMALL_MODEL}
    with Servers() as servers:
        for layout in arguments.layouts:
            servers.start(layout, launch(layout, settings, 1))
        if arguments.ray_llm:
            peer = launches.ray_llm(arguments.ray_llm, settings, ["serve"])
            servers.start(PEER, servers.enter_context(peer))
        compare(servers, arguments, is_native=False)
        compare(servers, arguments, is_native=True)
