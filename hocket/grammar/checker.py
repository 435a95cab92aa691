"""Checks grammars in processes of their own, where a bad one can stall and crash nothing else."""

import asyncio
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from hocket.grammar import trial
from hocket.runtime.errors import InvalidRequestError

_AT_ONCE = 4
_REMEMBERED = 64


class Checker:
    """Its processes start when they are first needed."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_AT_ONCE, "hocket-grammar")
        self._idle: list[Popen[Any]] = []
        self._closed = False
        self._verdict = lru_cache(_REMEMBERED)(
            lambda grammar: asyncio.wrap_future(self._threads.submit(self._try, grammar))
        )

    async def check(self, field: str, grammar: str) -> None:
        if error := await asyncio.shield(self._verdict(grammar)):
            # The rest points into our own grammar, which the caller has never seen.
            reason = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", error, flags=re.DOTALL)
            raise InvalidRequestError(f"{field}: {reason[:1000]}")

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False)
        with suppress(IndexError):
            while True:
                _end(self._idle.pop())

    def _try(self, grammar: str) -> str:
        try:
            process = self._idle.pop()
        except IndexError:
            command = [sys.executable, "-P", trial.__file__]
            # In a group of its own, which Ctrl-C spares. It ends with its standard input.
            process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, process_group=0)
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        answer = process.stdout.readline()
        if answer and not self._closed:
            self._idle.append(process)
        else:
            _end(process)
        return str(json.loads(answer)) if answer else "is too large or too deep to be compiled"


def _end(process: Popen[Any]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
