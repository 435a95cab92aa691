"""The CPU's products with quantised weights: one with integer inputs, and one with fp32.

Each of a row's `groups` is so many `runs` of inputs. `scaling` is what `widen_scales` takes, and
`factors` what it gives. `sums` are a block's results for a pair of panels, [rows, PAIR].
"""

from typing import Any

import numba
from numpy import ndarray, uint32

from hocket.models.kernels.cpu.compile import INNER, JIT, kernel
from hocket.models.kernels.cpu.integer_tiles import TALLEST, integer_product
from hocket.models.kernels.cpu.lanes import fused
from hocket.models.kernels.cpu.scales import stored_operands, widen_scales
from hocket.models.kernels.cpu.strips import (
    BLOCK,
    STRIPS,
    for_each_block,
    pair_operands,
    panel_operands,
    tile_rows,
)
from hocket.models.kernels.cpu.tiles import (
    FEW_ROWS,
    LANES,
    PAIR,
    PANEL,
    fetch_to_write,
    product,
    widen,
)

_SUMS = BLOCK * PAIR
_CHUNK = 512  # inputs whose weights are dequantised at a time
_WIDENED_ROWS = 32  # For more, it pays to widen fp8 codes once, and not for each tile.


@kernel(parallel=True, **JIT)
def integer_matmul(
    records: ndarray,
    bounds: ndarray,
    out: ndarray,
    threads: int,
    strips: ndarray,
    groups: int,
    runs: int,
    arithmetic: int,
    *scaling: Any,
) -> None:
    """`records` come from `round_inputs`."""
    room = _SUMS + 2 * groups * PAIR
    operands = (strips, groups, runs, arithmetic) + scaling  # noqa: RUF005
    for_each_block(_times_pair_in_integers, records, bounds, out, room, threads, operands)


@kernel(**INNER)
def _times_pair_in_integers(
    records: ndarray,
    pair: int,
    out: ndarray,
    column: int,
    scratch: ndarray,
    strips: ndarray,
    groups: int,
    runs: int,
    arithmetic: int,
    *scaling: Any,
) -> None:
    rows, stride = records.shape
    width = out.shape[1]
    sums = scratch[: rows * PAIR]  # Rows of `out` lie far apart, and would evict each other.
    sums[:] = 0
    factors = scratch[_SUMS:]
    widen_scales(pair, factors, *scaling)
    later = stored_operands(pair + 1, groups, *scaling)
    counts = groups, runs, strips.shape[2] // max(groups * runs, 1)
    tiles = -(-rows // TALLEST)
    for side in range(1 if rows <= FEW_ROWS else 2):
        for tile in range(tiles):
            first, height = tile_rows(tile, tiles, rows)
            left = records, first * stride, stride
            scales = factors, side * PANEL, 0
            zeros = factors, groups * PAIR + side * PANEL, 0
            target = sums, first * PAIR + side * PANEL, PAIR
            right = panel_operands(strips, pair, side, tile, tiles, rows)
            beside = panel_operands(strips, pair, 1, tile, tiles, rows)
            operands = (left, scales, zeros, target) + later + right + beside  # noqa: RUF005
            fetch_to_write(height, (out, first * width + column + side * PANEL, width))
            integer_product(arithmetic, height, operands, counts)
    for row in range(rows):
        for first in range(0, PAIR, LANES):
            widen((sums, row * PAIR + first, 0), (out, row * width + column + first, 0))


@kernel(parallel=True, **JIT)
def fp32_matmul(
    x: ndarray,
    bounds: ndarray,
    out: ndarray,
    threads: int,
    strips: ndarray,
    groups: int,
    shifts: ndarray,
    values: ndarray,
    *scaling: Any,
) -> None:
    """Exact on the dequantised weights. `strips` hold the bytes of fp8 codes, or else words.

    In a word, a code lies at its input's place in `shifts`, and stands for its entry in `values`.
    """
    room = _CHUNK * PAIR + _SUMS + 2 * groups * PAIR
    operands = (strips, groups, shifts, values) + scaling  # noqa: RUF005
    for_each_block(_times_pair_in_fp32, x, bounds, out, room, threads, operands)


@kernel(**INNER)
def _times_pair_in_fp32(
    x: ndarray,
    pair: int,
    out: ndarray,
    column: int,
    scratch: ndarray,
    strips: ndarray,
    groups: int,
    shifts: ndarray,
    values: ndarray,
    *scaling: Any,
) -> None:
    rows, inputs = x.shape
    width = out.shape[1]
    group = inputs // max(groups, 1)
    factors = scratch[_CHUNK * PAIR + _SUMS :]
    widen_scales(pair, factors, *scaling)
    out[:, column : column + PAIR] = 0
    if strips.itemsize == 1:
        _times_fp8(x, pair, out, column, scratch, strips, groups, factors)
        return
    for first in range(0, inputs, _CHUNK):
        depth = min(_CHUNK, inputs - first)
        _dequantise(strips, pair, first, depth, group, shifts, values, factors, scratch)
        for side in range(2):
            right = scratch, side * PANEL, PAIR, 0, 0
            target = out, column + side * PANEL, width
            product(rows, PANEL, (x, first, inputs), right, target, depth, True)


@numba.njit(inline="always")
def _times_fp8(
    x: ndarray,
    pair: int,
    out: ndarray,
    column: int,
    scratch: ndarray,
    strips: ndarray,
    groups: int,
    scales: ndarray,
) -> None:
    """A group's sums are scaled, and not its codes: the same sums, wherever those are widened."""
    rows, inputs = x.shape
    depth = inputs // max(groups, 1)
    terms = scratch[_CHUNK * PAIR :]
    for group in range(groups):
        first = group * depth
        left = x, first, inputs
        both = pair_operands(strips, pair, first)
        if rows <= FEW_ROWS:
            product(rows, PAIR, left, both, (terms, 0, PAIR), depth, False)
        elif rows <= _WIDENED_ROWS:
            for side in range(2):
                right = both[2 * side], both[2 * side + 1]
                product(rows, PANEL, left, right, (terms, side * PANEL, PAIR), depth, False)
        else:
            _times_widened(x, strips, pair, first, first + depth, scratch, terms)
        factors = scales[group * PAIR :]
        for row in range(rows):
            source = terms[row * PAIR :]
            target = out[row, column:]
            for i in range(PAIR):
                target[i] = fused(source[i], factors[i], target[i])


@kernel(**INNER)
def _times_widened(
    x: ndarray, strips: ndarray, pair: int, start: int, stop: int, codes: ndarray, terms: ndarray
) -> None:
    """These inputs times their fp8 codes, for which `codes` is room."""
    rows, inputs = x.shape
    for first in range(start, stop, _CHUNK):
        depth = min(_CHUNK, stop - first)
        for row in range(depth):
            for strip in range(STRIPS):
                source = strips[strip, pair, first + row], 0, 0
                widen(source, (codes, row * PAIR + strip * LANES, 0))
        for side in range(2):
            right = codes, side * PANEL, PAIR, 0, 0
            target = terms, side * PANEL, PAIR
            product(rows, PANEL, (x, first, inputs), right, target, depth, first > start)


@kernel(**INNER)
def _dequantise(
    strips: ndarray,
    pair: int,
    first: int,
    depth: int,
    group: int,
    shifts: ndarray,
    values: ndarray,
    factors: ndarray,
    weights: ndarray,
) -> None:
    """The pair's weights for `depth` inputs from `first` on, [depth, PAIR]."""
    mask = uint32(len(values) - 1)
    for row in range(depth):
        word, field = divmod(first + row, len(shifts))
        target = weights[row * PAIR :]
        for strip in range(STRIPS):
            codes = strips[strip, pair, word]
            for lane in range(LANES):
                target[strip * LANES + lane] = values[codes[lane] >> shifts[field] & mask]
        scales = factors[(first + row) // group * PAIR :]
        zeros = scales[len(factors) // 2 :]
        for i in range(PAIR):
            target[i] = (target[i] - zeros[i]) * scales[i]
