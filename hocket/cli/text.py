"""`hocket generate` and `hocket chat`."""

import argparse
import asyncio
import sys
import threading
from concurrent.futures import Future

from hocket.actors.tasks import together
from hocket.cli.terminal import note, opened, show
from hocket.params import SamplingParams, check_params
from hocket.runtime.errors import InvalidRequestError

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "repetition_penalty": float,
    "seed": int,
}


def add_sampling_flags(parser: argparse.ArgumentParser, **defaults: float) -> None:
    for name, kind in _SAMPLING_FLAGS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            metavar="N" if kind is int else "X",
            default=defaults.get(name),
            help="default: %(default)s" if name in defaults else None,
        )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")


def _params(arguments: argparse.Namespace) -> SamplingParams:
    params = SamplingParams(
        **{name: getattr(arguments, name) for name in [*_SAMPLING_FLAGS, "stop"]}
    )
    check_params(params)  # before the wait for a model
    return params


async def generate(arguments: argparse.Namespace) -> None:
    """All prompts run at once. Each reply streams when those before it have been shown."""
    params = _params(arguments)
    async with opened(arguments) as engine:
        streams = [engine.generate(prompt, params) for prompt in arguments.prompts]
        firsts = await together(*(anext(stream) for stream in streams))
        for first, stream in zip(firsts, streams, strict=True):
            show(first.text)
            async for chunk in stream:
                show(chunk.text)
            show("\n")


async def chat(arguments: argparse.Namespace) -> None:
    params = _params(arguments)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    async with opened(arguments) as engine:
        note("Type a message. /clear forgets the conversation; Ctrl-D leaves.")
        history = opening
        while (line := await _read_line()) is not None:
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                reply = ""
                try:
                    async for chunk in engine.chat(asked, params):
                        reply += chunk.text
                        show(chunk.text)
                except InvalidRequestError as error:
                    if not sys.stdin.isatty():
                        raise
                    note(f"Not sent: {error}")
                    continue
                show("\n")
                history = [*asked, {"role": "assistant", "content": reply}]


async def _read_line() -> str | None:
    """None at the end of input. The thread is a daemon, so that Ctrl-C need not wait for Enter."""
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()
    unbuffered = open(sys.stdin.fileno(), "rb", 0, closefd=False)  # noqa: ASYNC230, SIM115
    threading.Thread(target=lambda: line.set_result(unbuffered.readline()), daemon=True).start()
    read = await asyncio.wrap_future(line)
    return read.decode("utf-8-sig").strip() if read else None
