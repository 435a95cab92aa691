"""Quantised `Matrix` and `Stack` for CUDA. Weights stay packed until a kernel reads them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.cuda.cards import ALL_REGISTERS, Card
from hocket.models.kernels.cuda.experts import tiles_for
from hocket.models.kernels.cuda.packed_kernels import packed_product, packed_rows
from hocket.models.kernels.cuda.unpack import WORDS, WordLayout, blocks_for, pack
from hocket.models.kernels.quantised import Quantised
from hocket.models.kernels.storage import Storage

_PROGRAMS = 512  # enough to keep a large GPU's memory busy: fewer tiles share out their inputs
_ALIGN = 64  # A matrix's outputs are padded to whole tiles.
_FUSED_ROWS = 256  # For more, one unpacking and cuBLAS cost less than unpacking for each tile.
_PIECE_BYTES = 128 << 20  # that are unpacked for cuBLAS at once
_UNPACKED_ROWS = 16
_UNPACKED_DEPTH = 256


class _Operands(NamedTuple):
    """Contiguous. `order` and `bounds` are a `Stack`'s; without them, a pair is a row of `x`."""

    x: Tensor  # [n, inputs]
    out: Tensor  # [pairs, outputs]
    bias: Tensor | None = None
    order: Tensor | None = None
    bounds: Tensor | None = None


@dataclass(frozen=True)
class _Tile:
    rows: int
    side: int  # outputs
    depth: int  # inputs in each step
    max_splits: int
    stages: int
    registers: int | None = None  # a thread's most


def _tiles(format: Format, dtype: torch.dtype) -> list[_Tile]:
    """The lowest first. They fit every card."""
    if dtype == torch.float32:  # With no tensor cores, a thread holds a product's whole depth.
        return [_Tile(rows=16, side=32, depth=32, max_splits=8, stages=1)]
    # Few rows wait for memory alone: four programs to a processor, each with 8 KiB in a stage.
    depth = 1024 // format.code_bits
    return [
        _Tile(rows=16, side=64, depth=depth, max_splits=8, stages=3, registers=128),
        _Tile(rows=64, side=64, depth=128, max_splits=4, stages=3),
    ]


def _fixed_tiles(format: Format, dtype: torch.dtype) -> list[_Tile]:
    """Each output is one chain of sums, as in `fixed_products`. A taller tile replaces cuBLAS."""
    tiles = _tiles(format, dtype)
    if dtype != torch.float32:
        tiles.append(_Tile(rows=128, side=64, depth=64, max_splits=1, stages=3))
    return [replace(tile, max_splits=1, registers=ALL_REGISTERS) for tile in tiles]


class PackedMatrices:
    """`count` matrices [outputs, inputs], one below the other, as `unpack` reads them."""

    def __init__(
        self,
        count: int,
        outputs: int,
        inputs: int,
        format: Format,
        card: Card,
        storage: Storage,
        dtype: torch.dtype,
        batch_invariant: bool,
    ) -> None:
        self.batch_invariant = batch_invariant
        self.count = count
        self.outputs = outputs
        self.inputs = inputs
        self._dtype = dtype
        self._stride = triton.cdiv(outputs, _ALIGN) * _ALIGN
        held = count * self._stride
        self._layout = WordLayout(format, inputs, held, card.neighbours)
        blocks = blocks_for(inputs, format)
        groups = inputs // format.group
        scale_type = torch.uint8 if format.scale_bits == 8 else getattr(torch, format.scale_type)
        self._codes = storage.zeros((blocks, held, WORDS.value), torch.int32)
        self._scales = storage.zeros((groups, held), scale_type)
        self._zero_points = None
        if format.has_zero_points:
            self._zero_points = storage.zeros((groups, held), torch.uint8)
        self._row_scales = None
        if format.has_row_scales:
            self._row_scales = storage.zeros((held,), torch.float32)
        self._arguments: dict[str, Any] = {
            "codes": self._codes,
            "scales": self._scales,
            "zero_points": self._zero_points,
            "row_scales": self._row_scales,
            "LAYOUT": self._layout,
        }
        # Zero between launches. Products run on one stream, so no two count at once.
        self._arrivals = self._codes.new_zeros(_PROGRAMS)
        self._tiles = _fixed_tiles(format, dtype) if batch_invariant else _tiles(format, dtype)
        self._is_compiled = False

    def write(self, matrix: int, first: int, rows: Tensor | Quantised) -> None:
        assert isinstance(rows, Quantised)
        start = matrix * self._stride + first
        place = slice(start, start + len(rows))
        self._codes[:, place].copy_(pack(rows.codes.to(self._codes.device), self._layout))
        self._scales[:, place].copy_(rows.scales.view(self._scales.dtype).T)
        if self._zero_points is not None and rows.zero_points is not None:
            self._zero_points[:, place].copy_(rows.zero_points.T)
        if self._row_scales is not None and rows.row_scales is not None:
            self._row_scales[place].copy_(rows.row_scales)

    def rows(self, index: Tensor) -> Tensor:
        out = index.new_empty(len(index), self.inputs, dtype=self._dtype)
        if out.numel():
            grid = triton.cdiv(len(out), _UNPACKED_ROWS), triton.cdiv(self.inputs, _UNPACKED_DEPTH)
            packed_rows[grid](
                index.contiguous(),
                out,
                len(out),
                SIDE=_UNPACKED_ROWS,
                DEPTH=_UNPACKED_DEPTH,
                **self._arguments,
            )
        return out

    def multiply(self, operands: _Operands, held: float = 1) -> None:
        share = held * len(operands.out) / self.count
        fitting = (tile for tile in self._tiles if share <= tile.rows)
        self._launch(next(fitting, self._tiles[-1]), operands)

    def compile(self, operands: _Operands) -> None:
        """Every tile's kernel, once. The first step is a warm-up, and no later one should wait."""
        if not self._is_compiled:
            for tile in self._tiles:
                self._launch(tile, operands, only_compile=True)
            self._is_compiled = True

    def _launch(self, tile: _Tile, operands: _Operands, only_compile: bool = False) -> None:
        pairs = len(operands.out)
        if operands.order is None:
            tiles = triton.cdiv(pairs, tile.rows)
        else:
            tiles = tiles_for(pairs, self.count, tile.rows)
        sides = triton.cdiv(self.outputs, tile.side)
        steps = triton.cdiv(self.inputs, tile.depth)
        splits = max(1, min(_PROGRAMS // (tiles * sides), steps // 2, tile.max_splits))
        sums = tiles * sides * splits * tile.rows * tile.side if splits > 1 else 0
        packed_product.run(
            *operands,
            operands.x.new_empty(sums, dtype=torch.float32),
            self._arrivals,
            rows=pairs,
            fan=pairs // len(operands.x),
            COUNT=self.count,
            OUTPUTS=self.outputs,
            ROWS=tile.rows,
            SIDE=tile.side,
            DEPTH=tile.depth,
            MAX_SPLITS=tile.max_splits,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            grid=(tiles, sides, splits),
            warmup=only_compile,
            **self._arguments,
        )


class QuantisedMatrix:
    def __init__(self, packed: PackedMatrices) -> None:
        self._packed = packed

    def write(self, first: int, rows: Tensor | Quantised) -> None:
        self._packed.write(0, first, rows)

    def rows(self, index: Tensor) -> Tensor:
        return self._packed.rows(index)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        *leading, inputs = x.shape
        outputs = self._packed.outputs
        x = x.reshape(math.prod(leading), inputs).contiguous()
        out = x.new_empty(len(x), outputs)
        if not inputs:
            out[:] = 0 if bias is None else bias
        elif out.numel():
            operands = _Operands(x, out, bias)
            self._packed.compile(operands)
            if len(x) <= _FUSED_ROWS or self._packed.batch_invariant:
                self._packed.multiply(operands)
            else:
                self._multiply_unpacked(x, out, bias)
        return out.view(*leading, outputs)

    def _multiply_unpacked(self, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """By cuBLAS, in equal pieces of the outputs."""
        outputs = self._packed.outputs
        pieces = triton.cdiv(outputs * self._packed.inputs * x.itemsize, _PIECE_BYTES)
        height = triton.cdiv(outputs, pieces * _ALIGN) * _ALIGN
        for first in range(0, outputs, height):
            last = min(first + height, outputs)
            weight = self.rows(torch.arange(first, last, device=x.device))
            if bias is None:
                torch.mm(x, weight.T, out=out[:, first:last])
            else:
                torch.addmm(bias[first:last], x, weight.T, out=out[:, first:last])
            del weight  # so that the next piece takes its memory


class QuantisedStack:
    def __init__(self, packed: PackedMatrices) -> None:
        self._packed = packed

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        self._packed.write(expert, first, rows)

    def multiply(self, x: Tensor, order: Tensor, bounds: Tensor, held: float = 1) -> Tensor:
        out = x.new_zeros(len(order), self._packed.outputs)
        if self._packed.count and self._packed.inputs and out.numel():
            operands = _Operands(x.contiguous(), out, order=order, bounds=bounds)
            self._packed.compile(operands)
            self._packed.multiply(operands, held)
        return out
