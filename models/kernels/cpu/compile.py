"""Compiles the CPU's kernels with Numba, and keeps the machine code on disk where it can.

Numba's own cache knows only the file that defines a kernel, though code from the other files is
compiled into it. It also trusts a damaged entry, and two processes that write at once can mix
theirs up. So each entry here is one file with a checksum, named for all that went into it.
Numba's private names are used in this file alone.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, codegen, serialize

from hocket.models.caches import PAGE_SIZE

_DIGEST_CHARS = 16

# No fastmath: it lets a loop's vectors, its remainder and each inlined copy round in its own way,
# and a row's bits would depend on its neighbours. `tiles` and `lanes` have the sums.
JIT: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
# For functions that allocate nothing. Counting references costs more than their work does.
INNER = JIT | {"_nrt": False}


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`. With no folder to write in, each process compiles for itself."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # Numba has found no such folder.
            cache = caching.FunctionCache(function)
            name = f"{Path(function.__code__.co_filename).stem}.{function.__name__}"
            cache._cache_file = _Entries(Path(cache.cache_path), name)
            dispatcher._cache = cache
        return dispatcher

    return decorate


def target_features() -> list[str]:
    """What Numba compiles for, such as "+avx2". Its settings may leave some of the host's out."""
    chosen = numba.config.CPU_FEATURES
    return (codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_DIGEST_CHARS // 2).hexdigest()


def _edition() -> str:
    folder = Path(__file__).parent
    paths = [*folder.glob("*.py"), *folder.parent.glob("*.py")]  # The latter have constants.
    sources = [path.read_bytes() for path in sorted(paths)]
    return _digest(repr([sources, PAGE_SIZE, numba.__version__, llvmlite.__version__]).encode())


_EDITION = _edition()


class _Entries:
    """One kernel's files. A key holds the argument types, the processor and Python's bytecode."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name

    def load(self, key: object) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        code = stored[_DIGEST_CHARS:]
        return pickle.loads(code) if stored.startswith(_digest(code).encode()) else None

    def save(self, key: object, compiled: Any) -> None:
        code = serialize.dumps(compiled)
        unfinished = self._folder / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):  # On a full disk, the next start compiles again.
            try:
                unfinished.write_bytes(_digest(code).encode() + code)
                unfinished.replace(self._path(key))
            finally:
                unfinished.unlink(missing_ok=True)
            for path in self._folder.glob(f"{self._name}-*"):
                if _EDITION not in path.name:
                    path.unlink()

    def _path(self, key: object) -> Path:
        return self._folder / f"{self._name}-{_EDITION}-{_digest(repr(key).encode())}.nbc"
