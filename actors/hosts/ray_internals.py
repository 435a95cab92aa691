"""The private names of Ray's core that Hocket touches. pyproject.toml bounds Ray's version.

`ray_launcher` has those that start a Ray, `serve_internals` Serve's, and hocket/data Ray Data's.
"""

import atexit
import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray._common import constants
from ray._private import ray_constants, utils, worker
from ray._private.state import state
from ray.core.generated import gcs_pb2
from ray.job_config import JobConfig
from ray.util.placement_group import PlacementGroup

_core: Any = ray._raylet
_tables: Any = gcs_pb2
_serialize_job: Any = JobConfig._serialize

HEAD_NODE = constants.HEAD_NODE_RESOURCE_NAME

recorded_address = utils.read_ray_address
free_resources = state.available_resources_per_node


def node_groups() -> list[Any]:
    """The kinds of node that the cluster's autoscaler may add."""
    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def group_with_id(group_id: str) -> PlacementGroup:
    return PlacementGroup(_core.PlacementGroupID(bytes.fromhex(group_id)))


def free_in_bundle(group: PlacementGroup, index: int, resource: str) -> float:
    name = f"{resource}_group_{index}_{group.id.hex()}"
    return float(sum(node.get(name, 0) for node in free_resources().values()))


def is_driver() -> bool:
    return bool(worker.global_worker.mode == worker.SCRIPT_MODE)


def actor_is_dead(actor_id: str) -> bool:
    return bool(state.actor_table(actor_id)["State"] == "DEAD")


def bundles_of(owners: list[Any]) -> list[tuple[str, dict[str, float]]]:
    """What the groups that these actors have made hold, by node."""
    table = state._connect_and_get_accessor().get_placement_group_table()
    return [
        (bundle.node_id.hex(), dict(bundle.unit_resources))
        for group in map(_tables.PlacementGroupTableData.FromString, table)
        if group.state == group.CREATED and group.creator_actor_id.hex() in owners
        for bundle in group.bundles
    ]


def mute_worker_logs() -> None:
    worker._worker_logs_enabled = False


def set_command_line(text: str) -> None:
    _core.setproctitle(text)


def disown() -> None:
    """For a forked child. Ray's clean-up would speak for the parent, on sockets that both have."""
    atexit.unregister(ray.shutdown)
    atexit.register(_cut_connections)
    # Destructors would wait for threads that the child does not have.
    for connection in worker.global_worker, worker._global_node, state:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    # So would the C++ exit handlers. The latest runs first, and `_exit` is given the status.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def _cut_connections() -> None:
    """Even dropping an actor's handle sends a message. Ray does not say which sockets it owns."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(FileNotFoundError):  # The listing's own.
            kind = os.readlink(f"/proc/self/fd/{descriptor}")
            if descriptor > 2 and kind.startswith(("socket:", "anon_inode:[eventpoll]")):
                os.dup2(nothing, descriptor)


def join(address: str, **options: Any) -> None:
    """`ray.init`, without its changes to this process's signals and variables."""
    debugger = os.environ.get("PYTHONBREAKPOINT")
    try:
        # Ray's crash handler would take SIGTERM from the program, and end it three seconds later.
        with (
            replaced(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
            replaced(JobConfig, _serialize=_with_our_import_path),
        ):
            ray.init(address, logging_level=logging.ERROR, **options)
    finally:
        if debugger is None:
            os.environ.pop("PYTHONBREAKPOINT", None)
        else:
            os.environ["PYTHONBREAKPOINT"] = debugger


def _with_our_import_path(job: Any) -> bytes:
    """Ray has workers import from the working folder too, which may be a checkpoint with code."""
    ours = set(map(os.path.realpath, sys.path))
    folders = job._py_driver_sys_path
    job._py_driver_sys_path = [each for each in folders if os.path.realpath(each) in ours]
    return _serialize_job(job)


@contextmanager
def replaced(module: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
