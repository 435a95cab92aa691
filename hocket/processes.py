"""Processes for work that a stranger's input could make stall or crash.

A question and its answer are each one frame: four bytes of length, and then so many bytes.
"""

from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen


class Processes:
    """As many as there are threads that ask at once. Each starts when it is first needed."""

    def __init__(self, command: list[str], environment: Mapping[str, str] | None = None) -> None:
        self._command = command
        self._environment = environment
        self._idle: list[Popen[bytes]] = []
        self._closed = False

    def ask(self, question: bytes) -> bytes | None:
        """None if the process did not survive. This blocks."""
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(len(question).to_bytes(4))
            process.stdin.write(question)
            process.stdin.flush()
        size = int.from_bytes(process.stdout.read(4))
        answer = process.stdout.read(size)
        is_whole = 0 < size == len(answer)
        if is_whole and not self._closed:
            self._idle.append(process)
        else:
            _end(process)
        return answer if is_whole else None

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                _end(self._idle.pop())

    def _process(self) -> Popen[bytes]:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        # In a group of its own, which Ctrl-C spares. It ends with its standard input.
        return Popen(
            self._command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=self._environment,
            process_group=0,
        )


def _end(process: Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
