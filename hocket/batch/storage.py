"""Where results are appended: the output file itself, or a local copy of a remote one."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

_SAVE_SECONDS = 10


class Storage:
    """Object stores cannot append, so a remote output is replaced whole from time to time."""

    def __init__(self, location: str) -> None:
        self._filesystem, self._remote = fsspec.url_to_fs(location)
        self._spool, self._location = None, location
        if isinstance(self._filesystem, LocalFileSystem):
            self._path = Path(self._remote).resolve()
            if "runtime_resources" in self._path.parts:
                raise ValueError(
                    f"the output {location} is inside Ray's temporary copy of the working "
                    "directory, and would be lost; give a URL, or a path on shared storage"
                )
            if self._path.exists() and not self._path.is_file():
                raise ValueError(f"the output {location} is not a regular file")
            self._path.parent.mkdir(parents=True, exist_ok=True)
        else:
            self._spool = tempfile.TemporaryDirectory(prefix="hocket-")
            self._path = Path(self._spool.name, "results")
            if self._filesystem.exists(self._remote):
                self._filesystem.get_file(self._remote, str(self._path))
        self._file = self._locked(self._path)
        self._size = os.fstat(self._file.fileno()).st_size
        self._saved, self._due = -1, 0.0

    def lines(self) -> Iterable[bytes]:
        self._file.seek(0)
        return self._file

    def replace(self, lines: Iterable[bytes]) -> None:
        """At any moment the path holds the old lines or the new, whole."""
        draft = self._path.with_name(f".{self._path.name}.partial")
        draft.unlink(missing_ok=True)
        file = self._locked(draft)
        shutil.copymode(self._path, draft)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
        draft.replace(self._path)
        self._file.close()
        self._file, self._size = file, file.tell()

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self._size += len(line)

    def save(self, now: bool = False) -> None:
        """Make what has been appended durable. It blocks, and may run beside `append`."""
        size, began = self._size, time.monotonic()
        if size == self._saved or (began < self._due and not now):
            return
        os.fsync(self._file.fileno())
        if self._spool:
            draft = f"{self._remote}.partial"
            with self._path.open("rb") as source, self._filesystem.open(draft, "wb") as target:
                while block := source.read(min(1 << 20, size - source.tell())):
                    target.write(block)
            self._filesystem.mv(draft, self._remote)
        # However large the output grows, saving takes a tenth of the time at most.
        self._saved = size
        self._due = began + max(_SAVE_SECONDS, 10 * (time.monotonic() - began))

    def close(self) -> None:
        self._file.close()
        if self._spool:
            self._spool.cleanup()

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"another job is writing {self._location}") from None
        return file
