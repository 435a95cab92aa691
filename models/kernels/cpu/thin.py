"""The two products of an adapter, emitted as LLVM vector code. Each takes any two rows at a time.

`tiles` wants many neighbouring rows and a long sum. Here few rows share their weights, and one
side of each matrix is only the rank. Weights come as the integers of `arrays`. As uint32 they are
pairs of bf16 for the processor's own products, whose inputs are then rounded to bf16.
A row may be given twice. Its sums have one order, whichever row is beside it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from hocket.models.kernels.cpu.tiles import (
    BF16,
    LANES,
    PAIR,
    Operand,
    call,
    load_floats,
    multiply_add,
    shuffled,
    splat,
    spread,
)

GROUP = LANES // 2  # rows of `a` that meet two rows of inputs at once
_AHEAD = 4096  # bytes by which prefetches lead
_LINE = 64

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_PAIRS = ir.VectorType(BF16, 2 * LANES)

# Given how many floats further on, the mask of a vector there, or None if it has all its lanes.
_Masks = Callable[[int], Any]


class _Emitter:
    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        """The first three arguments are operands: two rows, two inner rows, and the weights."""
        self.builder = builder
        typed = zip(signature.args[:3], args[:3], strict=True)
        self.rows, self.inner, self._weights = (Operand(context, builder, *each) for each in typed)
        self.is_paired = self._weights.dtype == types.uint32

    def each_block(self, size: Any, width: int, body: Callable[[Any, _Masks], None]) -> None:
        """Calls `body` with the number of each block of `width` floats in a row of `size`."""
        builder = self.builder
        whole = builder.udiv(size, _I64(width))
        with cgutils.for_range(builder, whole) as loop:
            body(loop.index, lambda _: None)
        rest = builder.trunc(builder.urem(size, _I64(width)), _I32)

        def mask(first: int) -> Any:
            lanes = ir.VectorType(_I32, LANES)([*range(first, first + LANES)])
            return builder.icmp_signed("<", lanes, splat(builder, rest, LANES))

        with builder.if_then(builder.icmp_unsigned("!=", rest, _I32(0))):
            body(whole, mask)

    def address(self, row: int, block: Any, width: int, first: int) -> Any:
        column = self.builder.add(self.builder.mul(block, _I64(width)), _I64(first))
        return self.rows.at(row, column)

    def load(self, address: Any, mask: Any) -> Any:
        if mask is None:
            return self.builder.load(address, typ=_FLOATS, align=4)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return call(self.builder, name, address, _I32(4), mask, _FLOATS(None), result=_FLOATS)

    def store(self, vector: Any, address: Any, mask: Any = None) -> None:
        address = self.builder.bitcast(address, vector.type.as_pointer())
        if mask is None:
            self.builder.store(vector, address, align=4)
        else:
            call(self.builder, f"llvm.masked.store.v{LANES}f32.p0", vector, address, _I32(4), mask)

    def weights(self, step: Any, count: int) -> list[Any]:
        """One step's vectors."""
        builder = self.builder
        dtype = self._weights.dtype
        first = builder.mul(step, _I64(count * LANES))
        ours = self._weights.from_column(first)
        for line in range(0, count * LANES * dtype.bitwidth // 8, _LINE):
            ahead = builder.gep(ours.at(0), [_I64(_AHEAD + line)])
            call(builder, "llvm.prefetch.p0", ahead, _I32(0), _I32(3), _I32(1))
        addresses = [ours.at(0, vector * LANES) for vector in range(count)]
        if self.is_paired:
            return [builder.load(each, typ=_PAIRS, align=4) for each in addresses]
        return [load_floats(builder, each, dtype, LANES, 0) for each in addresses]

    def rounded(self, low: Any, high: Any) -> Any:
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return call(self.builder, name, high, low, result=_PAIRS)

    def add_products(self, sums: list[Any], inputs: Any, weights: list[Any]) -> None:
        builder = self.builder
        for total, vector in zip(sums, weights, strict=True):
            before = builder.load(total)
            if self.is_paired:
                name = "llvm.x86.avx512bf16.dpbf16ps.512"
                after = call(builder, name, before, inputs, vector, result=_FLOATS)
            else:
                after = multiply_add(builder, inputs, vector, before)
            builder.store(after, total)

    def zeros(self, count: int) -> list[list[Any]]:
        """Sums for each of the two rows."""
        new = cgutils.alloca_once_value
        return [[new(self.builder, _FLOATS(None)) for _ in range(count)] for _ in range(2)]

    def totals(self, vectors: list[Any]) -> Any:
        """LANES vectors -> one, whose lanes are their totals."""
        indices = ir.VectorType(_I32, LANES)
        halves = [indices([*range(odd, 2 * LANES, 2)]) for odd in range(2)]
        while len(vectors) > 1:
            vectors = [
                self.builder.fadd(*(self.builder.shuffle_vector(*two, half) for half in halves))
                for two in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]


@intrinsic
def shrink(_: Any, x: Any, inner: Any, a: Any, inputs: Any) -> Any:
    """GROUP inner values of each row, as the weights' products take them: fp32, or pairs of bf16.

    `a` is [steps, GROUP, LANES], and zero beyond the `inputs`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _Emitter(context, builder, signature, args)
        width = 2 * LANES if code.is_paired else LANES
        sums = code.zeros(GROUP)

        def add_step(step: Any, masks: _Masks) -> None:
            weights = code.weights(step, GROUP)
            for row in range(2):
                firsts = range(0, width, LANES)
                parts = [code.load(code.address(row, step, width, i), masks(i)) for i in firsts]
                inputs = code.rounded(*parts) if code.is_paired else parts[0]
                code.add_products(sums[row], inputs, weights)

        code.each_block(args[3], width, add_step)
        totals = code.totals([builder.load(each) for row in sums for each in row])
        if code.is_paired:
            totals = code.rounded(totals, totals)
        for row in range(2):
            ours = shuffled(builder, totals, range(row * GROUP, (row + 1) * GROUP))
            code.store(ours, code.inner.at(row))

    return types.void(x, inner, a, types.int64), emit


@intrinsic
def expand(_: Any, out: Any, inner: Any, b: Any, outputs: Any, depth: Any) -> Any:
    """Adds to so many `outputs` of each row. `b` is [blocks, depth, PAIR]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _Emitter(context, builder, signature, args)
        firsts = range(0, PAIR, LANES)

        def add_block(block: Any, masks: _Masks) -> None:
            sums = code.zeros(len(firsts))
            with cgutils.for_range(builder, args[4]) as loop:
                step = builder.add(builder.mul(block, args[4]), loop.index)
                weights = code.weights(step, len(firsts))
                for row in range(2):
                    words = spread(builder, code.inner.at(row, loop.index), _I32, LANES)
                    code.add_products(sums[row], builder.bitcast(words, weights[0].type), weights)
            results = []
            for row in range(2):
                for first, total in zip(firsts, sums[row], strict=True):
                    place = code.address(row, block, PAIR, first), masks(first)
                    results.append((builder.fadd(code.load(*place), builder.load(total)), *place))
            for result in results:  # Only now, since the two rows may be one.
                code.store(*result)

        code.each_block(args[3], PAIR, add_block)

    return types.void(out, inner, b, types.int64, types.int64), emit
