"""A program with an `Engine`, which times the jobs that it is sent: in its methods, or as a batch.

It is a process of its own so that it can be paused, with its Ray, while the others are timed.
"""

import argparse
import json
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from benchmarks.features.interfaces import through_batch, through_methods
from benchmarks.features.jobs import Job, Outcome
from benchmarks.harness import launches
from benchmarks.harness.servers import session
from hocket import Engine, EngineConfig

_ROUTES = {"methods": through_methods, "batch": through_batch}


def launch(settings: dict[str, Any]) -> launches.Launch:
    return launches.program(__name__, json.dumps(settings))


async def through_host(route: str, url: str, job: Job) -> Outcome:
    body = msgspec.json.encode(job)
    async with session(url) as pool, pool.post(f"/{route}", data=body) as response:
        return msgspec.json.decode(await response.read(), type=Outcome)


def _application(engine: Engine) -> web.Application:
    async def lifetime(_: web.Application) -> AsyncIterator[None]:
        async with engine:
            yield

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def run(request: web.Request) -> web.Response:
        job = msgspec.json.decode(await request.read(), type=Job)
        outcome = await _ROUTES[request.match_info["route"]](engine, job)
        return web.Response(body=msgspec.json.encode(outcome))

    application = web.Application()
    application.cleanup_ctx.append(lifetime)
    application.add_routes([web.get("/health", health), web.post("/{route}", run)])
    return application


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    application = _application(Engine(EngineConfig(**arguments.settings)))
    web.run_app(application, host=arguments.host, port=arguments.port, loop=uvloop.new_event_loop())
