"""Sums along a row of floats, emitted as LLVM vector code for Numba to call.

The compiler may reorder no sum (see `compile`), so those that must vectorise are written out here.
Each lane adds up every so-many-th term, and then the vector's halves are added until one number is
left. Rotating the lanes does not change that number, so zeros around the terms change no bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from hocket.models.kernels.cpu.tiles import LANES, call, multiply_add, shuffled, splat

_WIDTH = 2 * LANES  # Two registers hide half of an addition's latency.
_FLOATS = ir.VectorType(ir.FloatType(), _WIDTH)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


class _Place:
    """One vector of each row. Lanes outside a `mask` read as zero, and are not written."""

    def __init__(self, builder: Any, rows: Sequence[Any], first: Any, mask: Any = None) -> None:
        self._builder = builder
        self._addresses = [builder.gep(row.data, [first]) for row in rows]
        self._mask = mask

    def load(self) -> list[Any]:
        builder = self._builder
        if self._mask is None:
            return [builder.load(each, typ=_FLOATS, align=4) for each in self._addresses]
        name = f"llvm.masked.load.v{_WIDTH}f32.p0"
        return [
            call(builder, name, each, _I32(4), self._mask, _FLOATS(None), result=_FLOATS)
            for each in self._addresses
        ]

    def store(self, vector: Any) -> None:
        """In the first row."""
        builder = self._builder
        address = builder.bitcast(self._addresses[0], _FLOATS.as_pointer())
        if self._mask is None:
            builder.store(vector, address, align=4)
        else:
            call(
                builder, f"llvm.masked.store.v{_WIDTH}f32.p0", vector, address, _I32(4), self._mask
            )


def _sum(builder: Any, rows: Sequence[Any], add: Callable[[_Place, Any], Any]) -> Any:
    """Over the first row's length. `add` returns the lanes' sums with one place's terms added."""
    count = rows[0].nitems
    rest = builder.urem(count, _I64(_WIDTH))
    whole = builder.sub(count, rest)
    sums = cgutils.alloca_once_value(builder, _FLOATS(None))
    with cgutils.for_range_slice(builder, _I64(0), whole, _I64(_WIDTH)) as (first, _):
        builder.store(add(_Place(builder, rows, first), builder.load(sums)), sums)
    with builder.if_then(builder.icmp_unsigned("!=", rest, _I64(0))):
        lanes = ir.VectorType(_I32, _WIDTH)([*range(_WIDTH)])
        mask = builder.icmp_signed("<", lanes, splat(builder, builder.trunc(rest, _I32), _WIDTH))
        builder.store(add(_Place(builder, rows, whole, mask), builder.load(sums)), sums)
    vector = builder.load(sums)
    while half := vector.type.count // 2:
        low = shuffled(builder, vector, range(half))
        vector = builder.fadd(low, shuffled(builder, vector, range(half, 2 * half)))
    return builder.extract_element(vector, _I32(0))


def _rows(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments that are arrays."""
    typed = zip(signature.args, args, strict=True)
    arrays = [(kind, value) for kind, value in typed if isinstance(kind, types.Array)]
    assert all(kind.dtype == types.float32 and kind.layout == "C" for kind, _ in arrays)
    return [context.make_array(kind)(context, builder, value) for kind, value in arrays]


@intrinsic
def total(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = _rows(context, builder, signature, args)
        return _sum(builder, rows, lambda place, sums: builder.fadd(*place.load(), sums))

    return types.float32(x), emit


@intrinsic
def dot(_: Any, x: Any, y: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add(place: _Place, sums: Any) -> Any:
            left, right = place.load()
            return multiply_add(builder, left, right, sums)

        return _sum(builder, _rows(context, builder, signature, args), add)

    return types.float32(x, y), emit


@intrinsic
def total_from(_: Any, x: Any, ranks: Any, floor: Any) -> Any:
    """Of the terms whose entry in `ranks` reaches `floor`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add(place: _Place, sums: Any) -> Any:
            terms, ranked = place.load()
            reaches = builder.fcmp_ordered(">=", ranked, splat(builder, args[2], _WIDTH))
            return builder.fadd(builder.select(reaches, terms, _FLOATS(None)), sums)

        return _sum(builder, _rows(context, builder, signature, args), add)

    return types.float32(x, ranks, types.float32), emit


@intrinsic
def recall(_: Any, memory: Any, decay: Any, key: Any) -> Any:
    """dot(memory * decay, key)"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add(place: _Place, sums: Any) -> Any:
            held, decays, keys = place.load()
            return multiply_add(builder, builder.fmul(held, decays), keys, sums)

        return _sum(builder, _rows(context, builder, signature, args), add)

    return types.float32(memory, decay, key), emit


@intrinsic
def remember(_: Any, memory: Any, decay: Any, key: Any, query: Any, value: Any) -> Any:
    """Sets `memory` to memory * decay + value * key, and returns dot(memory, query)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def add(place: _Place, sums: Any) -> Any:
            held, decays, keys, queries = place.load()
            values = splat(builder, args[4], _WIDTH)
            updated = multiply_add(builder, values, keys, builder.fmul(held, decays))
            place.store(updated)
            return multiply_add(builder, updated, queries, sums)

        return _sum(builder, _rows(context, builder, signature, args), add)

    return types.float32(memory, decay, key, query, types.float32), emit


@intrinsic
def fused(_: Any, x: Any, y: Any, added: Any) -> Any:
    """x * y + added in fp32, rounded once if the processor can, in a vector or out of one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.fmuladd.f32", *args, result=ir.FloatType())

    return types.float32(types.float32, types.float32, types.float32), emit
