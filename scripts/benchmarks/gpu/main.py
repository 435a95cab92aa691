"""The GPU benchmarks: random weights in real shapes. `scripts/gpu-check` runs each row.

The aims beside the figures are for one H100.
"""

import argparse

import torch

from benchmarks.gpu import requests, settings, steps
from benchmarks.gpu.card import Card

ROWS = {
    "llama-8b": steps.llama_8b,
    "top-p": steps.top_p,
    "llama-1b": steps.llama_1b,
    "hosted": steps.hosted,
    "experts": steps.experts,
    "latent": steps.latent,
    "recurrent": steps.recurrent,
    "sparse": steps.sparse,
    "link": steps.link,
    "qwen": requests.qwen,
    "quantised": settings.quantised,
    "packed": settings.packed,
    "bits": settings.bits,
    "adapters": settings.adapters,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--rehearse", action="store_true", help="with tiny shapes on the CPU")


async def run(arguments: argparse.Namespace) -> None:
    if not (arguments.rehearse or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU. --rehearse tries the rows on the CPU.")
    for row in arguments.rows:
        await ROWS[row](Card(arguments.rehearse))
