"""Temporary folders that do not outlast their process, even if it is killed.

A folder's owner holds a lock on a file in it, which the system drops when the owner dies. Whoever
starts next removes the folders that nobody holds. A lock on the folder itself would not do: NFS
shows it to no other machine.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX = "hocket-"
_MARK = ".hocket-lock"  # A user's own folder may have the same prefix.


class Scratch:
    """A folder that only this user can enter. As a context manager it gives its path."""

    def __init__(self, parent: str | None = None) -> None:
        remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        unlocked = self.path / f"{_MARK}.new"
        lock = unlocked.open("wb")
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())
        fcntl.flock(lock, fcntl.LOCK_EX)
        unlocked.rename(self.path / _MARK)  # Only once it is locked may others consider it.

    def close(self) -> None:
        self._remove()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def remove_abandoned(parent: str | None = None) -> None:
    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It has no mark, is held or another user's, or has just gone.
            with (folder / _MARK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


@contextmanager
def naming_the_disk() -> Iterator[None]:
    """Around writes to a `Scratch`, whose errors do not say which disk is full."""
    try:
        yield
    except OSError as error:
        place = f"the temporary folder {tempfile.gettempdir()}, which TMPDIR sets"
        raise OSError(error.errno, f"{error.strerror} in {place}") from error


def _remove(folder: Path, lock: BinaryIO, owner: int) -> None:
    lock.close()  # NFS cannot remove a folder that has an open file.
    if os.getpid() == owner:  # A forked child's exit must leave its parent's folder alone.
        shutil.rmtree(folder, ignore_errors=True)
