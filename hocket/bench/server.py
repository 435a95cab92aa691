"""Starts a server to measure, on loopback, and ends it."""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import psutil

_START_SECONDS = 900
_TAIL_BYTES = 12_000
# Above the ports of Ray's workers, and below Serve's and those that Linux usually gives for port 0.
_PORTS = range(20_000, 30_000)
_PORT_TRIES = 100


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    startup_seconds: float
    log: IO[bytes]

    def log_tail(self) -> str:
        return _tail(self.log)

    def pause(self) -> None:
        """An idle server's threads still spin and poll, which would slow the one being timed."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for member in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)


@contextmanager
def served(command: list[str], environment: dict[str, str] | None = None) -> Iterator[Server]:
    """`command` must take `--host` and `--port`, and answer `/health` once it can generate."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    began = time.monotonic()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    environment = {**os.environ, "RAY_ADDRESS": "local", **(environment or {})}
    with tempfile.TemporaryFile() as log:
        # A group with a paused member is hung up on when its shell exits, so it gets its own.
        process = psutil.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > began + _START_SECONDS:
                    raise RuntimeError(f"{shlex.join(command)} did not start:\n{_tail(log)}")
                time.sleep(0.2)
            yield Server(url, process, time.monotonic() - began, log)
        finally:
            end_family(process.pid)


def free_port() -> int:
    """One that stays free while a server starts: its own Ray takes many ports before it listens."""
    for _ in range(_PORT_TRIES):
        port = secrets.choice(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}")


def end_family(pid: int) -> None:
    """Ask a process of ours to end, and kill whatever is left of it and its descendants."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        family = [process, *process.children(recursive=True)]
        process.terminate()
        psutil.wait_procs([process], timeout=30)
        for straggler in psutil.wait_procs(family, timeout=3)[1]:
            with suppress(psutil.NoSuchProcess):
                straggler.kill()


def memory(process: psutil.Process, kind: str = "rss") -> int:
    """Bytes over a process and its descendants. "rss" counts a shared page in each; "pss" once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += getattr(member.memory_full_info(), kind)
    return total


def _tail(log: IO[bytes]) -> str:
    """The server shares the file's offset, so this must not move it."""
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace")


def _healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
