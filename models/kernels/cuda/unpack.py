"""How a GPU holds a quantised matrix, and the one Triton function that unpacks it.

codes: [blocks, outputs, WORDS] in int32; scales and zero_points: [groups, outputs]; row_scales:
[outputs]. So all that a tile reads lies in long runs.

Four threads share a row of a tensor core's operand, and take turns at a few neighbouring inputs.
A block has a word for each thread, with each pair of neighbours in the word's two halves. So a
shift and a mask make two 16-bit floats, in the register that the tensor core will read.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from hocket.models.formats import Format
from hocket.models.kernels.quantised import MIDDLE

WORDS = tl.constexpr(4)
_MIDDLE = tl.constexpr(MIDDLE)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class WordLayout:
    format: Format
    inputs: int
    held: int  # outputs, padding included
    neighbours: int  # the card's


@triton.constexpr_function
def blocks_for(inputs: int, format: Format) -> int:
    return -(-inputs * format.code_bits // (32 * WORDS.value))


def pack(codes: Tensor, layout: WordLayout) -> Tensor:
    """[rows, inputs] in uint8 -> [blocks, rows, WORDS] in int32"""
    rows, inputs = codes.shape
    format = layout.format
    neighbours = layout.neighbours
    blocks = blocks_for(inputs, format)
    turns = 32 // format.code_bits // neighbours
    codes = pad(codes, (0, blocks * turns * WORDS.value * neighbours - inputs))
    codes = codes.reshape(rows, blocks, turns, WORDS.value, neighbours // 2, 2)
    halves = codes.permute(1, 0, 3, 5, 2, 4).flatten(4)  # [blocks, rows, WORDS, 2, pairs]
    if format.code_bits == 4:
        halves = halves[..., 0::2] | halves[..., 1::2] << 4
    return halves.flatten(3).contiguous().view(torch.int32).squeeze(3)


@triton.constexpr_function
def _divisor(code: str) -> int:
    """Brings a code's value near 1. Its scale is then near the weights, so it fits fp16."""
    return {"uint8": 512, "uint4": 32, "e4m3": 256, "e2m1": 4}[code]


@triton.constexpr_function
def _gain(code: str, half: tl.dtype) -> float:
    """The power of two that turns a placed code into its value over its divisor."""
    mantissa = half.fp_mantissa_width
    own_bias = {"uint8": 1 - mantissa, "uint4": 5 - mantissa, "e4m3": 7, "e2m1": 1}[code]
    return 2.0 ** (half.exponent_bias - own_bias) / _divisor(code)


@triton.jit
def _place(pairs: tl.tensor, CODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Make the code at the bottom of each half of a word into a tiny float of type HALF.

    Subnormals count as integers do, so that float is the code's value times a power of two.
    """
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    if CODE == "uint8":
        pairs &= 0x00FF00FF
    elif CODE == "uint4":
        pairs = (pairs & 0x000F000F) << 4  # in sixteenths, as its zero point is
    elif CODE == "e4m3":
        pairs = (pairs & 0x00800080) << 8 | (pairs & 0x007F007F) << (MANTISSA - 3)
    else:
        pairs = (pairs & 0x00080008) << 12 | (pairs & 0x00070007) << (MANTISSA - 1)
    return pairs


@triton.jit
def _low_half(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return words.to(tl.uint16).to(HALF, bitcast=True)


@triton.jit
def _placed_codes(
    words: tl.tensor, FORMAT: tl.constexpr, NEIGHBOURS: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """[blocks, n, WORDS] -> [n, inputs]

    Each shift is by a constant: one by a tensor makes Triton unpack through shared memory.
    """
    BLOCKS: tl.constexpr = words.shape[0]
    SIDE: tl.constexpr = words.shape[1]
    CODES: tl.constexpr = 32 // FORMAT.code_bits  # in a word
    pairs = tl.join(words, words >> 8)
    if FORMAT.code_bits == 4:
        pairs = tl.join(pairs, pairs >> 4)
    pairs = pairs.reshape(BLOCKS, SIDE, WORDS, CODES // NEIGHBOURS, NEIGHBOURS // 2)
    CODE: tl.constexpr = FORMAT.code  # Triton 3.6 passes on no bare string.
    pairs = _place(pairs.permute(1, 0, 3, 2, 4), CODE, HALF)
    placed = tl.join(_low_half(pairs, HALF), _low_half(pairs >> 16, HALF))
    return placed.reshape(SIDE, BLOCKS * WORDS * CODES)


@triton.jit
def _load_field(
    table: tl.tensor, groups: tl.tensor, outputs: tl.tensor, mask: tl.tensor, HELD: tl.constexpr
) -> tl.tensor:
    """Words with `table[groups, outputs]` at the bottom. Nothing under a word is loaded ahead."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    FIELDS: tl.constexpr = 32 // BITS
    words = table.to(tl.pointer_type(tl.uint32)) + groups * (HELD // FIELDS) + outputs // FIELDS
    return tl.load(words, mask, 0) >> (outputs % FIELDS * BITS).to(tl.uint32)


@triton.jit
def _widened(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The scale at the bottom of each word, in fp32. It needs no fp8 type, which sm_80 lacks."""
    if FORMAT.scale_type == "float32":
        scale = words.to(tl.float32, bitcast=True)
    elif FORMAT.scale_type == "bfloat16":
        scale = (words << 16).to(tl.float32, bitcast=True)
    elif FORMAT.scale_type == "float16":
        scale = _low_half(words, tl.float16).to(tl.float32)
    elif FORMAT.scale_type == "float8_e8m0fnu":
        scale = ((words & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:
        placed = _low_half(_place(words, "e4m3", tl.float16), tl.float16)
        scale = placed.to(tl.float32) * (_gain("e4m3", tl.float16) * _divisor("e4m3"))
    return scale


@triton.jit
def _repeated(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """[n, m] -> [n, m * TIMES]"""
    copies = x[:, :, None].broadcast_to(x.shape[0], x.shape[1], TIMES)
    return copies.reshape(x.shape[0], x.shape[1] * TIMES)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in 16 bits, two to an instruction. Triton's own takes the halves apart."""
    if _IS_INTERPRETED:
        result = a * b + c
    else:
        TYPE: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        PTX: tl.constexpr = "fma.rn." + TYPE + " $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], a.dtype, True, pack=2)
    return result


@triton.jit
def unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights [n, DEPTH] of `outputs` [n], from input `step * DEPTH`. Past the last, zeros."""
    FORMAT: tl.constexpr = LAYOUT.format
    HELD: tl.constexpr = LAYOUT.held
    HALF: tl.constexpr = tl.float16 if DTYPE.is_fp32() else DTYPE
    IS_EVEN: tl.constexpr = LAYOUT.inputs % DEPTH == 0
    outputs = outputs[:, None]

    BLOCKS: tl.constexpr = blocks_for(DEPTH, FORMAT)
    blocks = step * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    places = (blocks.to(tl.int64) * HELD + outputs[None]) * WORDS + tl.arange(0, WORDS)[None, None]
    words = tl.load(codes + places, (blocks < blocks_for(LAYOUT.inputs, FORMAT)) | IS_EVEN, 0)
    placed = _placed_codes(words, FORMAT, LAYOUT.neighbours, HALF)

    # A run's inputs share a group. With one run alone, Triton unpacks through shared memory.
    RUN: tl.constexpr = min(FORMAT.group & -FORMAT.group, DEPTH // 2)
    runs = step * (DEPTH // RUN) + tl.arange(0, DEPTH // RUN)[None, :]
    inside = (runs < LAYOUT.inputs // RUN) | IS_EVEN
    groups = runs // (FORMAT.group // RUN)
    if zero_points is not None:
        zero = _low_half(_load_field(zero_points, groups, outputs, inside, HELD) & 0xFF, HALF)
        offset = _repeated(zero * tl.full([], -_gain("uint8", HALF), HALF), RUN)
    else:
        offset = tl.full([], -_MIDDLE / _divisor("uint8") if FORMAT.is_integer else 0.0, HALF)
    values = _fma(placed, tl.full([], _gain(FORMAT.code, HALF), HALF), offset)  # exact

    scale = _widened(_load_field(scales, groups, outputs, inside, HELD), FORMAT)
    scale *= _divisor(FORMAT.code)
    if row_scales is not None:
        scale *= tl.load(row_scales + outputs)
    # 8-bit codes are fine enough that a rounded scale would show, and leave the time for fp32.
    if not DTYPE.is_fp32() and (FORMAT.code_bits == 4 or scales.dtype.element_ty == HALF):
        weights = _fma(values, _repeated(scale.to(HALF), RUN), tl.zeros([], HALF))
    else:
        weights = (values * _repeated(scale, RUN)).to(DTYPE)
    return weights
