"""`hocket serve`: one Serve replica on this node, listening on a port of its own."""

import argparse
import asyncio
import logging
import re
from contextlib import AsyncExitStack

from hocket.actors.tasks import off_loop
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, progress
from hocket.lifecycle import read_blueprint
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

logger = logging.getLogger(__name__)


async def serve(arguments: argparse.Namespace) -> None:
    """Serves until cancelled, which is its normal end."""
    import ray
    from ray import serve as ray_serve
    from ray.serve.context import _get_global_client

    from hocket.actors.hosts.ray_cluster import Cluster
    from hocket.serve.app import application
    from hocket.serve.ingress import bind
    from hocket.serve.keys import Keys

    config, host = engine_config(arguments), arguments.host
    keys = Keys(arguments.api_key, arguments.admin_key).or_environment()
    with bind(host, arguments.port) as probe:
        port = probe.getsockname()[1]
    async with AsyncExitStack() as stack:
        with progress():
            await off_loop(_fetch, config)
            await stack.enter_async_context(Cluster.connected())
            logger.info("Starting Ray Serve and loading the model")
            # Serve's own processes keep quiet: a failed start is reported below, once.
            logging.getLogger("ray.serve").disabled = True
            if not await off_loop(lambda: _get_global_client(raise_if_no_controller_running=False)):
                quiet = {"log_level": "CRITICAL"}
                await off_loop(lambda: ray_serve.start("Disabled", logging_config=quiet))
                stack.push_async_callback(off_loop, _shut_down_if_unused)
            node = ray.get_runtime_context().get_node_id()
            options = {
                "max_constructor_retry_count": 1,
                "logging_config": {"log_level": "WARNING"},
                "ray_actor_options": {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}},
            }
            app, name = (
                application(config, keys, options, (host, port)),
                f"hocket-{node[:8]}-{port}",
            )
            stack.push_async_callback(_drain, name)
            try:
                await off_loop(lambda: ray_serve.run(app, name=name, route_prefix=None))
            except RuntimeError as error:
                status = (await off_loop(ray_serve.status)).applications.get(name)
                reports = [part.message for part in status.deployments.values()] if status else []
                raise EngineError(_cause("\n".join([str(error), *reports]))) from error
        note(f"Serving {config.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            note("Letting open requests finish")


async def _drain(name: str) -> None:
    """Deleting the application lets its open requests finish. A second signal cuts that short."""
    from ray import serve as ray_serve

    await off_loop(lambda: ray_serve.delete(name, _blocking=False))
    while name in (await off_loop(ray_serve.status)).applications:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


def _shut_down_if_unused() -> None:
    from ray import serve as ray_serve
    from ray._private import worker

    if not ray_serve.status().applications:
        worker._worker_logs_enabled = False  # Ray would report the controller's end as a failure.
        ray_serve.shutdown()


def _fetch(config: EngineConfig) -> None:
    """Mistakes show here, plainly and at once, and so does a download's progress."""
    blueprint = read_blueprint(config)
    if blueprint.spec and config.load_format != "dummy":
        blueprint.checkpoint.download_weights()


def _cause(report: str) -> str:
    """The last exception in Serve's account of a replica that did not start."""
    causes = re.findall(r"^[\w.]*(?:Error|Exception): (.+)$", report, re.MULTILINE)
    return causes[-1] if causes else report
