"""Puts a replica in a placement group that its caller made, and that Hocket never removes."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from ray.util.placement_group import PlacementGroup, get_placement_group, placement_group_table

from hocket.actors.hosts.bundles import Bundle, on_gpus, shard_bundles
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.hosts.ray_internals import free_in_bundle, group_with_id
from hocket.actors.hosts.ray_placement import (
    GRACE_SECONDS,
    Inventory,
    Reservation,
    check_ray,
    may_come_free,
)
from hocket.actors.hosts.serve_internals import has_outdated_replica, stop_outdated_replica
from hocket.actors.tasks import off_loop
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

_POLL_SECONDS = 0.2
_RESOLUTION = 1e-4  # of Ray's resources


async def usable_bundles(config: EngineConfig, shards: int) -> list[int]:
    _, bundles = await _ready_group(config)
    return shard_bundles(config, bundles, shards)


async def reserve_in_group(config: EngineConfig) -> Reservation:
    """Returns when the shards' shares of their bundles are free."""
    group, bundles = await _ready_group(config)
    indices = shard_bundles(config, bundles, config.shards)[: config.shards]
    nodes = len({bundle.node for bundle in bundles})
    if not on_gpus(config, bundles):
        return Reservation(group, indices, 0, nodes=nodes)
    if config.engine == "vllm" and len(set(indices)) > 1:
        raise EngineError(
            f'with engine="vllm" one actor holds all {config.shards} GPUs of a replica, so they '
            "must be in one bundle of the placement group"
        )
    await _wait_for_shares(config, group, indices)
    memory_share = min(1, *(bundles[index].gpus for index in indices))
    return Reservation(group, indices, config.gpus_per_shard, memory_share, nodes)


async def _ready_group(config: EngineConfig) -> tuple[PlacementGroup, list[Bundle]]:
    """Waits while Ray is placing it, or an autoscaler may add its nodes."""
    assert config.placement_group
    check_ray()
    group = await off_loop(_find, config.placement_group)
    began = time.monotonic()
    deadline = began + GRACE_SECONDS
    while (entry := await off_loop(_entry, config, group))["state"] != "CREATED":
        if await off_loop(_may_be_placed, group):
            deadline = time.monotonic() + GRACE_SECONDS
        if time.monotonic() > min(deadline, began + config.startup_timeout):
            raise EngineError(
                f"the placement group {config.placement_group!r} is not ready: Ray has found no "
                f"room for its bundles, {list(entry['bundles'].values())}"
            )
        await asyncio.sleep(_POLL_SECONDS)
        check_ray()
    nodes = entry["bundles_to_node_id"]
    return group, [Bundle(entry["bundles"][index], nodes[index]) for index in sorted(nodes)]


def _find(given: str) -> PlacementGroup:
    """A name counts first in this job's namespace, since a command has one of its own."""
    with suppress(ValueError):
        return get_placement_group(given)
    table = placement_group_table()
    named = [key for key, entry in table.items() if given in (key, entry["name"])]
    live = [key for key in named if table[key]["state"] != "REMOVED"]
    if len(live) > 1:
        raise EngineError(
            f"placement groups of several namespaces are named {given!r}; "
            f"give one's id: {', '.join(live)}"
        )
    if not named:
        advice = "; set RAY_ADDRESS to the cluster that has it" if Cluster.private else ""
        raise EngineError(f"Ray has no placement group with the name or id {given!r}{advice}")
    return group_with_id((live or named)[0])


def _entry(config: EngineConfig, group: PlacementGroup) -> dict[str, Any]:
    entry = placement_group_table(group)
    if not entry or entry["state"] == "REMOVED":
        raise EngineError(f"the placement group {config.placement_group!r} has been removed")
    return entry


def _may_be_placed(group: PlacementGroup) -> bool:
    return may_come_free(group) or any(map(Inventory.read().addable, group.bundle_specs))


async def _wait_for_shares(config: EngineConfig, group: PlacementGroup, indices: list[int]) -> None:
    """Ray would leave an actor pending for ever. A replica that has just ended may still count."""
    began = time.monotonic()
    deadline = began + GRACE_SECONDS
    while shortage := await off_loop(_shortage, config, group, indices):
        if time.monotonic() > deadline:
            in_time = time.monotonic() < began + config.startup_timeout
            if not (in_time and await off_loop(has_outdated_replica)):
                raise EngineError(shortage)
            await off_loop(stop_outdated_replica)
            deadline = time.monotonic() + GRACE_SECONDS
        await asyncio.sleep(_POLL_SECONDS)
        check_ray()


def _shortage(config: EngineConfig, group: PlacementGroup, indices: list[int]) -> str | None:
    _entry(config, group)
    for index, shards in Counter(indices).items():
        needed = shards * config.gpus_per_shard
        free = free_in_bundle(group, index, "GPU")
        if free < needed - _RESOLUTION / 2:
            return (
                f"{shards} shard(s) need {needed:g} GPU in bundle {index} of the placement group, "
                f"but other actors leave {free:g}; lower gpus_per_shard, or their num_gpus"
            )
    return None
