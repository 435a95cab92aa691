"""Placement groups that end with the process that asked for them.

Ray removes a group when its job ends, or the detached actor that made it. A group made by any other
actor, or by a task, would outlive it. So those have a detached actor make theirs.
"""

import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.hosts.ray_internals import actor_is_dead, is_driver
from hocket.actors.hosts.serve_internals import in_serve_replica
from hocket.actors.names import RayNames
from hocket.runtime.errors import EngineError

_WATCH_SECONDS = 0.5
_KEEPERS = "hocket"  # Ray warns of a named, detached actor in an anonymous namespace.


class GroupKeeper:
    """Runs on its owner's node, and ends when the owner does."""

    def __init__(self, pid: int, actor_id: str | None) -> None:
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(pid, actor_id), daemon=True).start()

    def create(self, bundles: list[dict[str, float]], strategy: str, name: str) -> PlacementGroup:
        return placement_group(bundles, strategy, name)

    def _watch(self, pid: int, actor_id: str | None) -> None:
        # An actor that goes out of scope is dead, but lingers while it has calls open.
        while is_running(pid) and not (actor_id and actor_is_dead(actor_id)):
            time.sleep(_WATCH_SECONDS)
        ray.kill(self._handle)  # Ray would report an exit to the driver as a crash.


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@asynccontextmanager
async def owned_group(
    bundles: list[dict[str, float]], strategy: str, names: RayNames
) -> AsyncIterator[PlacementGroup]:
    keeper = None if is_driver() or in_serve_replica() else _start_keeper(names.actor("keeper"))
    group = None
    try:
        if keeper:
            group = await _create(keeper, bundles, strategy, names.group)
        else:
            group = placement_group(bundles, strategy, names.group)
        yield group
    finally:
        if not Cluster.failure():
            if group:
                remove_placement_group(group)
            if keeper:
                ray.kill(keeper)


def _start_keeper(name: str) -> Any:
    context = ray.get_runtime_context()
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    keeper = ray.remote(GroupKeeper).options(
        name=name, namespace=_KEEPERS, num_cpus=0, lifetime="detached", scheduling_strategy=here
    )
    return keeper.remote(os.getpid(), context.get_actor_id())


async def _create(
    keeper: Any, bundles: list[dict[str, float]], strategy: str, name: str
) -> PlacementGroup:
    try:
        return await keeper.create.remote(bundles, strategy, name)
    except RayError as error:
        raise EngineError("the keeper of the placement group died") from error
