"""Times each feature through HTTP, `Client`, `Engine` and a batch job, with a peer beside it.

Each is timed on a small input and on one ten times larger, with fresh prompts at every turn, after
its replies are checked. Features are rows of benchmarks/features/table.py.

    python scripts/bench.py features --vllm VENV
    python scripts/bench.py features --features top-p grammar --sizes large --interfaces http
"""

import argparse

from benchmarks.features.table import FEATURES, LOADING, Setup
from benchmarks.features.timing import INTERFACES, Timing, print_columns
from benchmarks.harness import options
from benchmarks.harness.servers import Servers
from benchmarks.harness.tables import survived


def time_setup(setup: Setup, arguments: argparse.Namespace) -> None:
    own = {name: feature for name, feature in FEATURES.items() if feature.setup is setup}
    chosen = {name: feature for name, feature in own.items() if name in arguments.features}
    served = list(chosen.values())
    loading = [size for size in arguments.sizes if LOADING[size] is setup]
    times_loading = bool(loading) and "loading" in arguments.features
    if times_loading:
        served.insert(0, next(iter(own.values())))
    if not served:
        return
    with survived(setup.name), Servers() as servers:
        timing = Timing(setup, arguments, servers)
        timing.start(served, times_loading)
        if times_loading:
            timing.report_loading(loading[0], served[0])
        for name, feature in chosen.items():
            timing.time(name, feature)


def add_options(parser: argparse.ArgumentParser) -> None:
    usual = ["loading", *(name for name, feature in FEATURES.items() if feature.by_default)]
    parser.add_argument(
        "--features",
        nargs="+",
        choices=["loading", *FEATURES],
        default=usual,
        help=f"default: {' '.join(usual)}",
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--sizes", nargs="+", choices=LOADING, default=list(LOADING))
    options.add_turns(parser, 3)
    peer = parser.add_mutually_exclusive_group()
    options.add_peers(peer, "vllm")
    options.add_checkout(peer, "another Hocket's source, to be the peer")


def run(arguments: argparse.Namespace) -> None:
    print_columns("the checkout" if arguments.checkout else "vLLM")
    for setup in dict.fromkeys(feature.setup for feature in FEATURES.values()):
        time_setup(setup, arguments)
