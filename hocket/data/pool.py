"""How many engines a stage has, how many rows each holds, and how they fit the cluster."""

import math
import operator
import os
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import ray.data

from hocket.actors.hosts.ray_placement import Inventory, plan_group, replicas_that_fit
from hocket.runtime.config import EngineConfig, Role

Concurrency = int | tuple[int, int]

_LEAST_ROWS = 64  # Each batch costs Ray Data a task, and a writer a file.
_MOST_ROWS = 1024  # A killed actor loses its open batches.
# A batch stays open until its longest reply ends, so an engine holds many times what it can run.
# Among several, the first to start must not take everything.
_FILLS_ALONE = 16
_FILLS_AMONG_OTHERS = 8
_LEAST_BATCHES = 4
_MOST_BATCHES = 128  # Each has a thread.
_PATHS = ("model", "tokenizer", "speculative_model", "chat_template")


@dataclass(frozen=True)
class Pool:
    config: EngineConfig
    least: int
    most: int
    # These two are 0 until `fitted`, unless the user chose them.
    batch_size: int
    open_batches: int  # of each engine
    # These two are for an actor that runs the shards itself.
    actor_gpus: int = 0
    actor_threads: int = 0
    joins_blocks: bool = True
    whole_cpus: float = math.inf  # that CPU shards leave, in a cluster that cannot grow

    @classmethod
    def plan(
        cls,
        config: EngineConfig,
        concurrency: Concurrency,
        batch_size: int | None,
        open_batches: int | None,
    ) -> Self:
        least, most = _read_concurrency(concurrency)
        if most > 1 and config.placement_group:
            raise ValueError("an engine takes all of placement_group, so concurrency must be 1")
        if most > 1 and config.replicas == "auto":
            raise ValueError('replicas="auto" takes every free GPU, so concurrency must be 1')
        if batch_size is not None:
            batch_size = _count("batch_size", batch_size)
        if open_batches is not None:
            open_batches = _count("max_concurrent_batches", open_batches)
        return cls(_with_absolute_paths(config), least, most, batch_size or 0, open_batches or 0)

    def block_by_block(self) -> Self:
        """For blocks that Ray Data could not join into a batch. Each may have a single row."""
        return replace(self, joins_blocks=False, open_batches=self.open_batches or _MOST_BATCHES)

    def fitted(self, inventory: Inventory, held_cpus: float) -> Self:
        """To a cluster, in which other stages' actors hold some CPUs."""
        if self.config.placement_group:  # Its maker has reserved the shards' room.
            return self._sized()
        bundle, _ = plan_group(self.config, inventory)
        if "GPU" not in bundle:
            return self._on_cpus(inventory, held_cpus)._sized()
        if self.config.executor == "local":
            return replace(self, actor_gpus=self.config.shards)._sized()
        return self._within_gpus(inventory.addable(bundle))._sized()

    def options(self) -> dict[str, Any]:
        """For `map_batches`. The actor reserves no CPU, which a reader or a writer may need."""
        # Ray Data adds an actor only when tasks queue on those that it has.
        queued = self.open_batches if self.least < self.most else 0
        compute = ray.data.ActorPoolStrategy(
            min_size=self.least,
            max_size=self.most,
            max_concurrent_calls_per_actor=self.open_batches,
            max_tasks_in_flight_per_actor=self.open_batches + queued,
            enable_true_multi_threading=True,
        )
        # Ray would give the actor one thread.
        variables = {"OMP_NUM_THREADS": str(self.actor_threads)}
        return {
            "batch_size": self.batch_size if self.joins_blocks else None,
            "compute": compute,
            "num_cpus": 0,
            "num_gpus": self.actor_gpus,
            "runtime_env": {"env_vars": variables} if self.actor_threads else None,
        }

    @property
    def _replicas(self) -> dict[Role, int]:
        return {role: 1 if count == "auto" else count for role, count in self.config.roles.items()}

    @property
    def _engine_shards(self) -> int:
        replicas = self._replicas.items()
        return sum(count * self.config.for_role(role).shards for role, count in replicas)

    def _on_cpus(self, inventory: Inventory, held_cpus: float) -> Self:
        """A shard reserves a part of a CPU, and a task that finds no whole one never starts."""
        cpus = [int(node["CPU"]) for node in inventory.everywhere if node.get("CPU")]
        whole = sum(cpus) - min(len(cpus), self.most * self._engine_shards)
        if self.config.executor == "ray" and whole - held_cpus >= 1:
            return self if inventory.kinds else replace(self, whole_cpus=whole)
        config = msgspec.structs.replace(self.config, executor="local")
        threads = max(1, min(cpus, default=1) // (self.most * config.shards))
        return replace(self, config=config, actor_threads=threads)

    def _within_gpus(self, addable_gpus: int) -> Self:
        """Ray Data does not see the shards' GPUs, and would add an engine that cannot start."""
        config = self.config
        replicas = replicas_that_fit(config)
        if config.replicas == "auto" and not config.prefill_replicas:
            return replace(self, config=msgspec.structs.replace(config, replicas=replicas))
        engines = (replicas * config.shards + addable_gpus) // self._engine_shards
        return replace(self, most=max(self.least, min(self.most, engines)))

    def _sized(self) -> Self:
        capacity = sum(self._replicas.values()) * self.config.running_seqs
        batch_size = self.batch_size or min(max(capacity, _LEAST_ROWS), _MOST_ROWS)
        fills = _FILLS_ALONE if self.most == 1 else _FILLS_AMONG_OTHERS
        enough = min(max(math.ceil(fills * capacity / batch_size), _LEAST_BATCHES), _MOST_BATCHES)
        return replace(self, batch_size=batch_size, open_batches=self.open_batches or enough)


def _read_concurrency(given: Any) -> tuple[int, int]:
    bounds = given if isinstance(given, tuple | list) else (given, given)
    counts = [_count("concurrency", bound) for bound in bounds]
    if len(counts) != 2 or counts[0] > counts[1]:
        raise ValueError(f"concurrency must be a number or (min, max), not {given!r}")
    return counts[0], counts[1]


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return operator.index(value)


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """A cluster's workers have a working folder of their own."""
    paths = {name: _absolute(getattr(config, name)) for name in _PATHS}
    loras = {name: _absolute(path) for name, path in (config.lora_modules or {}).items()}
    return msgspec.structs.replace(config, **paths, lora_modules=loras or None)


def _absolute(path: str | None) -> str | None:
    return os.path.abspath(path) if path and os.path.exists(path) else path
