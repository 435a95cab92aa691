"""Reads the lines of a chat from standard input, while the event loop runs."""

import asyncio
import importlib
import os
import sys
import termios
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress

_PROMPT = "> "


async def read_line() -> str | None:
    """None at the end of input. Raises `UnicodeError` for a line that is not UTF-8."""
    if sys.stdin.isatty() and os.isatty(1):
        line = await _edited_line()
    else:
        line = await _on_a_daemon(_plain_line)
    if line is None:
        return None
    line.encode()  # In some locales, `input` hands on the bytes that it cannot decode.
    return line.strip()


async def _edited_line() -> str | None:
    """With the arrow keys and a history. readline draws on standard output, and nowhere else."""
    with suppress(ImportError):  # Not every Python is built with it.
        importlib.import_module("readline")
    modes = termios.tcgetattr(sys.stdin)
    try:
        with redirect_stdout(sys.__stdout__):
            return await _on_a_daemon(lambda: input(_PROMPT))
    except EOFError:
        return None
    finally:
        with suppress(termios.error):  # The terminal has closed.
            # After a signal readline still waits, and would leave the terminal with no echo.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)


def _plain_line() -> str | None:
    if sys.stdin.isatty():
        print(_PROMPT, end="", file=sys.stderr, flush=True)
    # Python cannot exit while a thread holds the lock of a buffer.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
        line = unbuffered.readline()
    return line.decode("utf-8-sig") if line else None


async def _on_a_daemon(read: Callable[[], str | None]) -> str | None:
    """So that a signal need not wait for Enter."""
    line: Future[str | None] = Future()
    line.set_running_or_notify_cancel()

    def run() -> None:
        try:
            line.set_result(read())
        except Exception as error:
            line.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(line)
