"""Ray's own commands and tables, for the cluster that tests share."""

import subprocess
import sys
from pathlib import Path

import ray

from hocket import EngineError, InvalidRequestError
from tests.support.processes import ray_environment

ROOT = Path(__file__).parents[2]


def command(name, *arguments):
    """One of Ray's own commands, aimed at the shared cluster."""
    tools, address = (
        Path(sys.executable).parent,
        f"http://{ray._private.worker._global_node.webui_url}",
    )
    names = "RAY_API_SERVER_ADDRESS", "RAY_DASHBOARD_ADDRESS", "RAY_ADDRESS"
    environment = ray_environment() | dict.fromkeys(names, address)
    return subprocess.run(
        [tools / name, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def groups():
    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


async def is_up(client):
    try:
        return await client.stats()
    except (EngineError, InvalidRequestError):
        return False
