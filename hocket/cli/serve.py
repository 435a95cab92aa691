"""`hocket serve`: its first signal lets open requests finish, and its second ends it at once."""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from types import FrameType
from typing import NoReturn

from hocket.actors.tasks import cancel, off_loop
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, progress
from hocket.engine.resolve import resolve_config

# `timeout` signals the command and then its group, and launchers pass on a terminal's Ctrl-C.
_ECHO_SECONDS = 0.3
_GUARD_SECONDS = 1


async def serve(arguments: argparse.Namespace) -> None:
    """Serves until cancelled, which is its normal end."""
    from hocket.actors.hosts.ray_cluster import Cluster
    from hocket.actors.hosts.ray_internals import set_command_line
    from hocket.serve.ingress import bind
    from hocket.serve.keys import KeySource, read_keys
    from hocket.serve.progress import receiving_log
    from hocket.serve.standalone import Standalone

    def abort(status: int) -> NoReturn:
        """Any orderly way out may wait on Ray."""
        try:
            if private := Cluster.private:
                private.kill()
            sys.stderr.flush()
        finally:
            os._exit(status)

    async def guard() -> None:
        while not (failure := Cluster.failure()):  # noqa: ASYNC110
            await asyncio.sleep(_GUARD_SECONDS)
        note(f"hocket: {failure}")
        abort(1)

    config = engine_config(arguments)
    host = arguments.host
    keys = (
        KeySource("api_key", key=arguments.api_key),
        KeySource("admin_key", key=arguments.admin_key),
    )
    read_keys(keys)
    if arguments.api_key or arguments.admin_key:  # Ray records it, and its dashboard shows it.
        set_command_line(f"hocket serve {config.model}")
    with bind(host, arguments.port) as probe:
        port = probe.getsockname()[1]
    async with AsyncExitStack() as stack:
        stack.enter_context(_signals(abort))
        with progress():
            resolved = await off_loop(resolve_config, config)  # A mistake shows here, and at once.
            await stack.enter_async_context(Cluster.connected())
            stack.push_async_callback(cancel, asyncio.create_task(guard()))
            # The shards will be on this machine, where their own downloads would show no progress.
            if Cluster.private and resolved.model and config.load_format != "dummy":
                await off_loop(resolved.checkpoint.download_weights, resolved.model.num_layers)
            del resolved  # Its tokenizer is large, and only the replica needs one.
            async with receiving_log() as log:
                server = Standalone(config, keys, host, port, log)
                stack.push_async_callback(server.close)
                await server.start()
        note(f"Serving {config.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        try:
            note(f"hocket: {await server.watch()}")
            abort(1)
        except asyncio.CancelledError:
            note("Letting open requests finish")


@contextmanager
def _signals(abort: Callable[[int], NoReturn]) -> Iterator[None]:
    """The first cancels this task. These handlers run even while the event loop is held up."""
    task = asyncio.current_task()
    assert task is not None
    first: float | None = None

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif time.monotonic() - first > _ECHO_SECONDS:
            abort(128 + number)

    with ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            task.get_loop().remove_signal_handler(number)
            stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
