"""Results go to standard output; progress and logs go to standard error."""

import argparse
import logging
import os
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    redirect_stdout,
    suppress,
)
from contextvars import ContextVar
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from hocket.cli.flags import api_key, engine_config, is_url
from hocket.client import Client
from hocket.engine import Engine
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import InvalidRequestError

_RESULTS: ContextVar[TextIO] = ContextVar("results")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text that cannot drive a terminal: control characters are spelt out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str) -> None:
    """A file or a pipe gets exactly the text."""
    results = _RESULTS.get(sys.stdout)
    try:
        print(plain(text) if results.isatty() else text, end="", file=results, flush=True)
    except OSError as error:
        # Python's exit would try to write the same text again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
        raise OSError(error.errno, error.strerror, "standard output") from error


@contextmanager
def results_only() -> Iterator[None]:
    """Keeps standard output for `show`. Ray prints there when one of its workers dies."""
    before = _RESULTS.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _RESULTS.reset(before)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


class _Stages(logging.Handler):
    """Shows the engine's log: the current stage beside a spinner while there is one."""

    def __init__(self) -> None:
        super().__init__()
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        console = Console(stderr=True)
        self.progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self.progress.add_task("Starting")

    def emit(self, record: logging.LogRecord) -> None:
        is_stage = record.levelno == logging.INFO and not getattr(record, "lasting", False)
        if is_stage and self.progress.live.is_started:
            self.progress.update(self._task, description=plain(record.getMessage()))
        else:
            note(record.getMessage())


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A full disk or a closed pipe must not stop a server.
            note(self.format(record))


def timestamped_log() -> None:
    """For a command that has started, and goes on for long."""
    lines = _Lines()
    lines.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("hocket").handlers = [lines]


@contextmanager
def progress() -> Iterator[None]:
    """Shows the stages of a start, and leaves warnings switched on."""
    stages = _Stages()
    logging.getLogger("hocket").handlers = [stages]
    with stages.progress:
        yield


@asynccontextmanager
async def started(config: EngineConfig) -> AsyncIterator[Engine]:
    async with AsyncExitStack() as stack:
        with progress():
            engine = await stack.enter_async_context(Engine(config))
        yield engine


@asynccontextmanager
async def opened(arguments: argparse.Namespace) -> AsyncIterator[Engine | Client]:
    """A client if the command names a URL, and otherwise an engine."""
    if not is_url(arguments):
        async with started(engine_config(arguments)) as engine:
            yield engine
        return
    name = vars(arguments).get("served_model_name")
    async with Client(arguments.model, api_key(arguments), model=name) as client:
        try:
            yield client
        except InvalidRequestError as error:
            if str(error).startswith("model: is required"):
                raise ValueError(f"{error}; choose one with --served-model-name") from None
            raise
