"""Runs a replica's actors as Ray actors in one placement group."""

import asyncio
import gc
import importlib
import math
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hocket.actors.channel import Address
from hocket.actors.hosts import ray_given_group
from hocket.actors.hosts.host import Placement, ShardLocation
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.hosts.ray_placement import Reservation, replicas_that_fit, reserve
from hocket.actors.names import RayNames, ReplicaName
from hocket.actors.scheduler import SchedulerActor
from hocket.actors.shard import Shard
from hocket.actors.tasks import together
from hocket.actors.vllm import VllmActor
from hocket.models.hosted.spec import HostedSpec
from hocket.runtime.cache.memory import Memory
from hocket.runtime.cache.sizes import Budget
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError
from hocket.runtime.settings import Settings

_SHARD_CODE = "hocket.runtime.execution.runner"
_HOSTED_CODE = "hocket.models.hosted.model"


class _Located:
    async def location(self) -> ShardLocation:
        """Where Ray has put this shard, as if it had the node to itself."""
        host = ray.util.get_node_ip_address()
        if gpu_ids := ray.get_gpu_ids():
            # Ray usually makes ours the only visible GPU, but can be told to leave that alone.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            index = visible.split(",").index(str(gpu_ids[0])) if visible else gpu_ids[0]
            return ShardLocation(host=host, pid=os.getpid(), device=f"cuda:{index}", nccl=True)
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        allowed = min(int(node["Resources"]["CPU"]), len(os.sched_getaffinity(0)))
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        return ShardLocation(host=host, pid=os.getpid(), device="cpu", threads=cores)


class RayShard(Shard, _Located):
    async def memory(self, location: ShardLocation) -> Memory:
        _import_for_good(_SHARD_CODE)
        return await super().memory(location)

    async def load(
        self, settings: Settings, index: int, location: ShardLocation, store: Address | None
    ) -> Budget:
        if isinstance(settings.model.spec, HostedSpec):
            _import_for_good(_HOSTED_CODE)
        return await super().load(settings, index, location, store)


def _import_for_good(module: str) -> None:
    """The collector would walk torch's and transformers' objects many times, and free none."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


class RayVllm(VllmActor, _Located):
    pass


class RayActor:
    def __init__(
        self,
        actor: type,
        name: str,
        ray_name: str,
        secret: bytes,
        group: PlacementGroup,
        index: int,
        gpus: float,
    ) -> None:
        """`name` is for errors."""
        strategy = PlacementGroupSchedulingStrategy(group, index)
        self._name = name
        self.handle: Any = (
            ray.remote(actor)
            .options(name=ray_name, num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)
            .remote(secret)
        )

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.handle, method).remote(*args)
        except RayTaskError as error:
            raise error.cause from error
        except OutOfMemoryError as error:
            raise EngineError(f"{self._name} died: its node ran low on memory") from error
        except RayError as error:
            raise EngineError(f"{self._name} died") from error

    async def kill(self) -> None:
        """Return once the process is gone: a dying one would still hold its GPU's memory."""
        ray.kill(self.handle)
        while True:
            try:
                await self.handle.__ray_ready__.remote()
            except RayError:
                return


connected = Cluster.connected
room = replicas_that_fit
usable_bundles = ray_given_group.usable_bundles


@asynccontextmanager
async def _reserved(
    config: EngineConfig, names: RayNames, engine_shards: int
) -> AsyncIterator[Reservation]:
    if config.placement_group:
        yield await ray_given_group.reserve_in_group(config)
        return
    async with reserve(config, names, engine_shards) as reservation:
        yield reservation


@asynccontextmanager
async def place(
    config: EngineConfig, secret: bytes, replica_sizes: tuple[int, ...], name: ReplicaName
) -> AsyncIterator[Placement]:
    names = RayNames(config.name, name)
    async with _reserved(config, names, sum(replica_sizes)) as reservation:
        group = reservation.group
        first = reservation.bundles[0]
        if config.engine == "vllm":
            gpus = reservation.shard_gpus * config.shards
            scheduler = RayActor(RayVllm, "vLLM", names.actor("vllm"), secret, group, first, gpus)
            shards = []
        else:
            scheduler = RayActor(
                SchedulerActor, "the scheduler", names.actor("scheduler"), secret, group, first, 0
            )
            shards = [
                RayActor(
                    RayShard,
                    f"shard {rank}",
                    names.actor(f"shard-{rank}"),
                    secret,
                    group,
                    bundle,
                    reservation.shard_gpus,
                )
                for rank, bundle in enumerate(reservation.bundles)
            ]
        try:
            locations = await _locate(shards or [scheduler], reservation, config)
            # Replicas on CPUs are taken to be spread evenly over the nodes.
            node_replicas = math.ceil(len(replica_sizes) / reservation.nodes)
            shared = [_share_node(location, locations, node_replicas) for location in locations]
            pid = await scheduler.call("__ray_call__", lambda _: os.getpid())
            yield Placement(scheduler, [*shards], shared, pid)
        finally:
            if not Cluster.failure():
                await _end(scheduler, shards)


async def _locate(
    actors: list[RayActor], reservation: Reservation, config: EngineConfig
) -> list[ShardLocation]:
    """In a caller's group, another actor may have taken what was free a moment ago."""
    try:
        async with asyncio.timeout(config.startup_timeout if config.placement_group else None):
            locations = await together(*(actor.call("location") for actor in actors))
    except TimeoutError:
        raise EngineError(
            f"Ray did not start the shards in bundles {reservation.bundles} of their placement "
            "group within startup_timeout"
        ) from None
    return [replace(location, memory_share=reservation.memory_share) for location in locations]


async def _end(scheduler: RayActor, shards: list[RayActor]) -> None:
    if not shards:  # vLLM has processes of its own to end.
        with suppress(EngineError, TimeoutError):
            await asyncio.wait_for(scheduler.call("close"), 30)
    # Killed, not asked: a group's destructor can block on a dead peer.
    killed = asyncio.gather(*(actor.kill() for actor in [scheduler, *shards]))
    await asyncio.wait([killed], timeout=5)
    killed.cancel()


def _share_node(
    location: ShardLocation, locations: list[ShardLocation], node_replicas: int
) -> ShardLocation:
    if location.threads is None:
        return location
    neighbours = node_replicas * sum(other.host == location.host for other in locations)
    return replace(location, neighbours=neighbours, threads=max(1, location.threads // neighbours))
