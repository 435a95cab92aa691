"""An output in a store. Stores cannot append, so a local copy is uploaded whole now and then.

The copy lies in a scratch folder, which goes with the job. While uploads fail it lies outside that
folder instead, under a name that the next job with the same output looks for.
"""

import asyncio
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hocket.batch.faults import explain, without_secrets
from hocket.batch.files import connect, move, patiently
from hocket.batch.storage import Storage

_BLOCK_BYTES = 1 << 20
_INTERRUPTED_SECONDS = 5.0  # Whoever sent the signal may soon kill the job.
_logger = logging.getLogger(__name__)


class RemoteStorage(Storage):
    def __init__(self, location: str, copy: Path) -> None:
        """`copy` holds what the store has, if it has anything."""
        super().__init__(without_secrets(location), copy)
        self._location = location
        key = hashlib.blake2b(f"{os.getuid()} {location}".encode(), digest_size=8).hexdigest()
        self._unsaved = Path(tempfile.gettempdir(), f"hocket-unsaved-{key}.jsonl")
        # The temporary folder is shared, and another user's file is no result of ours.
        self._inherited = self._unsaved.exists() and self._unsaved.lstat().st_uid == os.getuid()
        self._moved_out = False
        if self._inherited:
            self.name += f" (with its unsaved rows in {self._unsaved})"

    @property
    def is_one_file(self) -> bool:
        return not self._inherited

    def lines(self) -> Iterator[bytes]:
        yield from super().lines()
        if self._inherited:
            with self._unsaved.open("rb") as file:
                yield from file

    async def begin(self) -> None:
        await patiently(f"write {self.name}", self._upload)
        if self._inherited:
            self._unsaved.unlink(missing_ok=True)
            self._inherited = False
            self.name = f"the output {without_secrets(self._location)}"

    async def save_if_due(self) -> None:
        """The job goes on while the store is away."""
        was_away = self._moved_out
        try:
            await super().save_if_due()
        except Exception as error:
            if not was_away:
                cause = explain(error)
                _logger.warning("cannot write %s: %s; %s", self.name, cause, self._whereabouts())

    async def finish(self, interrupted: bool) -> None:
        if self._size == self._saved:
            return
        seconds = _INTERRUPTED_SECONDS if interrupted else None
        try:
            # The store took an upload at the start, so even a refusal may pass.
            await patiently(f"write {self.name}", self._save, lambda _: True, seconds)
        except OSError as error:
            raise OSError(f"{error}; {self._whereabouts()}") from error
        except asyncio.CancelledError:
            if self._moved_out:
                _logger.warning("cannot write %s; %s", self.name, self._whereabouts())
            raise

    def _save(self) -> None:
        try:
            self._upload()
        except Exception:
            self._move_out()
            raise
        if self._moved_out:
            self._unsaved.replace(self._path)
            self._moved_out = False

    def _move_out(self) -> None:
        """A rename needs no room on the disk, and appends follow the open file."""
        if not self._moved_out:
            self._path.chmod(0o600)
            self._path.replace(self._unsaved)
            self._moved_out = True

    def _whereabouts(self) -> str:
        return f"the next run on this machine will find the unsaved rows in {self._unsaved}"

    def _upload(self) -> None:
        size = self._size
        with connect(self._location) as (store, path):
            draft = f"{path}.partial"  # An upload that fails half-way must not replace the output.
            with store.open(draft, "wb") as target:
                for offset in range(0, size, _BLOCK_BYTES):
                    count = min(_BLOCK_BYTES, size - offset)
                    target.write(os.pread(self._file.fileno(), count, offset))
            try:
                move(store, draft, path)
                store.invalidate_cache()
                stored = store.info(path).get("size")
            except FileNotFoundError as error:  # A move may ask `exists`, which hides faults.
                raise ConnectionError(f"the upload was taken, but not found: {error}") from error
            if stored not in (size, None):  # WebHDFS says nothing when it declines a move.
                raise ConnectionError(f"the store holds {stored} bytes of the {size} sent")
        self._saved = size
