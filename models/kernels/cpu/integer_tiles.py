"""The innermost product of quantised weights and integer inputs, emitted as x86 vector code.

A lane is a 32-bit word of one output's codes, which are unpacked in registers. An instruction then
multiplies two 16-bit inputs in each lane, or four 8-bit ones: twice or four times fp32's work.
The integer sums of a run of inputs are exact, and are scaled and added up in fp32.

A row of inputs is a record for each run: its integers, then the words that are named below.
Operands are as in `tiles`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from hocket.models.kernels.cpu import tiles
from hocket.models.kernels.cpu.tiles import (
    FEW_ROWS,
    HAS_VNNI,
    LANES,
    PAIR,
    Operand,
    multiply_add,
    spread,
)
from hocket.models.kernels.quantised import E2M1

SCALE = 0  # of the run's integers, in fp32
SUM = 1  # of the inputs that they stand for, in fp32
START = 2  # of sums in 16 bits: see `Arithmetic.centre`
NOTES = 4  # words in all

TALLEST = 8 if LANES == 16 else 5  # Unpacking needs a register of its own.
E2M1_ZERO = 12  # An e2m1 is looked up as twice its value, plus this.

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_WORDS = ir.VectorType(_I32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_NAMES = {
    "pmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pshufb": ("avx2.pshuf.b", "avx512.pshuf.b.512"),
    "vpdpbusd": (None, "avx512.vpdpbusd.512"),
}


@dataclass(frozen=True)
class Arithmetic:
    code: str
    input_bits: int
    longest_run: int  # whose sums cannot overflow
    shifts: tuple[int, ...]  # where the codes of consecutive inputs lie in a word

    @property
    def centre(self) -> int:
        """Without VNNI, 8-bit products are summed in 16 bits. Those fit only if this is taken from
        each code, which is done by starting the sums at minus so many times the inputs."""
        return 8 if self.input_bits == 8 and not HAS_VNNI else 0


ARITHMETICS = (
    Arithmetic("uint4", 8, 64, (0, 8, 16, 24, 4, 12, 20, 28)),
    Arithmetic("uint4", 16, 128, (0, 16, 8, 24, 4, 20, 12, 28)),
    Arithmetic("e2m1", 16, 128, (0, 16, 8, 24, 4, 20, 12, 28)),
    Arithmetic("uint8", 16, 128, (0, 16, 8, 24)),
)


class _Tile:
    """Emits the loops for one arithmetic and one height. FEW_ROWS meet both panels of a pair."""

    def __init__(self, builder: Any, arithmetic: Arithmetic, height: int) -> None:
        self._builder = builder
        self._arithmetic = arithmetic
        self._rows = range(height)
        self._strips = range(4 if height <= FEW_ROWS else 2)
        self._fields = len(arithmetic.shifts) * arithmetic.input_bits // 32  # of a word of codes
        kind = _SHORTS if arithmetic.centre else _WORDS
        self._sums = {
            (row, strip): cgutils.alloca_once(builder, kind)
            for row in self._rows
            for strip in self._strips
        }

    def emit(self, operands: list[Operand], groups: Any, runs: Any, words: Any) -> None:
        """Each of `groups` has so many `runs`, each of so many `words` of codes."""
        builder = self._builder
        x, scales, zeros, out, later_scales, later_zeros, *strips = operands
        integers = builder.mul(words, _I64(self._fields))
        record = builder.add(integers, _I64(NOTES))
        with cgutils.for_range(builder, groups) as group, cgutils.for_range(builder, runs) as each:
            run = builder.add(builder.mul(group.index, runs), each.index)
            inputs = x.from_column(builder.mul(run, record))
            notes = inputs.from_column(integers)
            rows = [self._pinned(inputs.at(row), "r") for row in self._rows]
            later_scales.prefetch(group.index, 2 * PAIR)
            later_zeros.prefetch(group.index, PAIR)
            self._start(notes)
            with cgutils.for_range(builder, words) as word:
                step = builder.add(builder.mul(run, words), word.index)
                self._add_word(rows, builder.mul(word.index, _I64(self._fields)), strips, step)
            column = builder.mul(group.index, _I64(PAIR))
            self._scale(notes, scales.from_column(column), zeros.from_column(column), out)

    def _start(self, notes: Operand) -> None:
        builder = self._builder
        for (row, _), total in self._sums.items():
            start = _WORDS(None)
            if self._arithmetic.centre:
                start = builder.bitcast(spread(builder, notes.at(row, START), _I32, LANES), _SHORTS)
            builder.store(start, total)

    def _add_word(self, rows: list[Any], column: Any, strips: list[Operand], step: Any) -> None:
        """`rows` are the addresses of the run's inputs, whose words from `column` on are next."""
        builder = self._builder
        unpacking = []
        for strip in self._strips:
            strips[strip].prefetch(step, 4 * LANES)
            packed = builder.load(strips[strip].at(step), typ=_SHORTS, align=4)
            unpacking.append(self._unpack(packed))
        for field in range(self._fields):
            unpacked = [next(each) for each in unpacking]
            for row in self._rows:
                words = builder.bitcast(rows[row], _I32.as_pointer())
                address = builder.gep(words, [builder.add(column, _I64(field))])
                integers = spread(builder, address, _I32, LANES)
                for strip in self._strips:
                    total = self._sums[row, strip]
                    added = self._added(builder.load(total), unpacked[strip], integers)
                    builder.store(self._pinned(added, "v"), total)

    def _pinned(self, value: Any, register: str) -> Any:
        """The same value, of which LLVM then knows nothing.

        It would reorder sums until they spill, and work out each row's address from the last one's.
        """
        kind = ir.FunctionType(value.type, [value.type])
        return self._builder.asm(kind, "", f"={register},0", [value], side_effect=True)

    def _unpack(self, packed: Any) -> Iterator[Any]:
        """A vector for each word of inputs, with a code where each input lies."""
        builder = self._builder
        arithmetic = self._arithmetic
        for shift in [0] if arithmetic.code == "uint8" else [0, 4]:
            codes = packed
            if arithmetic.code != "uint8":
                codes = builder.and_(builder.lshr(packed, _SHORTS(shift)), _SHORTS(0x0F0F))
            if arithmetic.code == "e2m1":
                table = _BYTES([int(2 * value) + E2M1_ZERO for value in E2M1] * (LANES // 4))
                codes = builder.bitcast(self._x86("pshufb", _BYTES, _BYTES, table, codes), _SHORTS)
            if arithmetic.input_bits == 8:
                yield codes
            else:
                yield builder.and_(codes, _SHORTS(255))
                yield builder.lshr(codes, _SHORTS(8))

    def _added(self, total: Any, codes: Any, integers: Any) -> Any:
        builder = self._builder
        if self._arithmetic.input_bits == 16:
            return builder.add(total, self._x86("pmaddwd", _SHORTS, _WORDS, codes, integers))
        if HAS_VNNI:
            return self._x86("vpdpbusd", _WORDS, _WORDS, total, codes, integers)
        return builder.add(total, self._x86("pmaddubsw", _BYTES, _SHORTS, codes, integers))

    def _scale(self, notes: Operand, scales: Operand, zeros: Operand, out: Operand) -> None:
        """out += (sums * the inputs' scale - zero point * the inputs' sum) * the weights' scale"""
        builder = self._builder
        for (row, strip), total in self._sums.items():
            sums = builder.load(total)
            if self._arithmetic.centre:
                sums = self._x86("pmaddwd", _SHORTS, _WORDS, sums, _SHORTS(1))
            input_scale = spread(builder, notes.at(row, SCALE), _FLOATS.element, LANES)
            input_sum = spread(builder, notes.at(row, SUM), _FLOATS.element, LANES)
            zero = builder.load(zeros.at(0, strip * LANES), typ=_FLOATS, align=4)
            scale = builder.load(scales.at(0, strip * LANES), typ=_FLOATS, align=4)
            address = builder.bitcast(out.at(row, strip * LANES), _FLOATS.as_pointer())
            term = builder.fmul(builder.sitofp(sums, _FLOATS), input_scale)
            term = multiply_add(builder, builder.fneg(zero), input_sum, term)
            result = multiply_add(builder, term, scale, builder.load(address, align=4))
            builder.store(result, address, align=4)

    def _x86(self, instruction: str, given: Any, result: Any, *args: Any) -> Any:
        name = f"llvm.x86.{_NAMES[instruction][LANES == 16]}"
        cast = (self._builder.bitcast(arg, given) for arg in args)
        return tiles.call(self._builder, name, *cast, result=result)


@intrinsic
def integer_product(_: Any, kind: Any, height: Any, operands: Any, counts: Any) -> Any:
    """Adds to `height` rows of `out`, by `ARITHMETICS[kind]`.

    operands: x, scales, zero points, out, the next pair's stored scales and zero points, which are
    only prefetched, and four strips, of which taller tiles take two.
    counts: as `_Tile.emit` takes them.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        typed = zip(operands, cgutils.unpack_tuple(builder, args[2]), strict=True)
        given = [Operand(context, builder, *each) for each in typed]
        for number, arithmetic in enumerate(ARITHMETICS if tiles.HAS_INTEGERS else ()):
            with builder.if_then(builder.icmp_signed("==", args[0], _I64(number))):
                for rows in range(1, TALLEST + 1):
                    with builder.if_then(builder.icmp_signed("==", args[1], _I64(rows))):
                        tile = _Tile(builder, arithmetic, rows)
                        tile.emit(given, *cgutils.unpack_tuple(builder, args[3]))

    return types.void(types.int64, types.int64, operands, counts), emit
