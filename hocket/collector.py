"""Keeps Python's cycle collector out of the way, in a process that only runs a bulk job."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_A_COLLECTION = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """At its usual pace the collector walks every open row again and again, and frees none.

    Nothing is frozen: a replica that is replaced meanwhile must still be collected.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
