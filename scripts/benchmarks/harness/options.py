"""The options that several benchmarks take."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.harness.checkpoints import SMALL_MODEL, tiny_settings

_FOLDERS = {
    "vllm": ("VENV", "an environment as scripts/test-vllm makes"),
    "ray-llm": ("VENV", "an environment as benchmarks/programs/ray_llm.py describes"),
    "llama-cpp": ("DIR", "its source, built in build/"),
}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMALL_MODEL, help="default: %(default)s")


def add_engine(parser: argparse.ArgumentParser, tiny: bool = True) -> None:
    """For `engine_settings`. `tiny` says that the benchmark needs no real weights."""
    also = "or tiny, for one layer of random weights; " if tiny else ""
    parser.add_argument("--model", default=SMALL_MODEL, help=also + "default: %(default)s")
    parser.add_argument("--settings", type=json.loads, default={}, help="the engine's, as JSON")


def engine_settings(arguments: argparse.Namespace, **usual: Any) -> dict[str, Any]:
    """`usual` are the benchmark's own, which --settings overrides."""
    model = tiny_settings() if arguments.model == "tiny" else {"model": arguments.model}
    return model | usual | arguments.settings


def add_turns(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--turns", type=int, default=default, help="default: %(default)s")


def add_peers(parser: argparse.ArgumentParser, *names: str) -> None:
    """A peer is measured if its folder is given."""
    for name in names:
        metavar, help = _FOLDERS[name]
        parser.add_argument(f"--{name}", type=_absolute, metavar=metavar, help=help)


def add_checkout(parser: argparse.ArgumentParser, help: str, **more: Any) -> None:
    parser.add_argument("--checkout", type=_checkout, metavar="DIR", help=help, **more)


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _checkout(text: str) -> Path:
    if not Path(text, "hocket/__main__.py").is_file():  # The installed one would run instead.
        raise argparse.ArgumentTypeError(f"{text} is no checkout of Hocket")
    return Path(text).resolve()
