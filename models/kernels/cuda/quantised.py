"""Quantised `Matrix` and `Stack` for CUDA. Weights stay packed until a kernel reads them."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.cuda.cards import Card
from hocket.models.kernels.cuda.expert_ops import CudaStack
from hocket.models.kernels.cuda.packed_kernels import packed_product, packed_rows
from hocket.models.kernels.cuda.product_tiles import PROGRAMS, Tile, fitting, packed_tiles
from hocket.models.kernels.cuda.unpack import WORDS, WordLayout, blocks_for, pack
from hocket.models.kernels.quantised import Quantised
from hocket.models.kernels.storage import Storage

_ALIGN = 64  # A matrix's outputs are padded to whole tiles.
_FUSED_ROWS = 256  # For more, one unpacking and cuBLAS cost less than unpacking for each tile.
_PIECE_BYTES = 128 << 20  # that are unpacked for cuBLAS at once
_UNPACKED_ROWS = 16
_UNPACKED_DEPTH = 256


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
        self.codes = storage.zeros((blocks, held, WORDS.value), torch.int32)
        self._scales = storage.zeros((groups, held), scale_type)
        self._zero_points = None
        if format.has_zero_points:
            self._zero_points = storage.zeros((groups, held), torch.uint8)
        self._row_scales = None
        if format.has_row_scales:
            self._row_scales = storage.zeros((held,), torch.float32)
        self.tiles = packed_tiles(format, dtype, batch_invariant)
        self.arguments: dict[str, Any] = {
            "scales": self._scales,
            "zero_points": self._zero_points,
            "row_scales": self._row_scales,
            "LAYOUT": self._layout,
        }

    def write(self, matrix: int, first: int, rows: Tensor | Quantised) -> None:
        assert isinstance(rows, Quantised)
        start = matrix * self._stride + first
        place = slice(start, start + len(rows))
        self.codes[:, place].copy_(pack(rows.codes.to(self.codes.device), self._layout))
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
                self.codes,
                SIDE=_UNPACKED_ROWS,
                DEPTH=_UNPACKED_DEPTH,
                **self.arguments,
            )
        return out


class QuantisedMatrix:
    def __init__(self, packed: PackedMatrices) -> None:
        self._packed = packed
        # Where cuBLAS takes many rows, a tile that cannot share out its inputs has no use.
        self._tiles = [
            tile for tile in packed.tiles if packed.batch_invariant or tile.max_splits > 1
        ]
        self._arrivals = packed.codes.new_zeros(PROGRAMS)
        self._is_compiled = False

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
            if not self._is_compiled:  # The first step is a warm-up, and no later one should wait.
                for tile in self._tiles:
                    self._launch(tile, x, out, bias, only_compile=True)
                self._is_compiled = True
            if len(x) <= _FUSED_ROWS or self._packed.batch_invariant:
                self._launch(fitting(self._tiles, len(x)), x, out, bias)
            else:
                self._multiply_unpacked(x, out, bias)
        return out.view(*leading, outputs)

    def _launch(
        self, tile: Tile, x: Tensor, out: Tensor, bias: Tensor | None, only_compile: bool = False
    ) -> None:
        packed = self._packed
        grid = triton.cdiv(len(x), tile.rows), triton.cdiv(packed.outputs, tile.side)
        tiles = math.prod(grid)
        splits = tile.splits(tiles, packed.inputs)
        packed_product.run(
            x,
            out,
            bias,
            x.new_empty(tile.partial_sums(tiles, splits), dtype=torch.float32),
            self._arrivals,
            len(x),
            packed.codes,
            OUTPUTS=packed.outputs,
            ROWS=tile.rows,
            SIDE=tile.side,
            DEPTH=tile.depth,
            MAX_SPLITS=tile.max_splits,
            grid=(*grid, splits),
            warmup=only_compile,
            **packed.arguments,
            **tile.options(),
        )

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


class QuantisedStack(CudaStack):
    def __init__(self, packed: PackedMatrices) -> None:
        shape = packed.count, packed.outputs, packed.inputs
        super().__init__(shape, packed.tiles, {"weight": packed.codes, **packed.arguments})
        self._packed = packed

    def write(self, expert: int, first: int, rows: Tensor | Quantised) -> None:
        self._packed.write(expert, first, rows)
