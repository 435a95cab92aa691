"""The innermost products of the CPU's kernels, emitted as LLVM vector code for Numba to call.

An operand is a tuple: a C-contiguous array, the flat index where it starts, and its row stride.
Weights have two more parts: how many elements further on to prefetch, and the row stride of those
prefetches. They may come as two operands, which then lie side by side.
NumPy has no bf16, so bf16 comes as uint32, two consecutive inputs in each; fp16 comes as int16,
and fp8 as uint8 (e4m3) or int8 (e5m2). Where both sides are bf16, the processor's own bf16 products
multiply them; otherwise the weights are widened to fp32 in registers. Sums are always fp32.
"""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple
from numba.extending import intrinsic

from hocket.models.kernels.cpu.compile import target_features

_FEATURES = target_features()
# A panel is two vectors wide, and a tile as tall as leaves enough registers over.
PANEL = 32 if "+avx512f" in _FEATURES else 16
TILE = 8 if PANEL == 32 else 6
HAS_BF16 = "+avx512bf16" in _FEATURES and PANEL == 32
HAS_AMX = HAS_BF16 and "+amx-bf16" in _FEATURES and torch.cpu._init_amx()

_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32 = ir.FloatType()


class _Bfloat(ir.Type):
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _Bfloat()


class _Operand:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array, start, self.stride, *self._prefetching = cgutils.unpack_tuple(builder, value)
        self.dtype = kind[0].dtype
        self._builder = builder
        data = context.make_array(kind[0])(context, builder, array).data
        self._start = builder.gep(data, [start])

    def at(self, row: Any, column: Any = 0) -> Any:
        offset = self._builder.add(self._builder.mul(_index(row), self.stride), _index(column))
        return self._builder.bitcast(self._builder.gep(self._start, [offset]), cgutils.voidptr_t)

    def prefetch(self, row: Any, size: int) -> None:
        """The hardware's own prefetcher stops at the end of each memory page."""
        builder = self._builder
        distance, stride = self._prefetching
        address = self.at(0, builder.add(builder.mul(row, stride), distance))
        for line in range(0, size, 64):
            ahead = builder.gep(address, [_I64(line)])
            _call(builder, "llvm.prefetch.p0", ahead, _I32(0), _I32(3), _I32(1))


def _index(value: Any) -> Any:
    return _I64(value) if isinstance(value, int) else value


def _call(builder: Any, name: str, *args: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _widen(builder: Any, address: Any, dtype: Any, width: int, odd: int) -> Any:
    """One row of weights as fp32; for bf16, the even or the odd input's."""
    floats = ir.VectorType(_F32, width)
    if dtype == types.uint32:  # A bf16 is the top half of an fp32.
        words = ir.VectorType(_I32, width)
        pairs = builder.load(address, typ=words, align=4)
        if odd:
            return builder.bitcast(builder.and_(pairs, words(-1 << 16)), floats)
        return builder.bitcast(builder.shl(pairs, words(16)), floats)
    if dtype.bitwidth == 8:  # An e5m2 is the top half of an fp16.
        shorts = ir.VectorType(ir.IntType(16), width)
        bits = builder.sext(builder.load(address, typ=ir.VectorType(_I8, width), align=1), shorts)
        halves = ir.VectorType(ir.HalfType(), width)
        if dtype == types.int8:
            return builder.fpext(builder.bitcast(builder.shl(bits, shorts(8)), halves), floats)
        # An e4m3 has an exponent bit fewer. With that bit clear, it reads 256 times too small.
        bits = builder.and_(builder.shl(bits, shorts(7)), shorts(~0x4000))
        return builder.fmul(builder.fpext(builder.bitcast(bits, halves), floats), floats(256.0))
    element = _F32 if dtype == types.float32 else ir.HalfType()
    return builder.fpext(builder.load(address, typ=ir.VectorType(element, width), align=2), floats)


def _spread(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    """The 32 bits at `address`, in every lane."""
    empty = ir.VectorType(element, lanes)(None)
    first = builder.insert_element(empty, builder.load(address, typ=element), _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))


def _add_widened(
    builder: Any, sums: list[Any], left: _Operand, rights: list[_Operand], step: Any, lanes: int
) -> None:
    """One row of stored weights times fp32 inputs."""
    dtype = rights[0].dtype
    packing = 2 if dtype == types.uint32 else 1
    for odd in range(packing):
        column = builder.add(builder.mul(step, _I64(packing)), _I64(odd))
        parts = [_widen(builder, r.at(step), dtype, lanes // len(rights), odd) for r in rights]
        weights = _joined(builder, parts)
        for row, total in enumerate(sums):
            inputs = _spread(builder, left.at(row, column), _F32, lanes)
            terms = inputs, weights, builder.load(total)
            added = _call(builder, f"llvm.fmuladd.v{lanes}f32", *terms, result=weights.type)
            builder.store(added, total)


def _add_pairs(
    builder: Any, sums: list[Any], left: _Operand, rights: list[_Operand], step: Any, lanes: int
) -> None:
    """One row of bf16 weights times bf16 inputs: an instruction takes two inputs in 16 lanes."""
    (right,) = rights
    pairs = ir.VectorType(_BF16, 32)
    firsts = range(0, lanes, 16)
    weights = [builder.load(right.at(step, first), typ=pairs, align=4) for first in firsts]
    for row, total in enumerate(sums):
        inputs = builder.bitcast(_spread(builder, left.at(row, step), _I32, 16), pairs)
        before = builder.load(total)
        parts = []
        for first, ours in zip(firsts, weights, strict=True):
            part = builder.shuffle_vector(before, before, _indices(range(first, first + 16)))
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            parts.append(_call(builder, name, part, inputs, ours, result=part.type))
        builder.store(_joined(builder, parts), total)


def _indices(lanes: range) -> Any:
    return ir.VectorType(_I32, len(lanes))([*lanes])


def _joined(builder: Any, parts: list[Any]) -> Any:
    """One vector, or two side by side."""
    if len(parts) == 1:
        return parts[0]
    return builder.shuffle_vector(*parts, _indices(range(2 * parts[0].type.count)))


def _sum_products(
    builder: Any, rows: range, lanes: int, operands: list[_Operand], depth: Any, add: Any
) -> None:
    """A tile whose sums stay in registers."""
    left, *rights, target = operands
    floats = ir.VectorType(_F32, lanes)
    add_step = _add_pairs if left.dtype == types.uint32 else _add_widened
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in rows]
    with builder.if_then(add):
        for row in rows:
            builder.store(builder.load(target.at(row), typ=floats, align=4), sums[row])
    with cgutils.for_range(builder, depth) as loop:
        for right in rights:
            right.prefetch(loop.index, lanes // len(rights) * right.dtype.bitwidth // 8)
        add_step(builder, sums, left, rights, loop.index, lanes)
    for row in rows:
        address = builder.bitcast(target.at(row), floats.as_pointer())
        builder.store(builder.load(sums[row]), address, align=4)


@intrinsic(prefer_literal=True)
def _tile(_: Any, height: Any, width: Any, x: Any, w: Any, out: Any, depth: Any, add: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, _, left, right, target, _, _ = zip(signature.args, args, strict=True)
        rights = [right]
        kind, value = right
        if isinstance(kind[0], BaseTuple):  # two operands side by side
            rights = list(zip(kind, cgutils.unpack_tuple(builder, value), strict=True))
        operands = [_Operand(context, builder, *typed) for typed in [left, *rights, target]]
        for rows in range(1, TILE + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], _I64(rows))):
                _sum_products(builder, range(rows), width.literal_value, operands, *args[5:])

    return types.void(types.int64, width, x, w, out, types.int64, types.boolean), emit


@numba.njit(inline="always")
def product(rows: int, width: int, x: Any, w: Any, out: Any, depth: int, add: bool) -> None:
    """out[:rows, :width] = x[:rows] @ w[:depth, :width], or `+=`. `width` must be a constant."""
    for row in range(0, rows, TILE):
        left = x[0], x[1] + row * x[2], x[2]
        target = out[0], out[1] + row * out[2], out[2]
        _tile(min(rows - row, TILE), width, left, w, target, depth, add)


@intrinsic(prefer_literal=True)
def amx_product(_: Any, halves: Any, x: Any, w: Any, out: Any, blocks: Any, depth: Any) -> Any:
    """`blocks` of 32 rows times a panel of `depth` * 32 inputs, in bf16 on Intel's tile unit.

    Tiles 0 to 3 hold the sums, 4 and 5 the two halves of a block's rows, and 6 and 7 the two sides
    of the panel. With `halves` 1, only a block's first 16 rows are computed.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left = _Operand(context, builder, signature.args[1], args[1])
        right = _Operand(context, builder, signature.args[2], args[2])
        target = _Operand(context, builder, signature.args[3], args[3])

        def run(name: str, *operands: Any) -> None:
            given = (_I8(each) if isinstance(each, int) else each for each in operands)
            _call(builder, f"llvm.x86.{name}", *given)

        def move(name: str, tile: int, operand: _Operand, row: Any, column: Any) -> None:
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
                right.prefetch(pair, 2048)
                for side in range(2):
                    move("tileloadd64", 6 + side, right, pair, 16 * side)
                for half, row in enumerate(rows):
                    move("tileloaddt164", 4 + half, left, row, pair)
                    for side in range(2):
                        run("tdpbf16ps", 2 * half + side, 4 + half, 6 + side)
            for tile in range(2 * len(rows)):
                move("tilestored64", tile, target, rows[tile // 2], tile % 2 * 16)
        run("tilerelease")

    return types.void(halves, x, w, out, types.int64, types.int64), emit
