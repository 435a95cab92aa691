"""A model's server on a private Ray, in each of the ways that a request can reach it."""

import argparse
import asyncio
import json
from typing import Any

import uvloop
from ray import serve

from benchmarks.harness import launches
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.serve import build_app

# `hocket serve`; an application behind Serve's proxy; and one with `models`.
LAYOUTS = ("command", "proxy", "gateway")
QUIET = {"log_level": "CRITICAL"}


def launch(layout: str, settings: dict[str, Any], replicas: int) -> launches.Launch:
    """The command always has one Serve replica."""
    if layout == "command":
        return launches.hocket(settings)
    model = settings | {"deployment_config": {"num_replicas": replicas, "logging_config": QUIET}}
    args = {"models": [model]} if layout == "gateway" else model
    return launches.program(__name__, json.dumps(args))


async def deploy(args: dict[str, Any], host: str, port: int) -> None:
    async with Cluster.connected(log_to_driver=False):
        options = {"host": host, "port": port}
        await asyncio.to_thread(serve.start, http_options=options, logging_config=QUIET)
        await asyncio.to_thread(serve.run, build_app(args))
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("args", type=json.loads, help="the application's")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    uvloop.run(deploy(arguments.args, arguments.host, arguments.port))


if __name__ == "__main__":
    main()
