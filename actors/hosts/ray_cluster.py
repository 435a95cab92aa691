"""Joins the user's Ray cluster, or starts a private Ray that ends with its last engine.

By default Ray listens on the host's network address, reports usage, and asks the cloud metadata
addresses where it runs. The private one does none of that, and has a token of its own.
"""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.utils import read_ray_address

logger = logging.getLogger(__name__)

# A CPU shard's threads all wait whenever one of Ray's chores takes a core. Nobody reads these.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
}


class Cluster:
    """This process's connection to Ray. Ray allows one, so engines share it by this class."""

    # Ray's processes die with the thread that started them, so one thread does it and stays.
    _thread = ThreadPoolExecutor(1, "hocket-ray")
    _stack = ExitStack()
    _users = 0

    @classmethod
    @asynccontextmanager
    async def connected(cls, **private_options: Any) -> AsyncIterator[None]:
        entered = cls._thread.submit(cls._enter, private_options)
        try:
            await asyncio.wrap_future(entered)
            yield
        finally:
            if not entered.cancelled():
                await asyncio.shield(asyncio.wrap_future(cls._thread.submit(cls._exit)))

    @classmethod
    def _enter(cls, private_options: dict[str, Any]) -> None:
        cls._users += 1
        if ray.is_initialized():
            return
        # Ray's crash handler would take SIGTERM from the program, and end it three seconds later.
        with patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
            if address := _users_cluster():
                logger.info("Joining the Ray cluster at %s", address)
                ray.init(address, logging_level=logging.ERROR)
                cls._stack.callback(ray.shutdown)
            else:
                logger.info("Starting a private Ray")
                cls._stack.enter_context(private_ray(**private_options))

    @classmethod
    def _exit(cls) -> None:
        cls._users -= 1
        if not cls._users:
            cls._stack.close()


def _users_cluster() -> str | None:
    """The cluster that RAY_ADDRESS names, or one that `ray start` runs on this machine."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    if address := read_ray_address():
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        except OSError:
            return None  # Left behind by a cluster that is gone.
    return address


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """The variables under which Ray's processes use loopback only, with a folder to run in."""
    home = Path.home()
    # Ray's sockets lie deep in the folder, and a socket's path may have only 107 bytes.
    parent = None if len(tempfile.gettempdir()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(
        prefix="hocket-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        # Only this file, in the home folder, stops the metadata requests. The user's own home is
        # not ours to write in, so Ray gets another, and the caches are pointed back.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        token = Path(folder, "token")  # Only this user can enter the folder.
        token.write_text(secrets.token_hex(32))
        caches = {
            "XDG_CACHE_HOME": str(home / ".cache"),
            "TRITON_HOME": str(home),
            "PYTHONUSERBASE": str(home / ".local"),
        }
        yield {name: os.environ.get(name, path) for name, path in caches.items()} | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this selects loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            **_QUIET,
            "RAY_worker_niceness": "0",  # By default a shard yields to every other process.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    with ExitStack() as stack:
        environment = stack.enter_context(private_environment())
        stack.callback(_reread_settings)
        for_children = {"HOME": environment.pop("HOME")}
        for_children["PYTHONWARNINGS"] = os.environ.get(
            "PYTHONWARNINGS", "ignore::DeprecationWarning"
        )
        stack.enter_context(_variables(environment))
        # Ray read these when it was imported.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        _reread_settings()
        stack.callback(ray.shutdown, wait_for_processes=True)
        defaults: dict[str, Any] = {"include_dashboard": False}
        with _variables(for_children):
            ray.init("local", logging_level=logging.ERROR, **defaults | options)
        yield


def _reread_settings() -> None:
    core: Any = ray._raylet
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, this leaves alone whatever else the program sets meanwhile."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
