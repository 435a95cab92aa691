"""A workload through each layout of a server, and through Ray Serve LLM, in paired turns.

`host` runs on the tiny model, and any other on SmolLM2-135M.
"""

import argparse
import statistics
from contextlib import ExitStack

import peers
import uvloop
from serve_layouts import LAYOUTS, launch
from turns import (
    Failures,
    print_header,
    print_row,
    speed_ratio,
    start_paused,
    take_turns,
    unwind_on_sigterm,
)

from hocket import Client
from hocket.bench.measure import Measurement, measure, warm_up
from hocket.bench.remote import openai_stream
from hocket.bench.server import Server
from hocket.bench.workloads import HOST_MODEL, WORKLOADS, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "Ray Serve LLM"
VOCABULARY = HOST_MODEL["vocab_size"]


async def time_once(url: str, workload: Workload, seed: int, is_native: bool) -> Measurement:
    async with openai_stream(url) as api, Client(url) as client:
        generate = client.generate if is_native else api
        await warm_up(generate, workload, VOCABULARY)
        return await measure(generate, workload, workload.prompts(VOCABULARY, seed))


def compare(
    servers: dict[str, Server], arguments: argparse.Namespace, is_native: bool, failures: Failures
) -> None:
    title = f"{arguments.workload}, {'`Client`' if is_native else 'OpenAI'}"
    workload = WORKLOADS[arguments.workload]

    def trial(name: str, seed: int) -> Measurement:
        return uvloop.run(time_once(servers[name].url, workload, seed, is_native))

    turns = take_turns(title, servers, trial, arguments.turns, failures)
    seconds = {name: [run.seconds for run in runs] for name, runs in turns.items()}
    print_header([title], ["Tokens/s", "First token, ms", f"This / {PEER}"])
    for name, runs in turns.items():
        rate = statistics.median(run.tokens_per_second for run in runs)
        first = statistics.median(run.first_token_ms for run in runs)
        ratio = speed_ratio(seconds[name], seconds[PEER]) if PEER in turns else ""
        print_row(name, f"{rate:,.0f}", f"{first:,.0f}", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["host", "chat", "single"], default="host")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--turns", type=int, default=5)
    peers.add_ray_llm_option(parser)
    peers.add_cache_option(parser)
    arguments = parser.parse_args()
    unwind_on_sigterm()
    settings = {"model": MODEL}
    if arguments.workload == "host":
        settings = {"model": peers.host_model(arguments.cache), "load_format": "dummy"}
    failures = Failures()
    with ExitStack() as stack:
        ours = {
            layout: start_paused(layout, launch(layout, settings, 1), stack)
            for layout in arguments.layouts
        }
        theirs = {}
        if arguments.ray_llm:
            peer = stack.enter_context(peers.ray_llm(arguments.ray_llm, settings, ["serve"]))
            theirs[PEER] = start_paused(PEER, peer, stack)
        compare(ours | theirs, arguments, False, failures)
        compare(ours, arguments, True, failures)
    failures.exit()


if __name__ == "__main__":
    main()
