"""Hashes of whole files, fast enough to take at every start."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

# A file's digest is that of its blocks' digests. Batch results store it, so this size is fixed.
_BLOCK_BYTES = 64 << 20
_READ_BYTES = 256 << 10  # stays in a core's cache between the read and the hash
_MAX_THREADS = 16
_CLOCK_TICK = 0.02
_COARSE_CLOCK_TICK = 2.0  # of file systems that keep whole seconds


class Stamp(NamedTuple):
    """What `stat` says of a file. No program can set `changed` back, as it can `modified`."""

    inode: int
    size: int
    modified: int
    changed: int


def read_stamp(path: Path) -> Stamp:
    found = path.stat()
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def settled_stamp(path: Path) -> Stamp:
    """A stamp that any later write alters. One in the same tick as the last write would not."""
    stamp = read_stamp(path)
    tick = _CLOCK_TICK if stamp.changed % 10**9 else _COARSE_CLOCK_TICK
    if abs(time.time() - stamp.changed / 1e9) < tick:
        time.sleep(tick)
    return stamp


def digest_bytes(data: bytes) -> str:
    """What `digest_file` gives for a file with this content."""
    starts = range(0, len(data), _BLOCK_BYTES)
    return _join([xxhash.xxh3_128_digest(data[start : start + _BLOCK_BYTES]) for start in starts])


def digest_file(path: Path) -> str:
    """The file is read, not mapped: a mapped file that is cut short kills its reader."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        starts = range(0, os.fstat(file.fileno()).st_size, _BLOCK_BYTES)
        return _join(list(pool.map(partial(_digest_block, file.fileno()), starts)))


def names_weights(key: str) -> bool:
    """Of a key of `Checkpoint.digests`. A hub model has only its commit."""
    return key == "commit" or ".safetensors" in key


def fingerprint_of(digests: dict[str, str]) -> str:
    return digest_bytes(json.dumps(digests, sort_keys=True).encode())


def _digest_block(descriptor: int, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    stop = start + _BLOCK_BYTES
    while start < stop and (count := os.preadv(descriptor, [buffer[: stop - start]], start)):
        digest.update(buffer[:count])
        start += count
    return digest.digest()


def _join(digests: list[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))
