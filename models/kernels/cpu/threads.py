"""Shares a kernel's items among threads. Each does its own stretch, then helps with the others'.

A server's other processes keep taking a core for a moment. With fixed shares, all would wait.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic
from numpy import ndarray

from hocket.models.kernels.cpu.compile import kernel
from hocket.models.kernels.cpu.progress import mark_progress


@numba.njit(inline="always")
def for_each(work: Any, items: int, shared_from: int, operands: Any) -> None:
    """`work(item, *operands)` for brief items, in fixed shares. The caller is a parallel kernel.

    Fewer than `shared_from` are not worth waking the other threads for.
    """
    if items < shared_from:
        for item in range(items):
            work(item, *operands)
    else:
        for index in numba.prange(items):
            work(np.int64(index), *operands)


@kernel()
def stretches(items: int, threads: int) -> ndarray:
    """For each thread, on a cache line of its own: its next item, and where its items end."""
    cursors = np.empty((threads, 16), np.int64)
    for thread in range(threads):
        cursors[thread, 0] = items * thread // threads
        cursors[thread, 1] = items * (thread + 1) // threads
    return cursors


@intrinsic
def _advance(_: Any, cursor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(cursor), emit


@kernel(_nrt=False)
def claim(cursors: ndarray, thread: int) -> int:
    """An item that no other thread will get, or -1 once all are taken."""
    mark_progress()
    for turn in range(len(cursors)):
        cursor = cursors[(np.int64(thread) + turn) % len(cursors)]
        item = _advance(cursor)
        if item < cursor[1]:
            return item
    return -1
