"""Looks for whatever a dead replica has left behind."""

import asyncio
import ctypes
import gc
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from faults.oracle import Fault
from faults.watch import Watch
from hocket import Engine
from hocket.actors.hosts.ray_cluster import Cluster
from hocket.actors.replica import Replica

_PATIENCE_SECONDS = 45  # A link to a dead replica is given up after twice `stuck_timeout`.
_SPARE_DESCRIPTORS = 8  # Ray opens and closes connections by itself.
_SPARE_BYTES = 48 << 20
_SET_CHILD_SUBREAPER = 36

Found = dict[str, object]


def adopt_orphans() -> None:
    """A process that outlives its parent then still counts among this one's descendants."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


async def _insist(look: Callable[[], Awaitable[Found]]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while left := {name: found for name, found in (await look()).items() if found}:
        if time.monotonic() > deadline:
            raise Fault(f"left behind: {left}")
        await asyncio.sleep(0.2)


def _descendants() -> dict[int, str]:
    """The living, with their commands."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found[process.pid] = " ".join(process.cmdline())[:100]
    return found


def _actors_and_groups() -> tuple[int, int]:
    actors = ray._private.state.actors().values()
    groups = ray.util.placement_group_table().values()
    return (
        sum(actor["State"] != "DEAD" for actor in actors),
        sum(group["state"] != "REMOVED" for group in groups),
    )


def _actor_processes() -> set[int]:
    """Ray names a worker for its actor's class."""
    names = "ray::RayShard", "ray::SchedulerActor"
    return {pid for pid, command in _descendants().items() if command.startswith(names)}


class EngineLeftovers:
    """Of an idle engine whose replicas all serve. The driver is compared with its first look."""

    def __init__(self, engine: Engine, watch: Watch) -> None:
        self._engine = engine
        self._watch = watch
        self._files = self._temporary_files()
        self._descriptors: int | None = None
        self._bytes: int | None = None
        self.grown_bytes = 0

    async def check(self) -> None:
        await _insist(self._look)

    async def _look(self) -> Found:
        supervisor = self._watch.supervisor
        stats = await self._engine.stats()
        pids = {pid for shard in stats.shards for pid in (shard.pid, shard.scheduler_pid)}
        replicas = len(supervisor.managed)
        actors, groups = _actors_and_groups()
        gc.collect()
        held = sum(type(each) is Replica for each in gc.get_objects())
        driver = psutil.Process()
        self._descriptors = self._descriptors or driver.num_fds()
        self._bytes = self._bytes or driver.memory_info().rss
        self.grown_bytes = driver.memory_info().rss - self._bytes
        return {
            "tokens of KV": stats.kv_tokens_held,
            "requests": stats.running + stats.waiting + len(supervisor.router),
            "actors": actors - len(pids),
            "placement groups": groups - replicas,
            "processes": _actor_processes() ^ pids,
            "temporary files": self._temporary_files() - self._files,
            "replicas in the driver": max(0, held - replicas - 1),  # The oracle has one.
            "descriptors": max(0, driver.num_fds() - self._descriptors - _SPARE_DESCRIPTORS),
            "bytes in the driver": max(0, self.grown_bytes - _SPARE_BYTES),
        }

    def _temporary_files(self) -> set[Path]:
        """But for the weights that serve, and for Ray's logs, which go when Ray does."""
        assert Cluster.private
        rays = Path(Cluster.private.environment["RAY_TMPDIR"])
        folders = [each for each in Path(tempfile.gettempdir()).iterdir() if each != rays]
        files = {path for each in folders for path in [each, *each.rglob("*")] if path.is_file()}
        saved = self._watch.supervisor.history.current.tensors.values()
        needed = {piece.path for pieces in saved for piece in pieces}
        return {path for path in files - needed if path.name != ".hocket-lock"}


async def check_ray_is_empty() -> None:
    """Once an engine has closed."""

    async def look() -> Found:
        actors, groups = _actors_and_groups()
        return {"actors": actors, "placement groups": groups, "processes": _actor_processes()}

    await _insist(look)


class MachineLeftovers:
    """Made before Ray starts, and checked after it has ended."""

    def __init__(self) -> None:
        self._shared = set(os.listdir("/dev/shm"))

    async def check(self) -> None:
        await _insist(self._look)

    async def _look(self) -> Found:
        return {
            "processes": _descendants(),
            "temporary files": list(Path(tempfile.gettempdir()).glob("hocket-*")),
            "shared-memory files": set(os.listdir("/dev/shm")) - self._shared,
        }
