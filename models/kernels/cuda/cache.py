"""Keeps Triton's cache of compiled kernels from ever preventing a start."""

import functools
import json
import tempfile
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from hocket.models.weights.scratch import Scratch


class _CheckedCache(FileCacheManager):
    def get_group(self, filename: str) -> dict[str, str] | None:
        """None, so that the kernel is compiled again, if a crash or a full disk has cut a file."""
        try:
            files = super().get_group(filename) or {}
            json.loads(Path(files[filename]).read_bytes())
            compiled = any(name.endswith(".cubin") for name in files)
            whole = all(Path(path).stat().st_size for path in files.values())
        except (OSError, KeyError, ValueError):
            return None
        return files if compiled and whole else None


@functools.cache
def guard_cache() -> Scratch | None:
    """With no folder to write in, this process compiles into one of its own, which is returned."""
    folder = None
    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        folder = Scratch()
    propagates = knobs.propagate_env
    knobs.propagate_env = False  # The environment may be the caller's.
    knobs.cache.manager_class = knobs.cache.manager_class or _CheckedCache
    if folder:
        knobs.cache.dir = str(folder.path)
    knobs.propagate_env = propagates
    return folder
