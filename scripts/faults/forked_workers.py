"""Has a private Ray's workers forked from a process that has done their imports already.

That takes seconds off each replacement. A worker is still a process of its own, which registers
with Ray, reads the checkpoint, and can be killed alone.

Ray runs this file in place of its own starter. It hands its arguments, variables and output to
the server, which the first of them starts, and stays until its worker has ended.
"""

import fcntl
import json
import os
import socket
import sys
import time
from typing import Any

_FOLDER = "HOCKET_FORKED_WORKERS"
_MESSAGE_BYTES = 1 << 20
_FOR_THE_STARTER = "--language", "--serialized-runtime-env-context"
# A thread would not survive a fork. A tiny model's shard uses only one anyway.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def install(folder: str, configs: list[Any]) -> None:
    """Before Ray starts. The server runs each of these engines once, to load their kernels."""
    import msgspec
    from ray._private import ray_constants

    with open(f"{folder}/configs", "wb") as file:
        file.write(msgspec.json.encode(configs))
    os.environ[_FOLDER] = folder
    ray_constants.SETUP_WORKER_FILENAME = os.path.abspath(__file__)


def _ask_for_worker(folder: str) -> None:
    lock = os.open(f"{folder}/lock", os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.path.exists(f"{folder}/socket"):
        _start_server(folder)
    os.close(lock)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(f"{folder}/socket")
        socket.send_fds(server, [json.dumps([sys.argv[1:], dict(os.environ)]).encode()], [1, 2])
        server.recv(1)


def _start_server(folder: str) -> None:
    """In Ray's session, so that it ends with Ray."""
    import subprocess

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-P", __file__, "--serve", str(listener.fileno())]
        environment = os.environ | _ONE_THREAD
        subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], process_group=0)


def _serve(folder: str, listener: socket.socket) -> None:
    import contextlib
    import gc
    import signal

    gc.disable()
    with contextlib.suppress(Exception):  # The same engine will fail where the user sees it.
        _warm_up(folder)
    gc.collect()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        starter, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # Numba ends the child of a process that has loaded its OpenMP, even for one thread.
            if os.fork():
                os.wait()
                os._exit(0)
            _be_worker(starter)
            return
        starter.close()


def _warm_up(folder: str) -> None:
    import asyncio
    import threading

    import msgspec
    import ray._private.workers.default_worker  # noqa: F401

    import hocket.actors.hosts.ray_actors
    import hocket.actors.supervision.intake  # noqa: F401
    from hocket import Engine, EngineConfig, SamplingParams

    async def run(config: EngineConfig) -> None:
        async with Engine(config) as engine:
            await engine.complete([[2] * 70, [3]], SamplingParams(max_tokens=4, logprobs=0))

    with open(f"{folder}/configs", "rb") as file:
        for config in msgspec.json.decode(file.read(), type=list[EngineConfig]):
            asyncio.run(run(config))
    while threading.active_count() > 1:
        time.sleep(0.05)


def _be_worker(starter: socket.socket) -> None:
    import runpy

    message, (output, errors), _, _ = socket.recv_fds(starter, _MESSAGE_BYTES, 2)
    arguments, variables = json.loads(message)
    sys.argv = [each for each in arguments if not each.startswith(_FOR_THE_STARTER)]
    os.setpgid(0, 0)  # Ray kills a dead worker's whole group.
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.environ.update(variables | _ONE_THREAD)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _serve(os.environ[_FOLDER], socket.socket(fileno=int(sys.argv[2])))
    else:
        _ask_for_worker(os.environ[_FOLDER])
