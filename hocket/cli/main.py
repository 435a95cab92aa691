"""The command's entry point. A mistake gets one message and a non-zero exit."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Any

import uvloop
from huggingface_hub import constants as hub_constants

from hocket.bench.workloads import WORKLOADS
from hocket.cli import batch, bench, calibrate, check, serve, text
from hocket.cli.flags import add_engine_flags
from hocket.cli.parser import CommandParser
from hocket.cli.terminal import note, results_only
from hocket.runtime.errors import EngineError, OverloadedError
from hocket.serve.arguments import LOG_LEVELS, read_log_level

_VLLM_HELP = (
    "vLLM's flags and spellings work too. Each is honoured, noted as having no effect, or refused: "
    "--help=all lists them, and --help=WORD those with WORD in their names."
)
_ALIASES = {"batch": ["run-batch"]}  # vLLM's


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hocket", description="LLM inference on Ray.")
    release = version("hocket")
    parser.add_argument("-v", "--version", action="version", version=release)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)

    def command(
        name: str, run: object, about: str, usage: str = "", url: bool = True, **model: Any
    ) -> argparse.ArgumentParser:
        usage = f"%(prog)s {'MODEL_OR_URL' if url else 'MODEL'}{usage} [flags]"
        sub = commands.add_parser(
            name,
            aliases=_ALIASES.get(name, []),
            help=about,
            description=about,
            usage=usage,
            epilog=_VLLM_HELP,
        )
        sub.set_defaults(run=run)
        sub.add_argument("--version", action="version", version=release)
        sub.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
        if url:
            sub.add_argument("model", metavar="MODEL_OR_URL", help="hub id, folder or server")
            sub.add_argument("--api-key", metavar="KEY", help="default: $HOCKET_API_KEY")
        else:
            sub.add_argument("model", metavar="MODEL", help="hub id or folder", **model)
        sub.add_argument(
            "--log-level", type=str.lower, choices=LOG_LEVELS, default="info", help="default: info"
        )
        # Where the command makes the requests, --seed is theirs.
        add_engine_flags(sub, without=["seed"] if name in ("generate", "chat") else [])
        return sub

    sub = command("generate", text.generate, "Continue each prompt.", " PROMPT...")
    sub.add_argument("prompts", metavar="PROMPT", nargs="+")
    text.add_sampling_flags(sub, max_tokens=64, temperature=0)

    sub = command("chat", text.chat, "Talk with a model.")
    sub.add_argument("--system", metavar="TEXT", help="the system message")
    text.add_sampling_flags(sub)

    sub = command(
        "serve", serve.serve, "Serve OpenAI's and Anthropic's APIs.", "...", url=False, nargs="?"
    )
    sub.add_argument("more_models", nargs="*", metavar="MODEL", help="others, behind the same URL")
    sub.add_argument("--models", metavar="FILE", help="a list of models' settings, in YAML or JSON")
    sub.add_argument(
        "--allowed-origins",
        nargs="+",
        default=(),
        metavar="ORIGIN",
        help="of the web pages that may call it; default: none",
    )
    sub.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    sub.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0: any")
    sub.add_argument(
        "--api-key", nargs="+", metavar="KEY", help="guards the API; or $HOCKET_API_KEY"
    )
    sub.add_argument(
        "--admin-key", metavar="KEY", help="for updates, adapters and sleep; or $HOCKET_ADMIN_KEY"
    )

    sub = command("batch", batch.batch, "Answer a file of OpenAI batch requests.", " -i IN -o OUT")
    sub.add_argument(
        "-i", "--input", "--input-file", required=True, help="JSON rows: a path or an fsspec URL"
    )
    sub.add_argument(
        "-o", "--output", "--output-file", required=True, help="the same; a second run resumes it"
    )

    command("check", check.check, "Compare this machine's results with transformers'.", url=False)

    about = "Write a channel file for double sparsity."
    sub = command("calibrate", calibrate.calibrate, about, " -o FILE", url=False)
    sub.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    sub.add_argument("--text", metavar="FILE", help="in UTF-8; default: Python's help topics")
    sub.add_argument(
        "--tokens",
        type=int,
        default=8192,
        metavar="N",
        help="the most to read; default: %(default)s",
    )

    sub = command("bench", bench.bench, "Measure speed on the standard workloads.")
    sub.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    sub.add_argument("--json", action="store_true", help="print one JSON object a workload")
    return parser


async def _run(arguments: argparse.Namespace) -> int:
    """SIGTERM unwinds the command as Ctrl-C does, so that its engine closes."""
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await arguments.run(arguments) or 0


def _prepare(arguments: argparse.Namespace) -> None:
    for line in arguments.notes:
        note(f"hocket: {line}")
    logging.getLogger("hocket").setLevel(read_log_level(arguments.log_level))
    os.environ.update(arguments.environment)
    if cache := arguments.environment.get("HF_HUB_CACHE"):
        hub_constants.HF_HUB_CACHE = cache  # This process read the variable as it started.
    if "HF_TOKEN" in arguments.environment:  # Ray records the command line.
        from hocket.actors.hosts.ray_internals import set_command_line

        set_command_line("hocket")


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    _prepare(arguments)
    try:
        with results_only():
            return uvloop.run(_run(arguments))
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, EngineError, OverloadedError) as error:
        note(f"hocket: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
