"""The innermost products of the CPU's kernels, emitted as LLVM vector code for Numba to call.

An operand is a tuple: a C-contiguous array, the flat index where it starts, and its row stride.
Weights have two more parts: how many elements further on to prefetch, and the row stride of those
prefetches. They may come as two or four operands, which then lie side by side.
Narrow floats come as the integers of `arrays`, or bf16 as uint32, two consecutive inputs in each.
Inputs that come as such pairs meet bf16 weights in the processor's own products, and the depth
counts pairs. For fp32 inputs, the weights are widened in registers. Sums are always fp32,
and run from the first input to the last, so a tile's height and width change no bit.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple
from numba.extending import intrinsic

from hocket.models.kernels.cpu.compile import target_features

_FEATURES = target_features()
LANES = 16 if "+avx512f" in _FEATURES else 8  # floats in a vector
# A tile is a panel wide, and as tall as leaves enough registers over. FEW_ROWS may meet two panels.
PANEL = 2 * LANES
PAIR = 2 * PANEL
TILE = 8 if LANES == 16 else 6
FEW_ROWS = 2
PAGES_AHEAD = 4  # by which prefetches lead
HAS_BF16 = "+avx512bf16" in _FEATURES and LANES == 16
HAS_AMX = HAS_BF16 and "+amx-bf16" in _FEATURES and torch.cpu._init_amx()
HAS_INTEGERS = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES and LANES == 16

_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32 = ir.FloatType()


class _Bfloat(ir.Type):
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _Bfloat()


class Operand:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array, start, self.stride, *self._prefetching = cgutils.unpack_tuple(builder, value)
        self.dtype = kind[0].dtype
        self._builder = builder
        data = context.make_array(kind[0])(context, builder, array).data
        self._start = builder.gep(data, [start])

    def at(self, row: Any, column: Any = 0) -> Any:
        offset = self._builder.add(self._builder.mul(_index(row), self.stride), _index(column))
        return self._builder.bitcast(self._builder.gep(self._start, [offset]), cgutils.voidptr_t)

    def from_column(self, column: Any) -> "Operand":
        moved = copy(self)
        moved._start = self._builder.gep(self._start, [column])
        return moved

    def on_page(self, start: Any, later_start: Any) -> "Operand":
        """Moved on by `start`, and prefetching the same place of a later page."""
        moved = self.from_column(start)
        moved._prefetching = [self._builder.sub(later_start, start), self.stride]
        return moved

    def prefetch(self, row: Any, size: int) -> None:
        """The hardware's own prefetcher does not always lead by enough."""
        builder = self._builder
        distance, stride = self._prefetching
        address = self.at(0, builder.add(builder.mul(row, stride), distance))
        for line in range(0, size, 64):
            ahead = builder.gep(address, [_I64(line)])
            call(builder, "llvm.prefetch.p0", ahead, _I32(0), _I32(3), _I32(1))


def _side_by_side(context: Any, builder: Any, kind: Any, value: Any) -> list[Operand]:
    """One operand, or a tuple of them."""
    if not isinstance(kind[0], BaseTuple):
        return [Operand(context, builder, kind, value)]
    parts = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
    return [Operand(context, builder, *part) for part in parts]


def _index(value: Any) -> Any:
    return _I64(value) if isinstance(value, int) else value


def call(builder: Any, name: str, *args: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def multiply_add(builder: Any, x: Any, y: Any, added: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{x.type.count}f32", x, y, added, result=x.type)


def load_floats(builder: Any, address: Any, dtype: Any, width: int, odd: int) -> Any:
    """One row of weights as fp32; for bf16, the even or the odd input's."""
    floats = ir.VectorType(_F32, width)
    if dtype == types.uint32:  # A bf16 is the top half of an fp32.
        words = ir.VectorType(_I32, width)
        pairs = builder.load(address, typ=words, align=4)
        if odd:
            return builder.bitcast(builder.and_(pairs, words(-1 << 16)), floats)
        return builder.bitcast(builder.shl(pairs, words(16)), floats)
    if dtype == types.uint16:
        words = ir.VectorType(_I32, width)
        halves = builder.load(address, typ=ir.VectorType(ir.IntType(16), width), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), floats)
    if dtype.bitwidth == 8:  # An e5m2 is the top half of an fp16.
        shorts = ir.VectorType(ir.IntType(16), width)
        bits = builder.sext(builder.load(address, typ=ir.VectorType(_I8, width), align=1), shorts)
        halves = ir.VectorType(ir.HalfType(), width)
        if dtype == types.int8:
            return builder.fpext(builder.bitcast(builder.shl(bits, shorts(8)), halves), floats)
        # An e4m3 has an exponent bit fewer. With that bit clear, it reads 256 times too small.
        # The bit now holds the sign. So does the successor's, unless the code is a NaN and
        # carries into it. So the xor clears it in a number, and sets it in a NaN.
        bits = builder.shl(bits, shorts(7))
        successor = builder.add(bits, shorts(1 << 7))
        bits = builder.xor(bits, builder.and_(successor, shorts(0x4000)))
        return builder.fmul(builder.fpext(builder.bitcast(bits, halves), floats), floats(256.0))
    element = _F32 if dtype == types.float32 else ir.HalfType()
    return builder.fpext(builder.load(address, typ=ir.VectorType(element, width), align=2), floats)


def spread(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    """The 32 bits at `address`, in every lane."""
    return splat(builder, builder.load(address, typ=element), lanes)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return shuffled(builder, first, [0] * lanes)


def shuffled(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _indices(lanes))


def _add_widened(
    builder: Any, sums: list[Any], left: Operand, rights: list[Operand], step: Any, lanes: int
) -> None:
    """One row of stored weights times fp32 inputs."""
    dtype = rights[0].dtype
    for right in rights:
        right.prefetch(step, lanes // len(rights) * dtype.bitwidth // 8)
    packing = 2 if dtype == types.uint32 else 1
    for odd in range(packing):
        column = builder.add(builder.mul(step, _I64(packing)), _I64(odd))
        parts = [load_floats(builder, r.at(step), dtype, lanes // len(rights), odd) for r in rights]
        weights = _joined(builder, parts)
        for row, total in enumerate(sums):
            inputs = spread(builder, left.at(row, column), _F32, lanes)
            builder.store(multiply_add(builder, inputs, weights, builder.load(total)), total)


def _paired(builder: Any, right: Operand, step: Any, width: int) -> list[Any]:
    """For each 16 of `width` columns, the weights of two consecutive inputs side by side."""
    if right.dtype == types.uint32:
        right.prefetch(step, 4 * width)
        return [builder.load(right.at(step), typ=ir.VectorType(_I32, width), align=4)]
    rows = []
    for odd in range(2):
        row = builder.add(builder.add(step, step), _I64(odd))
        right.prefetch(row, 2 * width)
        rows.append(builder.load(right.at(row), typ=ir.VectorType(ir.IntType(16), width), align=2))
    woven = [lane + odd * width for lane in range(width) for odd in range(2)]
    parts = (woven[first : first + 32] for first in range(0, len(woven), 32))
    return [builder.shuffle_vector(*rows, _indices(part)) for part in parts]


def _add_pairs(
    builder: Any, sums: list[Any], left: Operand, rights: list[Operand], step: Any, lanes: int
) -> None:
    """bf16 weights times one pair of bf16 inputs, which an instruction does in 16 lanes."""
    pairs = ir.VectorType(BF16, 32)
    firsts = range(0, lanes, 16)
    loaded = (_paired(builder, right, step, lanes // len(rights)) for right in rights)
    weights = [builder.bitcast(vector, pairs) for vectors in loaded for vector in vectors]
    for row, total in enumerate(sums):
        inputs = builder.bitcast(spread(builder, left.at(row, step), _I32, 16), pairs)
        before = builder.load(total)
        parts = []
        for first, ours in zip(firsts, weights, strict=True):
            part = shuffled(builder, before, range(first, first + 16))
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            parts.append(call(builder, name, part, inputs, ours, result=part.type))
        builder.store(_joined(builder, parts), total)


def _indices(lanes: Sequence[int]) -> Any:
    return ir.VectorType(_I32, len(lanes))([*lanes])


def _joined(builder: Any, parts: list[Any]) -> Any:
    """One, two or four vectors side by side."""
    if len(parts) == 1:
        return parts[0]
    low = _joined(builder, parts[: len(parts) // 2])
    high = _joined(builder, parts[len(parts) // 2 :])
    return builder.shuffle_vector(low, high, _indices(range(2 * low.type.count)))


@contextmanager
def _each_page(
    builder: Any, starts: Any, left: Operand, rights: list[Operand], depth: Any
) -> Iterator[tuple[Operand, list[Operand]]]:
    """The operands for each page in turn. Without `starts`, they are all on one."""
    if starts is None:
        yield left, rights
        return
    with cgutils.for_range(builder, builder.sub(starts.nitems, _I64(PAGES_AHEAD))) as page:
        address = builder.gep(starts.data, [page.index])
        start = builder.load(address)
        later_start = builder.load(builder.gep(address, [_I64(PAGES_AHEAD)]))
        inputs = left.from_column(builder.mul(page.index, depth))
        yield inputs, [right.on_page(start, later_start) for right in rights]


def _sum_products(
    builder: Any, rows: int, lanes: int, operands: list[Operand], depth: Any, add: Any, starts: Any
) -> None:
    """A tile whose sums stay in registers."""
    left, *rights, target = operands
    floats = ir.VectorType(_F32, lanes)
    add_step = _add_pairs if left.dtype == types.uint32 else _add_widened
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(rows)]
    with builder.if_then(add):
        for row, total in enumerate(sums):
            builder.store(builder.load(target.at(row), typ=floats, align=4), total)
    with (
        _each_page(builder, starts, left, rights, depth) as (inputs, weights),
        cgutils.for_range(builder, depth) as step,
    ):
        add_step(builder, sums, inputs, weights, step.index, lanes)
    for row, total in enumerate(sums):
        address = builder.bitcast(target.at(row), floats.as_pointer())
        builder.store(builder.load(total), address, align=4)


@intrinsic(prefer_literal=True)
def _tile(
    _: Any, height: Any, width: Any, x: Any, w: Any, out: Any, depth: Any, add: Any, pages: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left = Operand(context, builder, signature.args[2], args[2])
        rights = _side_by_side(context, builder, signature.args[3], args[3])
        target = Operand(context, builder, signature.args[4], args[4])
        operands = [left, *rights, target]
        lanes = width.literal_value
        starts = None
        if pages != types.none:
            starts = context.make_array(pages)(context, builder, args[7])
        for rows in range(1, (FEW_ROWS if lanes > PANEL else TILE) + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], _I64(rows))):
                _sum_products(builder, rows, lanes, operands, args[5], args[6], starts)

    return types.void(types.int64, width, x, w, out, types.int64, types.boolean, pages), emit


@numba.njit(inline="always")
def product(
    rows: int, width: int, x: Any, w: Any, out: Any, depth: int, add: bool, pages: Any = None
) -> None:
    """out[:rows, :width] = x[:rows] @ w[:depth, :width], or `+=`. `width` must be a constant.

    Only FEW_ROWS may be wider than a panel. With `pages`, `w` has `depth` rows from each of these
    flat indices, but for the last PAGES_AHEAD, which are only prefetched.
    """
    for row in range(0, rows, TILE):
        left = x[0], x[1] + row * x[2], x[2]
        target = out[0], out[1] + row * out[2], out[2]
        _tile(min(rows - row, TILE), width, left, w, target, depth, add, pages)


@intrinsic
def fetch_to_write(_: Any, rows: Any, out: Any) -> Any:
    """So many rows of a panel. A store would fetch its line too, but only after the sums."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = Operand(context, builder, out, args[1])
        with cgutils.for_range(builder, args[0]) as row:
            for column in range(0, PANEL, 16):
                address = target.at(row.index, column)
                call(builder, "llvm.prefetch.p0", address, _I32(1), _I32(3), _I32(1))

    return types.void(types.int64, out), emit


@intrinsic
def widen(_: Any, source: Any, target: Any) -> Any:
    """LANES numbers to fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        given = Operand(context, builder, source, args[0])
        floats = load_floats(builder, given.at(0), given.dtype, LANES, 0)
        address = Operand(context, builder, target, args[1]).at(0)
        builder.store(floats, builder.bitcast(address, floats.type.as_pointer()), align=4)

    return types.void(source, target), emit


@intrinsic(prefer_literal=True)
def amx_product(_: Any, halves: Any, x: Any, w: Any, out: Any, blocks: Any, depth: Any) -> Any:
    """`blocks` of 32 rows times a panel of `depth` * 32 inputs, in bf16 on Intel's tile unit.

    Tiles 0 to 3 hold the sums, 4 and 5 the two halves of a block's rows, and 6 and 7 the two sides
    of the panel. With `halves` 1, only a block's first 16 rows are computed.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left = Operand(context, builder, signature.args[1], args[1])
        rights = _side_by_side(context, builder, signature.args[2], args[2])
        target = Operand(context, builder, signature.args[3], args[3])

        def run(name: str, *operands: Any) -> None:
            given = (_I8(each) if isinstance(each, int) else each for each in operands)
            call(builder, f"llvm.x86.{name}", *given)

        def move(name: str, tile: int, operand: Operand, row: Any, column: Any) -> None:
            run(name, tile, operand.at(row, column), builder.mul(operand.stride, _I64(4)))

        shapes = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)
        run("ldtilecfg", context.insert_const_bytes(builder.module, shapes))
        with cgutils.for_range(builder, args[4]) as block:
            first = builder.mul(block.index, _I64(32))
            rows = [builder.add(first, _I64(16 * half)) for half in range(halves.literal_value)]
            for tile in range(2 * len(rows)):
                run("tilezero", tile)
            with cgutils.for_range(builder, args[5]) as step:
                pair = builder.mul(step.index, _I64(16))
                for side, right in enumerate(rights):
                    right.prefetch(pair, 1024)
                    move("tileloadd64", 6 + side, right, pair, 0)
                for half, row in enumerate(rows):
                    move("tileloaddt164", 4 + half, left, row, pair)
                    for side in range(2):
                        run("tdpbf16ps", 2 * half + side, 4 + half, 6 + side)
            for tile in range(2 * len(rows)):
                move("tilestored64", tile, target, rows[tile // 2], tile % 2 * 16)
        run("tilerelease")

    return types.void(halves, x, w, out, types.int64, types.int64), emit
