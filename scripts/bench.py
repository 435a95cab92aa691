"""Runs one of the benchmarks of docs/performance.md. `bench.py NAME --help` gives its method.

Tables go to standard output, and progress to standard error.
"""

import argparse
import importlib
import inspect
import os
import signal
import sys

import uvloop
from benchmarks.harness.tables import FAILURES

# Only the chosen one is imported: each needs other packages, and `compare` must not load torch.
BENCHMARKS = {
    "compare": ("compare.main", "the workloads beside vLLM, llama.cpp or another Hocket"),
    "transformers": ("beside_transformers", "Engine beside transformers' generate"),
    "layouts": ("layouts", "each layout of a server, and Ray Serve LLM"),
    "accuracy": ("accuracy", "logprobs against those of fp32"),
    "features": ("features.main", "each feature through each interface"),
    "apis": ("apis", "text and forced calls through each API"),
    "encoders": ("encoders", "images, encoder-decoders and encoders"),
    "link": ("link", "split steps on two nodes"),
    "plot": ("plot", "the pictures in docs/"),
    "sparsity": ("sparsity", "double sparsity's speed and quality"),
    "host": ("host", "the host's cost of a decode step"),
    "gains": ("gains", "what drafts, grammars, stages, fp8 KV and the same bits gain or cost"),
    "grpo": ("grpo", "training with TRL"),
    "adapters": ("adapters", "several adapters in one step"),
    "updates": ("updates", "the pause for new weights"),
    "sleep": ("sleep", "what sleeping gives back"),
    "fairness": ("fairness", "small requests behind a big one"),
    "replicas": ("replicas", "routing, disaggregation, and one driver's rate"),
    "data": ("data", "the Ray Data stage"),
    "batch-memory": ("batch_memory", "a batch job's memory by its rows"),
    "gpu": ("gpu.main", "real shapes against a card's limits"),
}


def main() -> None:
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=as_written)
    commands = parser.add_subparsers(required=True, metavar="NAME")
    for name, (path, summary) in BENCHMARKS.items():
        command = commands.add_parser(name, help=summary, formatter_class=as_written)
        if sys.argv[1:2] == [name]:
            benchmark = importlib.import_module(f"benchmarks.{path}")
            command.description = benchmark.__doc__
            benchmark.add_options(command)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or paused servers would stay.
    if inspect.iscoroutinefunction(benchmark.run):
        uvloop.run(benchmark.run(arguments))
    else:
        benchmark.run(arguments)
    sys.exit("\n".join(FAILURES) or None)


if __name__ == "__main__":
    os.environ |= {"RAY_ADDRESS": "local", "HF_HUB_DISABLE_TELEMETRY": "1"}
    main()
