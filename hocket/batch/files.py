"""Files at paths and URLs. A store's passing faults are waited out."""

import asyncio
import ftplib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.core import has_magic, split_protocol

from hocket.actors.tasks import off_loop, to_the_end
from hocket.batch.faults import explain, is_disk_full, may_pass, without_secrets
from hocket.models.weights.scratch import naming_the_disk

PATIENCE_SECONDS = 60.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_logger = logging.getLogger(__name__)


class LocationError(ValueError):
    """The URL can never be used."""


def local_path(location: str) -> Path | None:
    """None for a file in a store."""
    if "::" in location or split_protocol(location)[0] not in (None, "file", "local"):
        return None
    return Path(fsspec.url_to_fs(location)[1])


@contextmanager
def connect(location: str) -> Iterator[tuple[Any, str]]:
    """The store and the path in it. Some stores are contacted here already."""
    try:
        store, path = fsspec.url_to_fs(location)
    except (ImportError, ValueError) as error:  # fsspec names the package that a URL needs.
        raise LocationError(without_secrets(str(error))) from None
    store.invalidate_cache()
    try:
        yield store, path
    except Exception:
        store.clear_instance_cache()  # An FTP or SSH store never reopens a broken connection.
        raise


def download(location: str, target: Path) -> None:
    """Returns with no target only if the store says that there is no such file.

    fsspec's `exists` and `isfile` answer False to any error, and for HTTP and FTP its `info` takes
    a fault for "not found" too. So a read has the last word.
    """
    target.unlink(missing_ok=True)
    with connect(location) as (store, path):
        info: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            info = store.info(path)
        if info.get("type") == "directory":
            raise LocationError(f"{without_secrets(location)} is a folder")
        try:
            store.get_file(path, str(target))
        except Exception as error:
            if is_disk_full(error):
                with naming_the_disk():
                    raise
            if not _says_absent(error) or (info and isinstance(error, ftplib.error_perm)):
                raise  # FTP has one code for "not found" and "forbidden".
            if info:
                raise ConnectionError(f"it was listed, but not found: {error}") from error
            target.unlink(missing_ok=True)
            return
    if not target.is_file() or target.stat().st_size < (info.get("size") or 0):
        raise ConnectionError("the download was cut short")


def _says_absent(error: Exception) -> bool:
    if isinstance(error, ftplib.error_perm):
        return str(error).startswith("550")
    return isinstance(error, FileNotFoundError)


def move(store: Any, source: str, target: str) -> None:
    """An object store's `mv` takes `out[1]` for a pattern. Its calls for one file do not."""
    if has_magic(source):
        with suppress(NotImplementedError):  # A store that cannot copy renames, with no patterns.
            store.cp_file(source, target)
            store.rm_file(source)
            return
    store.mv(source, target)


async def patiently(
    action: str,
    work: Callable[[], None],
    retries: Callable[[Exception], bool] = may_pass,
    seconds: float | None = None,
) -> None:
    """Runs blocking work until it succeeds. Raises `OSError` once it is given up."""
    deadline = None
    pause = _FIRST_PAUSE
    while True:
        try:
            return await to_the_end(off_loop(work))
        except LocationError:
            raise
        except Exception as error:
            failure = f"cannot {action}: {explain(error)}"
            if not retries(error) or (deadline and time.monotonic() > deadline):
                raise OSError(failure) from error
            if deadline is None:
                patience = seconds or PATIENCE_SECONDS
                deadline = time.monotonic() + patience
                _logger.warning("%s; trying again for %.0f seconds", failure, patience)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
