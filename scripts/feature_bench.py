"""Times each feature through HTTP, `Client`, `Engine` and a batch job, with vLLM beside it.

Each is timed on a small input and on one ten times larger, with fresh prompts at every turn, after
its replies are checked. The table goes to standard output. Features are rows of features/table.py.

    python scripts/feature_bench.py --vllm VENV
    python scripts/feature_bench.py --features top-p grammar --sizes large --interfaces http
    python scripts/feature_bench.py --gains     # of drafts, stages, fp8 KV and the same bits
"""

import argparse
import os
from contextlib import ExitStack

import peers
import uvloop
from features.bench import INTERFACES, Bench, print_columns
from features.gains import GAINS
from features.table import FEATURES, LOADING, Setup
from turns import Failures, unwind_on_sigterm


def time_setup(setup: Setup, arguments: argparse.Namespace, failures: Failures) -> None:
    own = {name: feature for name, feature in FEATURES.items() if feature.setup is setup}
    chosen = {name: feature for name, feature in own.items() if name in arguments.features}
    served = list(chosen.values())
    loading = [size for size in arguments.sizes if LOADING[size] is setup]
    times_loading = bool(loading) and "loading" in arguments.features
    if times_loading:
        served.insert(0, next(iter(own.values())))
    if not served:
        return
    with failures.survived(setup.name), ExitStack() as stack:
        bench = Bench(setup, arguments.interfaces, arguments.vllm, arguments.cache, failures)
        bench.start(served, stack, times_loading)
        if times_loading:
            bench.report_loading(loading[0])
        for name, feature in chosen.items():
            bench.time(name, feature, arguments.sizes, arguments.turns)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = ["loading", *(name for name, feature in FEATURES.items() if feature.by_default)]
    parser.add_argument(
        "--features", nargs="+", choices=["loading", *FEATURES], help=f"default: {' '.join(usual)}"
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--sizes", nargs="+", choices=LOADING, default=list(LOADING))
    parser.add_argument("--turns", type=int, default=3, help="of HTTP and vLLM")
    parser.add_argument(
        "--gains",
        nargs="*",
        choices=GAINS,
        help="time Hocket with and without these, or all of them, instead of the default features",
    )
    peers.add_vllm_option(parser)
    peers.add_cache_option(parser)
    arguments = parser.parse_args()
    if arguments.gains is None:
        arguments.features = arguments.features or usual
    else:
        arguments.gains = arguments.gains or list(GAINS)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["RAY_ADDRESS"] = "local"
    unwind_on_sigterm()
    failures = Failures()
    if arguments.features:
        print_columns()
        for setup in dict.fromkeys(feature.setup for feature in FEATURES.values()):
            time_setup(setup, arguments, failures)
    for name in arguments.gains or []:
        with failures.survived(name):
            uvloop.run(GAINS[name]())
    failures.exit()


if __name__ == "__main__":
    main()
