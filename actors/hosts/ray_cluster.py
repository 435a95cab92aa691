"""Joins the user's Ray cluster, or starts a private Ray that ends with its last engine."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

import ray

from hocket.actors.hosts import ray_internals, ray_private
from hocket.actors.hosts.ray_private import PrivateRay
from hocket.runtime.errors import EngineError

logger = logging.getLogger(__name__)

_FORKED = "this process was forked from one that has an engine open; start it with `spawn` instead"


class Cluster:
    """This process's connection to Ray. Ray allows one, so engines share it by this class."""

    private: PrivateRay | None = None

    # Ray's processes die with the thread that started them, so one thread does it and stays.
    _thread = ThreadPoolExecutor(1, "hocket-ray")
    _stack = ExitStack()
    _users = 0
    _inherited = False

    @classmethod
    @asynccontextmanager
    async def connected(cls, **private_options: Any) -> AsyncIterator[None]:
        if cls._inherited:
            raise EngineError(_FORKED)
        entered = cls._thread.submit(cls._enter, private_options)
        try:
            await asyncio.wrap_future(entered)
            yield
        finally:
            if not (entered.cancelled() or cls._inherited):
                await asyncio.shield(asyncio.wrap_future(cls._thread.submit(cls._exit)))

    @classmethod
    def failure(cls) -> str | None:
        """Why Ray must not be called: a call would block for good, or end this process."""
        if cls._inherited:
            return _FORKED
        private = cls.private
        return private.failure() if private else None

    @classmethod
    def _enter(cls, private_options: dict[str, Any]) -> None:
        cls._users += 1
        if ray.is_initialized():
            return
        if address := _users_cluster():
            logger.info("Joining the Ray cluster at %s", address)
            ray_internals.join(address)
            cls._stack.callback(ray.shutdown)
        else:
            logger.info("Starting a private Ray")
            cls.private = PrivateRay()
            cls._stack.callback(cls.private.close)
            cls.private.start(**private_options)

    @classmethod
    def _exit(cls) -> None:
        cls._users -= 1
        if not cls._users:
            try:
                cls._stack.close()
            finally:
                cls.private = None

    @classmethod
    def _after_fork(cls) -> None:
        """The child has the parent's sockets, but none of its threads."""
        cls._thread = ThreadPoolExecutor(1, "hocket-ray")
        if cls._users:
            cls._inherited = True
            ray_internals.disown()


os.register_at_fork(after_in_child=Cluster._after_fork)


def _users_cluster() -> str | None:
    """The cluster that RAY_ADDRESS names, or one that `ray start` runs on this machine."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    if address := ray_internals.recorded_address():
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        except OSError:
            return None  # Left behind by a cluster that is gone.
    return address


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """A private Ray's variables, for a script that runs `ray start` itself."""
    with ray_private.scratch() as folder:
        yield ray_private.environment(folder)
