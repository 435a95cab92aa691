"""The local file that results are appended to."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from hocket.actors.tasks import off_loop, to_the_end

_SAVE_SECONDS = 10


class Storage:
    def __init__(self, location: str, path: Path | None = None) -> None:
        """`location` is the output as the user wrote it, and `path` is where that leads."""
        self.name = f"the output {location}"
        self._path = (path or Path(location)).resolve()
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self.name} is not a regular file")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._locked(self._path)
        self._draft = self._path.with_name(f".{self._path.name}.partial")
        self._draft.unlink(missing_ok=True)  # A killed job may have left one.
        self._size = os.fstat(self._file.fileno()).st_size
        self._saved = self._size
        self._due = 0.0

    @property
    def is_one_file(self) -> bool:
        """If not, `replace` must gather the lines before any is appended."""
        return True

    def lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from file

    def replace(self, lines: Iterable[bytes]) -> None:
        """At any moment the path holds the old lines or the new, whole."""
        with self._writing():
            file = self._locked(self._draft)
            try:
                shutil.copymode(self._path, self._draft)
                with self._draft.open("wb") as buffered:
                    buffered.writelines(lines)
                os.fsync(file.fileno())
                self._draft.replace(self._path)
            except BaseException:
                file.close()
                self._draft.unlink(missing_ok=True)
                raise
        self._file.close()
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._saved = self._size

    def append(self, line: bytes) -> None:
        """The whole line, or none of it."""
        with self._writing():
            try:
                written = 0
                while written < len(line):
                    written += os.write(self._file.fileno(), line[written:])
            except OSError:
                self._file.truncate(self._size)
                raise
        self._size += len(line)

    async def begin(self) -> None:
        """Shows, before any work is done, that results can be saved."""
        await off_loop(self._save)

    async def save_if_due(self) -> None:
        """Makes what has been appended durable. It may run beside `append`."""
        began = time.monotonic()
        if self._size == self._saved or began < self._due:
            return
        try:
            await to_the_end(off_loop(self._save))
        finally:
            # However large the output grows, saving takes a tenth of the time at most.
            self._due = began + max(_SAVE_SECONDS, 10 * (time.monotonic() - began))

    async def finish(self, interrupted: bool) -> None:
        self._save()

    def close(self) -> None:
        self._file.close()

    def _save(self) -> None:
        size = self._size
        with self._writing():
            os.fsync(self._file.fileno())
        self._saved = size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The error of a write names no file by itself."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(self._path)) from error

    def _locked(self, path: Path) -> FileIO:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"another job is writing {self.name}") from None
        return file
