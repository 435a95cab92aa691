"""Reserves a replica's devices in a Ray placement group, or says why it cannot."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from hocket.actors.hosts.bundles import HALF_A_CARD, by_node, uses_nccl
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.hosts.ray_groups import owned_group
from hocket.actors.hosts.ray_internals import free_resources, node_groups
from hocket.actors.hosts.serve_internals import (
    in_serve_replica,
    outdated_bundles,
    own_bundles,
    serve_is_running,
    stop_outdated_replica,
)
from hocket.actors.names import RayNames
from hocket.actors.tasks import off_loop
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.log import ModelLog

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]
Need = tuple[Resources, int]  # so many of this bundle

# A bundle must reserve something. CPU shards share their node's cores, however many they are.
_CPU_SHARE = 0.01
_OVER_HALF_A_CARD = HALF_A_CARD + 0.001
GRACE_SECONDS = 5  # for resources that another engine has only just given back
_UNREFUSED = ("QUEUED", "SCHEDULING_STARTED", "FINISHED")


@dataclass(frozen=True)
class Reservation:
    """Where a replica's shards go."""

    group: PlacementGroup
    bundles: list[int]  # by shard
    shard_gpus: float  # that each asks Ray for
    memory_share: float = 1.0  # of its GPU
    nodes: int = 1  # over which the engine's replicas spread


@dataclass(frozen=True)
class Inventory:
    """The resources of each live node, and of each kind that an autoscaler may run, by count."""

    nodes: list[Resources]
    kinds: Sequence[tuple[Resources, int]]

    @classmethod
    def read(cls) -> Self:
        groups = node_groups()
        kinds = [(dict(g.resources), g.max_count if g.max_count >= 0 else 1 << 30) for g in groups]
        return cls([node["Resources"] for node in ray.nodes() if node["Alive"]], kinds)

    @property
    def everywhere(self) -> list[Resources]:
        return self.nodes + [kind for kind, count in self.kinds if count]

    def addable(self, bundle: Resources) -> int:
        """How many more such bundles an autoscaler may bring. Its limits count the live nodes."""
        most = sum(_holds(kind, bundle) * count for kind, count in self.kinds)
        return max(0, most - sum(_holds(node, bundle) for node in self.nodes))


def plan_group(config: EngineConfig, inventory: Inventory) -> tuple[dict[str, float], str]:
    """One shard's bundle, and the strategy that keeps the group on one node where it fits."""
    everywhere = inventory.everywhere
    has_gpus = any(node.get("GPU") for node in everywhere) or config.accelerator_type
    if config.device == "cpu" or (config.device == "auto" and not has_gpus):
        fits = any(node.get("CPU", 0) >= config.shards for node in inventory.nodes)
        return {"CPU": _CPU_SHARE}, "PACK" if fits else "SPREAD"
    least = _OVER_HALF_A_CARD if uses_nccl(config) else 0
    bundle = {"GPU": max(config.gpus_per_shard, least)}
    if config.accelerator_type:
        bundle[f"accelerator_type:{config.accelerator_type}"] = 0.001
    fits = any(_holds(node, bundle) >= config.shards for node in everywhere)
    return bundle, "STRICT_PACK" if fits else "PACK"


def _bundled(config: EngineConfig, inventory: Inventory, bundle: Resources, strategy: str) -> int:
    """How many shards share a bundle, and so a node. It is a stage, or an attention rank's part."""
    if config.engine == "vllm":  # One actor holds all its devices.
        return config.shards
    if bundle.get("GPU") != 1 or strategy != "PACK":  # Ray has no fractions of several GPUs.
        return 1
    most = max((_holds(node, bundle) for node in inventory.everywhere), default=0)
    sizes = config.stage_shards, config.tensor_parallel_size
    return next((size for size in sizes if size <= most), 1)


def _holds(node: Resources, bundle: Resources) -> int:
    return min(_fitting(name, node.get(name, 0), amount) for name, amount in bundle.items())


def _fitting(name: str, there: float, amount: float) -> int:
    """A share lies on one card. Ray tells only a node's sum, so that counts as whole cards."""
    if name == "GPU" and amount < 1:
        cards = _whole(there)
        return cards * _whole(1 / amount) + _whole((there - cards) / amount)
    return _whole(there / amount)


def _whole(number: float) -> int:
    return int(number + 1e-6)  # Sums of hundredths are not exact.


def replicas_that_fit(config: EngineConfig) -> int:
    bundle, strategy = plan_group(config, Inventory.read())
    if "GPU" not in bundle:
        return 1
    node_shards = [_holds(node, bundle) for node in _free_with(outdated_bundles())]
    if strategy == "STRICT_PACK":
        return max(1, sum(shards // config.shards for shards in node_shards))
    return max(1, sum(node_shards) // config.shards)


@asynccontextmanager
async def reserve(
    config: EngineConfig, names: RayNames, engine_shards: int
) -> AsyncIterator[Reservation]:
    """Waits for nodes that an autoscaler can add, and for Serve replicas that are draining."""
    check_ray()
    size = config.shards
    inventory = Inventory.read()
    bundle, strategy = plan_group(config, inventory)
    free = sum(_holds(node, bundle) for node in free_resources().values())
    can_grow = inventory.addable(bundle) >= max(1, size - free)
    together = _bundled(config, inventory, bundle, strategy)
    strategy = "STRICT_PACK" if together == size else strategy
    shared = {name: together * amount for name, amount in bundle.items()}
    possible = sum(_holds(node, shared) for node in inventory.nodes) >= size // together
    async with owned_group([shared] * (size // together), strategy, names) as group:
        ModelLog(logger, config.name).info("Placing %d shard(s)", size)
        deadline = time.monotonic() + (config.startup_timeout if can_grow else GRACE_SECONDS)
        group_need = shared, size // together
        engine_need = bundle, engine_shards
        rounds = config.startup_timeout / GRACE_SECONDS
        while not await asyncio.to_thread(group.wait, 1):  # Short waits, so it can be cancelled.
            check_ray()
            if possible and await off_loop(may_come_free, group):
                deadline = max(deadline, time.monotonic() + GRACE_SECONDS)
            elif time.monotonic() > deadline:
                rounds -= 1
                if rounds < 0 or not await off_loop(_make_room, group_need, engine_need):
                    raise EngineError(_shortage(bundle, size, strategy, can_grow))
                deadline = time.monotonic() + GRACE_SECONDS
        indices = [index for index in _by_node(group) for _ in range(together)]
        gpus = bundle.get("GPU", 0)
        nodes = sum(node["Alive"] for node in ray.nodes())
        yield Reservation(group, indices, gpus, config.gpus_per_shard, nodes)


def _by_node(group: PlacementGroup) -> list[int]:
    nodes = placement_group_table(group)["bundles_to_node_id"]
    return by_node([nodes[index] for index in range(group.bundle_count)])


def check_ray() -> None:
    if failure := Cluster.failure():
        raise EngineError(failure)


def may_come_free(group: PlacementGroup) -> bool:
    """Whether Ray is only slow to place the group, or Serve is stopping a replica. This blocks."""
    if placement_group_table(group)["stats"]["scheduling_state"] in _UNREFUSED:
        return True
    if not serve_is_running():
        return False
    from ray import serve

    return any(
        "STOPPING" in deployment.replica_states
        for application in serve.status().applications.values()
        for deployment in application.deployments.values()
    )


def _make_room(group: Need, engine: Need) -> bool:
    """Whether a Serve replica may still be placed, as those with older settings go. This blocks.

    With no room beside its deployment's old replicas, one of them goes first, if that can help.
    The device may then go to another model's new replica, whose own old one will follow.
    """

    def fits(given_back: list[tuple[str, dict[str, float]]]) -> bool:
        return _meets(group, given_back) and _meets(engine, given_back + own_bundles())

    if not in_serve_replica():
        return False
    if not fits([]) and fits(outdated_bundles()):
        stop_outdated_replica()
        return True
    return fits(outdated_bundles(whole_application=True))


def _meets(need: Need, given_back: list[tuple[str, dict[str, float]]]) -> bool:
    bundle, count = need
    return sum(_holds(node, bundle) for node in _free_with(given_back)) >= count


def _free_with(bundles: list[tuple[str, dict[str, float]]]) -> list[Resources]:
    """Each node's free resources, once these have been given back."""
    nodes: dict[str, Counter[str]] = defaultdict(Counter)
    for node, resources in *free_resources().items(), *bundles:
        nodes[node].update(resources)
    return list(nodes.values())


def _shortage(bundle: dict[str, float], size: int, strategy: str, can_grow: bool) -> str:
    name, *labels = bundle
    nodes = free_resources().values()
    free = sum(node.get(name, 0) for node in nodes if all(label in node for label in labels))
    where = " on one node" if strategy == "STRICT_PACK" else ""
    why = "no node came within startup_timeout" if can_grow else "no autoscaler can add enough"
    if bundle.get("GPU", 1) < 1:
        why += f"; each needs {bundle['GPU']:g} of one card"
    if bundle.get("GPU") == _OVER_HALF_A_CARD:
        why += ", so that no two share one. For less, give a placement_group"
    return (
        f"{size} shard(s) need {size * bundle[name]:g} {' '.join(bundle)}{where}, "
        f"but the Ray cluster has {free:g} free, and {why}"
    )
