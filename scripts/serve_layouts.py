"""A model's server on a private Ray, in each of the ways that a request can reach it."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ray import serve

from hocket.actors.hosts.ray_cluster import Cluster
from hocket.bench.server import served
from hocket.serve import build_app

# `hocket serve`; an application behind Serve's proxy; and one with `models`.
LAYOUTS = ("command", "proxy", "gateway")


@asynccontextmanager
async def server(layout: str, settings: dict[str, str], replicas: int) -> AsyncIterator[str]:
    """`settings` begins with `model`. The command always has one Serve replica."""
    if layout == "command":
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = [sys.executable, "-m", "hocket", "serve", settings["model"], *flags[1:]]
        with served(command) as running:
            yield running.url
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"log_level": "CRITICAL"}
    model = settings | {"deployment_config": {"num_replicas": replicas, "logging_config": quiet}}
    args = {"models": [model]} if layout == "gateway" else model
    async with Cluster.connected(log_to_driver=False):
        await asyncio.to_thread(serve.start, http_options={"port": port}, logging_config=quiet)
        await asyncio.to_thread(serve.run, build_app(args))
        yield f"http://127.0.0.1:{port}"
