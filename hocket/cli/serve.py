"""`hocket serve`."""

import argparse
import asyncio
import logging
import re
import socket
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from hocket.actors.tasks import off_loop
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, progress
from hocket.lifecycle import read_blueprint
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

logger = logging.getLogger(__name__)

_APP = "hocket"


async def serve(arguments: argparse.Namespace) -> None:
    """Serves until cancelled, which is its normal end."""
    from ray import serve as ray_serve
    from ray.serve.context import _get_global_client

    from hocket.actors.hosts.ray_cluster import Cluster
    from hocket.serve import build_app

    config, host = engine_config(arguments), arguments.host
    # Serve's own processes keep quiet: a failed start is reported below, once.
    quiet, warnings = (
        {"log_level": level, "enable_access_log": False} for level in ("CRITICAL", "WARNING")
    )
    settings: dict[str, Any] = msgspec.structs.asdict(config) | {
        "api_key": arguments.api_key,
        "admin_key": arguments.admin_key,
        "deployment_config": {"max_constructor_retry_count": 1, "logging_config": warnings},
    }
    app, port = build_app(settings), _free_port(host, arguments.port)
    async with AsyncExitStack() as stack:
        with progress():
            await off_loop(_fetch, config)
            await stack.enter_async_context(Cluster.connected())
            if await off_loop(lambda: _get_global_client(raise_if_no_controller_running=False)):
                raise ValueError(
                    "Ray Serve already runs on this cluster, at an address of its own: deploy "
                    "hocket.serve:build_app there, or set RAY_ADDRESS=local"
                )
            logger.info("Starting Ray Serve and loading the model")
            logging.getLogger("ray.serve").disabled = True
            http = {"host": host, "port": port}
            await off_loop(lambda: ray_serve.start(http_options=http, logging_config=quiet))
            stack.push_async_callback(_drain)
            try:
                await off_loop(lambda: ray_serve.run(app, name=_APP))
            except RuntimeError as error:
                status = (await off_loop(ray_serve.status)).applications.get(_APP)
                reports = [part.message for part in status.deployments.values()] if status else []
                raise EngineError(_cause("\n".join([str(error), *reports]))) from error
        note(f"Serving {config.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            note("Letting open requests finish")


async def _drain() -> None:
    """Deleting the application lets its open requests finish. A second signal cuts that short."""
    from ray import serve as ray_serve

    await off_loop(lambda: ray_serve.delete(_APP, _blocking=False))
    while _APP in (others := (await off_loop(ray_serve.status)).applications):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    if not others:
        await off_loop(ray_serve.shutdown)


def _fetch(config: EngineConfig) -> None:
    """Mistakes show here, plainly and at once, and so does a download's progress."""
    blueprint = read_blueprint(config)
    if blueprint.spec and config.load_format != "dummy":
        blueprint.checkpoint.download_weights()


def _free_port(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error}") from None


def _cause(report: str) -> str:
    """The last exception in Serve's account of a replica that did not start."""
    causes = re.findall(r"^[\w.]*(?:Error|Exception): (.+)$", report, re.MULTILINE)
    return causes[-1] if causes else report
