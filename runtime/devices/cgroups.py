"""The CPUs and the memory that a container allows this process, under cgroups v1 or v2.

The system's own figures are the whole host's. Ray reads the limits too, but only those of the root
group, and the local executor runs without it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")

# The files of a group's limit and its usage, and the prefix in memory.stat that includes subgroups.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def limit_threads(threads: int, neighbours: int = 1) -> int:
    """At most an equal share of the CPU quota: more threads would be throttled, and wait."""
    quota = math.inf
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [allowed, period] if allowed.isdigit():  # "max" and -1 mean no limit.
                quota = min(quota, int(allowed) / int(period))
    return max(1, int(min(threads, quota / neighbours)))


def available_memory() -> int:
    """Bytes that can still be allocated. Cached files count as free, since they give way."""
    available = psutil.virtual_memory().available
    for limit, used in _memory_limits():
        available = min(available, limit - used)
    return max(available, 0)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's memory, and how much of it is used."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(group / limit_file):
                case [limit] if limit.isdigit():
                    words = _words(group / "memory.stat")
                    stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cached = stats.get(f"{prefix}active_file", 0)
                    cached += stats.get(f"{prefix}inactive_file", 0)
                    yield int(limit), sum(map(int, _words(group / usage_file))) - cached


def _groups(controller: str) -> list[Path]:
    """This process's groups and all above them. A container may see only the topmost."""
    groups = []
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _MOUNT / controller if controllers else _MOUNT
            own = Path(path.lstrip("/"))
            groups += [root / group for group in (own, *own.parents)]
    return groups


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""
