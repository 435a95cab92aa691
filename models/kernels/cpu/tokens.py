"""Reads single tokens from a sparse cache's pool, whose keys lie in rows as its values do.

A chosen key then costs its own cache lines, and not its page's. Products want the positions as a
vector's lanes, so keys are transposed as they are read.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import int64, ndarray

from hocket.models.caches import PAGE_SIZE
from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.tiles import call

AT_ONCE = 2 * PAGE_SIZE  # tokens, which make the widest panel
_AHEAD = 2 * AT_ONCE  # tokens by which prefetches lead
_CHANNELS = 32  # are transposed at once. A row of a pool is a multiple of these.
_LINE_BYTES = 64
_I32 = ir.IntType(32)


@kernel(**JIT)
def token_starts(pool: ndarray, pages: ndarray, kv_head: int, positions: ndarray) -> ndarray:
    """The flat index of each one's key; then the last again, for whole panels and prefetches."""
    _, _, kv_heads, _, lanes = pool.shape
    count = len(positions)
    starts = np.empty(count + AT_ONCE + _AHEAD, int64)
    for index in range(count):
        page, offset = divmod(np.uint32(positions[index]), np.uint32(PAGE_SIZE))
        starts[index] = ((pages[page] * kv_heads + kv_head) * PAGE_SIZE + int64(offset)) * lanes
    starts[count:] = starts[count - 1]
    return starts


@kernel(**INNER)
def read_keys(pool: ndarray, starts: ndarray, first: int, values: int, out: ndarray) -> None:
    """AT_ONCE keys, as two pages of a dense pool. Later ones' values are fetched, unless that is 0.

    `values` is how far a value lies beyond its key.
    """
    lanes = pool.shape[4]
    for page in range(AT_ONCE // PAGE_SIZE):
        ours = first + page * PAGE_SIZE
        for token in range(ours + _AHEAD, ours + _AHEAD + PAGE_SIZE):
            for lane in range(0, lanes, _LINE_BYTES // pool.itemsize):
                prefetch(pool, starts[token] + lane)
                if values:
                    prefetch(pool, starts[token - _AHEAD] + values + lane)
        for lane in range(0, lanes, _CHANNELS):
            _transpose(pool, starts, ours, lane, out, (page * lanes + lane) * PAGE_SIZE)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """The line at a flat index, into the second level of cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", address, _I32(0), _I32(2), _I32(1))

    return types.void(array, types.int64), emit


@intrinsic
def _transpose(_: Any, pool: Any, starts: Any, first: Any, lane: Any, out: Any, at: Any) -> Any:
    """_CHANNELS from `lane` on, of a page's worth of tokens -> [_CHANNELS, PAGE_SIZE] at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, indices, target = (
            context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 1, 4)
        )
        kind = ir.VectorType(context.get_data_type(pool.dtype), _CHANNELS)

        def after(index: Any, count: int) -> Any:
            return builder.add(index, index.type(count))

        rows = []
        for token in range(PAGE_SIZE):
            start = builder.load(builder.gep(indices, [after(args[2], token)]))
            address = builder.gep(source, [builder.add(start, args[3])])
            rows.append(builder.load(address, typ=kind, align=1))
        woven = [lane + side * _CHANNELS for lane in range(_CHANNELS) for side in range(2)]
        masks = [ir.VectorType(_I32, _CHANNELS)(woven[i : i + _CHANNELS]) for i in (0, _CHANNELS)]
        # Each weave of the two halves moves one bit of an element's index from its top to its end.
        for _ in range(PAGE_SIZE.bit_length() - 1):
            pairs = zip(rows[: PAGE_SIZE // 2], rows[PAGE_SIZE // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        for number, row in enumerate(rows):
            address = builder.gep(target, [after(args[5], number * _CHANNELS)])
            builder.store(row, builder.bitcast(address, kind.as_pointer()), align=1)

    return types.void(pool, starts, types.int64, types.int64, out, types.int64), emit
