"""`hocket generate` and `hocket chat`."""

import argparse
import asyncio
import itertools
import logging
import signal
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress

from hocket.actors.tasks import off_loop, together
from hocket.cli.flags import engine_config, is_url
from hocket.cli.lines import read_line
from hocket.cli.terminal import note, opened, progress, show
from hocket.engine.resolve import resolve_config
from hocket.outputs import Chunk
from hocket.params import SamplingParams, check_params
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import InvalidRequestError

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "repetition_penalty": float,
    "seed": int,
}
_GREETING = "Type a message. /clear forgets the conversation; Ctrl-C stops a reply; Ctrl-D leaves."


def add_sampling_flags(parser: argparse.ArgumentParser, **defaults: float) -> None:
    for name, kind in _SAMPLING_FLAGS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            dest=f"sampling_{name}",  # `seed` is an engine setting too.
            type=kind,
            metavar="N" if kind is int else "X",
            default=defaults.get(name),
            help="default: %(default)s" if name in defaults else None,
        )
    parser.add_argument("--lora", metavar="NAME", help="of an adapter that is loaded")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")


def _params(arguments: argparse.Namespace) -> SamplingParams:
    given = {name: getattr(arguments, f"sampling_{name}") for name in _SAMPLING_FLAGS}
    params = SamplingParams(**given, stop=arguments.stop, lora=arguments.lora)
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


async def chat(arguments: argparse.Namespace) -> int:
    """A script that sent a line which could not be read learns of it by the exit status."""
    params = _params(arguments)
    if not is_url(arguments):
        await _check_template(engine_config(arguments))
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    at_terminal = sys.stdin.isatty()
    status = 0
    async with opened(arguments) as engine:
        note(_GREETING)
        history = opening
        for number in itertools.count(1):
            try:
                line = await read_line()
            except UnicodeError:
                note(f"Not sent: line {number} is not UTF-8 text")
                status = 0 if at_terminal else 1
                continue
            if line is None:
                break
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply = await _show_reply(engine.chat(asked, params))
                except InvalidRequestError as error:
                    if not at_terminal:
                        raise
                    note(f"Not sent: {error}")
                    continue
                if reply is not None:
                    history = [*asked, {"role": "assistant", "content": reply}]
    return status


async def _check_template(config: EngineConfig) -> None:
    """Before the wait for a model."""
    logging.disable(logging.WARNING)  # The engine's start gives the same ones.
    try:
        with progress():
            settings = (await off_loop(resolve_config, config)).request_settings
    finally:
        logging.disable(logging.NOTSET)
    if settings.tokenizer is None:
        raise ValueError(
            f"{config.model} has no tokenizer to chat with: {settings.why_no_tokenizer}"
        )
    if settings.template is None:
        raise ValueError(
            f"{config.model} has no chat template; use `hocket generate`, or give --chat-template"
        )


async def _show_reply(chunks: AsyncGenerator[Chunk, None]) -> str | None:
    """As much as was shown; None if Ctrl-C came before any of it."""
    reply = ""
    async with _until_ctrl_c() as stop, aclosing(chunks):
        async for chunk in chunks:
            reply += chunk.text
            show(chunk.text)
    show("\n")
    return None if stop.expired() and not reply else reply


@asynccontextmanager
async def _until_ctrl_c() -> AsyncIterator[asyncio.Timeout]:
    """At a terminal, Ctrl-C ends only this block. In a script it ends the command, as ever."""
    loop = asyncio.get_running_loop()
    stop = asyncio.timeout(None)

    def expire() -> None:
        with suppress(RuntimeError):  # The block has just ended.
            stop.reschedule(loop.time())

    with ExitStack() as stack:
        if sys.stdin.isatty():
            before = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(expire))
            stack.callback(signal.signal, signal.SIGINT, before)
        try:
            async with stop:
                yield stop
        except TimeoutError:
            if not stop.expired():
                raise
