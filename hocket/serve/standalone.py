"""The application of `hocket serve`: one Serve replica on this node, with a port of its own."""

import asyncio
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.schema import ApplicationStatusOverview

from hocket.actors.hosts import ray_internals, serve_internals
from hocket.actors.tasks import off_loop
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.serve.app import application
from hocket.serve.deployment import Server

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 5
_TRIES = 3  # of Serve's controller to start, and of a replica to come back


class Standalone:
    def __init__(self, configs: Sequence[EngineConfig], server: Server) -> None:
        assert server.command
        self._node = ray.get_runtime_context().get_node_id()
        self._name = f"hocket-{self._node[:8]}-{server.command.port}"
        options = {
            "max_constructor_retry_count": 1,
            "max_surge_percent": 0,  # Two could not share the port.
            "logging_config": {"log_level": "WARNING"},
            "ray_actor_options": {"num_cpus": 0, "label_selector": {"ray.io/node-id": self._node}},
        }
        self._app = application(configs, server, options)
        self._owns_serve = False
        self._deployed = False

    async def start(self) -> None:
        logger.info("Starting Ray Serve")
        # Serve's own processes keep quiet: a failed start is reported below, once.
        logging.getLogger("ray.serve").disabled = True
        if not await off_loop(serve_internals.serve_is_running):
            self._owns_serve = True
            await off_loop(_start_serve)
        self._deployed = True
        try:
            await off_loop(self._run)
        except RuntimeError as error:
            report = _report(await off_loop(self._status))
            raise EngineError(_cause(f"{error}\n{report}")) from error

    async def watch(self) -> str:
        """Serve replaces a replica or a controller that dies. This returns why it cannot."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if failure := await off_loop(self._failure):
                return failure

    async def close(self) -> None:
        """Deleting the application lets its open requests finish."""
        if self._deployed and await off_loop(serve_internals.serve_is_running):
            await off_loop(serve_internals.begin_deleting, self._name)
            while await off_loop(self._status):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        if self._owns_serve:
            await off_loop(_shut_down_if_unused)

    def _run(self) -> None:
        with serve_internals.serve_polling_often() if self._owns_serve else nullcontext():
            serve.run(self._app, name=self._name, route_prefix=None)

    def _status(self) -> ApplicationStatusOverview | None:
        try:
            return serve.status().applications.get(self._name)
        except RayError:  # Its controller is dead for good.
            return None

    def _failure(self) -> str | None:
        if not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == self._node):
            return "this node has left the Ray cluster"
        status = self._status()
        if status is None:
            return f"Ray Serve does not have the application {self._name} any more"
        report = _report(status)
        counted = re.search(r"failed to start (\d+) times", report)
        if status.status == "DEPLOY_FAILED" or (counted and int(counted[1]) >= _TRIES):
            return f"the replica cannot be started again: {_cause(report)}"
        return None


def _start_serve() -> None:
    """A new controller dies if Ray takes three seconds to answer it, as on a busy host."""
    for _ in range(_TRIES):
        with suppress(RayActorError):
            serve.start("Disabled", logging_config={"log_level": "CRITICAL"})
            return
    raise EngineError(f"Ray Serve's controller died {_TRIES} times as it started")


def _shut_down_if_unused() -> None:
    if not serve.status().applications:
        ray_internals.mute_worker_logs()  # Ray would report the controller's end as a failure.
        serve.shutdown()


def _report(status: ApplicationStatusOverview | None) -> str:
    return "\n".join(part.message for part in status.deployments.values()) if status else ""


def _cause(report: str) -> str:
    """The last exception in Serve's account of a replica that did not start."""
    causes = re.findall(r"^[\w.]*(?:Error|Exception): (.+)$", report, re.MULTILINE)
    return causes[-1] if causes else report
