"""AVX-512's bf16 and integer products, on AVX2: `pytest -p tests.support.paper_cpu`.

The kernels are the product's own. Only the instructions are replaced, by what Intel's manual says
that they compute. With PAPER_CPU=amx it has a tile unit too, which is very slow.
"""

import ctypes
import os
import threading
from pathlib import Path

import numba
import numpy as np
from llvmlite import binding, ir

from hocket.models.kernels.cpu import compile as compilation
from hocket.models.kernels.cpu import tiles

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_TILE_OPS = ["tilezero", "tileloadd64", "tileloaddt164", "tdpbf16ps", "tilestored64"]
_HALF_WIDTH = {
    "avx512.pmaddw.d.512": "avx2.pmadd.wd",
    "avx512.pshuf.b.512": "avx2.pshuf.b",
}
_real_call = tiles.call
_units = {}  # by thread


def _dot(builder, sums, a, b):
    words = ir.VectorType(_I32, 16)
    for keep, bits in (builder.and_, -1 << 16), (builder.shl, 16):  # The odd input comes first.
        halves = [keep(builder.bitcast(x, words), words([bits] * 16)) for x in (a, b)]
        terms = [builder.bitcast(half, sums.type) for half in halves]
        sums = _real_call(builder, "llvm.fma.v16f32", *terms, sums, result=sums.type)
    return sums


def _lanes(builder, low, high, places):
    return builder.shuffle_vector(low, high, ir.VectorType(_I32, len(places))([*places]))


def _by_halves(builder, name, args, result):
    count = args[0].type.count
    half = ir.VectorType(result.element, result.count // 2)
    parts = [
        _real_call(builder, name, *(_lanes(builder, x, x, places) for x in args), result=half)
        for places in (range(count // 2), range(count // 2, count))
    ]
    return _lanes(builder, *parts, range(result.count))


def _dot_of_bytes(builder, sums, unsigned, signed):
    for shift in 0, 8, 16, 24:
        a = builder.lshr(builder.shl(unsigned, sums.type(shift)), sums.type(24))
        b = builder.ashr(builder.shl(signed, sums.type(shift)), sums.type(24))
        sums = builder.add(sums, builder.mul(a, b))
    return sums


def _memory(address, stride):
    words = np.ctypeslib.as_array((ctypes.c_uint32 * (15 * stride // 4 + 16)).from_address(address))
    return np.lib.stride_tricks.as_strided(words, (16, 16), (stride, 4))


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _tile_op(number, tile, first, second):
    unit = _units.setdefault(threading.get_ident(), {})
    match _TILE_OPS[number]:
        case "tilezero":
            unit[tile] = np.zeros((16, 16), np.float32)
        case "tilestored64":
            _memory(first, second)[:] = unit[tile].view(np.uint32)
        case "tdpbf16ps":
            with np.errstate(all="ignore"):  # Spare rows hold junk.
                for half in (lambda x: x << 16), (lambda x: x & 0xFFFF0000):
                    a = half(unit[first]).view(np.float32)
                    b = half(unit[second]).view(np.float32)
                    unit[tile] += (a[:, :, None] * b).sum(1)  # BLAS would round by a row's place.
        case _:
            unit[tile] = _memory(first, second).copy()


def _call(builder, name, *args, result=None):
    instruction = name.removeprefix("llvm.x86.")
    if instruction == "avx512bf16.dpbf16ps.512":
        return _dot(builder, *args)
    if instruction == "avx512.vpdpbusd.512":
        return _dot_of_bytes(builder, *(builder.bitcast(arg, result) for arg in args))
    if instruction in _HALF_WIDTH:
        return _by_halves(builder, f"llvm.x86.{_HALF_WIDTH[instruction]}", args, result)
    if instruction in _TILE_OPS:
        numbers = [
            (builder.ptrtoint if arg.type.is_pointer else builder.zext)(arg, _I64) for arg in args
        ]
        given = [_I64(_TILE_OPS.index(instruction)), *numbers, _I64(0), _I64(0)]
        return _real_call(builder, "paper_tile_op", *given[:4])
    if instruction in ("ldtilecfg", "tilerelease"):
        return None
    return _real_call(builder, name, *args, result=result)


binding.add_symbol("paper_tile_op", ctypes.cast(_tile_op, ctypes.c_void_p).value)
numba.config.CACHE_DIR = str(Path(__file__).parent / "__pycache__")
compilation._EDITION += compilation._digest(Path(__file__).read_bytes())
tiles.call = _call
tiles.LANES = 16
tiles.PANEL = 32
tiles.PAIR = 64
tiles.TILE = 8
tiles.HAS_BF16 = True
tiles.HAS_INTEGERS = True
tiles.HAS_VNNI = True
tiles.HAS_AMX = os.environ.get("PAPER_CPU") == "amx"
