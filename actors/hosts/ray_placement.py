"""Reserves a replica's devices in a Ray placement group, or says why it cannot."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import ray
from ray._private.state import state
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

logger = logging.getLogger(__name__)

# A bundle must reserve something. CPU shards share their node's cores, however many they are.
_CPU_SHARE = 0.01
_GRACE_SECONDS = 5  # for resources that another engine has only just given back


@dataclass(frozen=True)
class Inventory:
    """The resources of each live node, and of the nodes that an autoscaler may add."""

    nodes: list[dict[str, float]]
    addable: list[dict[str, float]]

    @classmethod
    def read(cls, most: int) -> Self:
        """Lists up to `most` addable nodes of each type."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        config = state.get_cluster_config()
        addable: list[dict[str, float]] = []
        for group in config.node_group_configs if config else []:
            count = most if group.max_count < 0 else min(group.max_count, most)
            addable += [dict(group.resources)] * count
        return cls(nodes, addable)


def plan_group(config: EngineConfig, inventory: Inventory) -> tuple[dict[str, float], str]:
    """One shard's bundle, and the strategy that keeps the group on one node where it fits."""
    everywhere = inventory.nodes + inventory.addable
    has_gpus = any(node.get("GPU") for node in everywhere) or config.accelerator_type
    if config.device == "cpu" or (config.device == "auto" and not has_gpus):
        return {"CPU": _CPU_SHARE}, "PACK"
    bundle = {"GPU": 1.0}
    if config.accelerator_type:
        bundle[f"accelerator_type:{config.accelerator_type}"] = 0.001
    fits = any(_holds(node, bundle) >= config.tensor_parallel_size for node in everywhere)
    return bundle, "STRICT_PACK" if fits else "PACK"


def _holds(node: dict[str, float], bundle: dict[str, float]) -> int:
    return int(min(node.get(name, 0) / amount for name, amount in bundle.items()))


@asynccontextmanager
async def reserve(config: EngineConfig) -> AsyncIterator[PlacementGroup]:
    """The group belongs to this process: Ray removes it, with its actors, if the process dies."""
    size = config.tensor_parallel_size
    inventory = Inventory.read(size)
    bundle, strategy = plan_group(config, inventory)
    can_grow = sum(_holds(node, bundle) for node in inventory.addable) >= size
    group = placement_group([bundle] * size, strategy)
    try:
        logger.info("Placing %d shard(s)", size)
        deadline = time.monotonic() + (config.startup_timeout if can_grow else _GRACE_SECONDS)
        while not await asyncio.to_thread(group.wait, 1):  # Short waits, so it can be cancelled.
            if time.monotonic() > deadline:
                raise EngineError(_shortage(bundle, size, strategy, can_grow))
        yield group
    finally:
        remove_placement_group(group)


def _shortage(bundle: dict[str, float], size: int, strategy: str, can_grow: bool) -> str:
    name, *labels = bundle
    nodes = state.available_resources_per_node().values()
    free = sum(node.get(name, 0) for node in nodes if all(label in node for label in labels))
    where = " on one node" if strategy == "STRICT_PACK" else ""
    why = "no node came within startup_timeout" if can_grow else "no autoscaler can add more"
    return (
        f"{size} shard(s) need {size * bundle[name]:g} {' '.join(bundle)}{where}, "
        f"but the Ray cluster has {free:g} free, and {why}"
    )
