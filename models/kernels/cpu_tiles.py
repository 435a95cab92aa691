"""The innermost products of the CPU's kernels, emitted as LLVM vector code for Numba to call.

An operand is a tuple: a C-contiguous array, the flat index where it starts, and its row stride.
Weights have a fourth part: how many elements further on to prefetch. They may come as two
operands, which then lie side by side.
NumPy has no bf16, so bf16 comes as uint32, two consecutive inputs in each; fp16 comes as int16,
and fp8 as uint8 (e4m3) or int8 (e5m2).
"""

from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
# A panel is two vectors wide, and a tile as tall as leaves enough registers over.
PANEL, TILE = (32, 8) if "+avx512f" in _FEATURES else (16, 6)
HAS_AMX = "+amx-bf16" in _FEATURES and torch.cpu._init_amx()

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class _Operand:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array, start, self.stride, *self.ahead = cgutils.unpack_tuple(builder, value)
        self._builder, self.dtype = builder, kind[0].dtype
        self._start = builder.gep(
            context.make_array(kind[0])(context, builder, array).data, [start]
        )

    def at(self, row: Any, column: Any = 0) -> Any:
        row, column = (_I64(index) if isinstance(index, int) else index for index in (row, column))
        offset = self._builder.add(self._builder.mul(row, self.stride), column)
        return self._builder.bitcast(self._builder.gep(self._start, [offset]), cgutils.voidptr_t)


def _call(builder: Any, name: str, *args: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _prefetch(builder: Any, address: Any, size: int) -> None:
    """The hardware's own prefetcher stops at the end of each memory page."""
    for line in range(0, size, 64):
        ahead = builder.gep(address, [_I64(line)])
        _call(builder, "llvm.prefetch.p0", ahead, _I32(0), _I32(3), _I32(1))


def _widen(builder: Any, address: Any, dtype: Any, width: int, odd: int) -> Any:
    """One row of weights as fp32; for bf16, the even or the odd input's."""
    floats, words = ir.VectorType(_F32, width), ir.VectorType(_I32, width)
    if dtype == types.uint32:  # A bf16 is the top half of an fp32.
        pairs = builder.load(address, typ=words, align=4)
        keep, bits = (builder.and_, -1 << 16) if odd else (builder.shl, 16)
        return builder.bitcast(keep(pairs, words([bits] * width)), floats)
    if dtype.bitwidth == 8:  # An e5m2 is the top half of an fp16.
        shorts = ir.VectorType(ir.IntType(16), width)
        bits = builder.sext(builder.load(address, typ=ir.VectorType(_I8, width), align=1), shorts)
        # An e4m3 has an exponent bit fewer. With that bit clear, it reads 256 times too small.
        shift, kept, scale = (7, ~0x4000, 256.0) if dtype == types.uint8 else (8, -1, 1.0)
        bits = builder.and_(builder.shl(bits, shorts([shift] * width)), shorts([kept] * width))
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), width))
        return builder.fmul(builder.fpext(halves, floats), floats([scale] * width))
    element = _F32 if dtype == types.float32 else ir.HalfType()
    return builder.fpext(builder.load(address, typ=ir.VectorType(element, width), align=2), floats)


def _sum_products(
    builder: Any, rows: range, lanes: int, operands: list[_Operand], depth: Any, add: Any
) -> None:
    """A tile whose sums stay in registers."""
    left, *rights, target = operands
    floats, indices = ir.VectorType(_F32, lanes), ir.VectorType(_I32, lanes)
    dtype, each = rights[0].dtype, lanes // len(rights)
    packing = 2 if dtype == types.uint32 else 1
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in rows]
    with builder.if_then(add):
        for row in rows:
            builder.store(builder.load(target.at(row), typ=floats, align=4), sums[row])
    with cgutils.for_range(builder, depth) as loop:
        for right in rights:
            _prefetch(builder, right.at(loop.index, *right.ahead), each * dtype.bitwidth // 8)
        for odd in range(packing):
            column = builder.add(builder.mul(loop.index, _I64(packing)), _I64(odd))
            weights, *more = (_widen(builder, r.at(loop.index), dtype, each, odd) for r in rights)
            if more:
                weights = builder.shuffle_vector(weights, *more, indices([*range(lanes)]))
            for row in rows:
                value = builder.load(left.at(row, column), typ=_F32)
                first = builder.insert_element(floats(None), value, _I32(0))
                spread = builder.shuffle_vector(first, first, indices(None))
                terms = spread, weights, builder.load(sums[row])
                total = _call(builder, f"llvm.fmuladd.v{lanes}f32", *terms, result=floats)
                builder.store(total, sums[row])
    for row in rows:
        address = builder.bitcast(target.at(row), floats.as_pointer())
        builder.store(builder.load(sums[row]), address, align=4)


@intrinsic(prefer_literal=True)
def _tile(_: Any, height: Any, width: Any, x: Any, w: Any, out: Any, depth: Any, add: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kinds, values = list(signature.args[2:5]), list(args[2:5])
        if len(kinds[1]) == 2:
            kinds[1:2], values[1:2] = kinds[1], cgutils.unpack_tuple(builder, values[1])
        operands = [_Operand(context, builder, *pair) for pair in zip(kinds, values, strict=True)]
        for rows in range(1, TILE + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], _I64(rows))):
                _sum_products(builder, range(rows), width.literal_value, operands, *args[5:])

    return types.void(types.int64, width, x, w, out, types.int64, types.boolean), emit


@numba.njit(inline="always")
def product(rows: int, width: int, x: Any, w: Any, out: Any, depth: int, add: bool) -> None:
    """out[:rows, :width] = x[:rows] @ w[:depth, :width], or `+=`. `width` must be a constant."""
    for row in range(0, rows, TILE):
        left, target = (x[0], x[1] + row * x[2], x[2]), (out[0], out[1] + row * out[2], out[2])
        _tile(min(rows - row, TILE), width, left, w, target, depth, add)


@intrinsic(prefer_literal=True)
def amx_product(_: Any, halves: Any, x: Any, w: Any, out: Any, blocks: Any, depth: Any) -> Any:
    """`blocks` of 32 rows times a panel of `depth` * 32 bf16 inputs, on Intel's tile unit.

    A row of `x` is one step of one block: four tiles of [16 rows, 32 inputs] in bf16, which are
    the high and the low part of the first 16 rows, then of the next 16. With `halves` 1, only the
    first 16 rows are computed.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right, target = (
            _Operand(context, builder, signature.args[i], args[i]) for i in (1, 2, 3)
        )

        def run(name: str, *operands: Any) -> None:
            _call(
                builder,
                f"llvm.x86.{name}",
                *(_I8(o) if isinstance(o, int) else o for o in operands),
            )

        shapes = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)
        run("ldtilecfg", context.insert_const_bytes(builder.module, shapes))
        with cgutils.for_range(builder, args[4]) as block:
            for tile in range(2 * halves.literal_value):
                run("tilezero", tile)
            with cgutils.for_range(builder, args[5]) as step:
                inputs = builder.mul(step.index, _I64(16))
                _prefetch(builder, right.at(inputs, *right.ahead), 2048)
                for side in range(2):
                    run("tileloadd64", 6 + side, right.at(inputs, 16 * side), _I64(4 * PANEL))
                row = builder.add(builder.mul(block.index, args[5]), step.index)
                for turn, part in enumerate((0, 2, 1, 3) if halves.literal_value == 2 else (0, 1)):
                    run("tileloaddt164", 4 + turn % 2, left.at(row, 512 * part), _I64(64))
                    for side in range(2):
                        run("tdpbf16ps", part // 2 * 2 + side, 4 + turn % 2, 6 + side)
            stride = builder.mul(target.stride, _I64(4))
            for tile in range(2 * halves.literal_value):
                row = builder.add(builder.mul(block.index, _I64(32)), _I64(tile // 2 * 16))
                run("tilestored64", tile, target.at(row, tile % 2 * 16), stride)
        run("tilerelease")

    return types.void(halves, x, w, out, types.int64, types.int64), emit
