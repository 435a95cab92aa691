"""A quantised layer in its files, as one tensor whose views unpack nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from hocket.models.formats import Code, Format, ScaleType
from hocket.models.kernels.quantised import Quantised
from hocket.models.quantisation import Scheme
from hocket.models.weights.checkpoint import CheckpointError

# Rows and columns -> their codes, one in each uint8. The first column is a multiple of 8.
Codes = Callable[[slice, slice], Tensor]

_EXPERTS, _ROWS, _COLUMNS = range(3)


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """[outputs, inputs], in the terms of `Quantised`. Every published format becomes this."""

    shape: tuple[int, int]
    code: Code
    codes: Codes
    scales: Tensor  # [blocks of rows, groups]
    group: int | None
    block_rows: int = 1
    zero_points: Tensor | None = None  # of the same shape
    row_scales: Tensor | None = None  # [outputs]
    order: Tensor | None = None  # [inputs]: the columns by group, unless they lie so already

    @property
    def format(self) -> Format:
        scheme = Scheme(
            code=self.code,
            scale_type=cast(ScaleType, str(self.scales.dtype).removeprefix("torch.")),
            group=self.group,
            has_zero_points=self.zero_points is not None,
            has_row_scales=self.row_scales is not None,
        )
        return scheme.format(self.shape[1])

    def quantised(self, rows: range, groups: range) -> Quantised:
        """Whole groups, with their columns in `order`. Beyond the last column, codes are zero."""
        format = self.format
        ours = as_slice(rows)
        columns = slice(groups.start * format.group, min(groups.stop * format.group, self.shape[1]))
        if self.order is None:
            codes = self.codes(ours, columns)
        else:
            codes = self.codes(ours, slice(0, self.shape[1])).index_select(1, self.order[columns])
        blocks = torch.arange(rows.start, rows.stop) // self.block_rows

        def by_row(by_block: Tensor) -> Tensor:
            return select(by_block[:, as_slice(groups)], 0, blocks)

        return Quantised(
            format,
            padded(codes, len(groups) * format.group),
            by_row(self.scales),
            None if self.zero_points is None else by_row(self.zero_points),
            None if self.row_scales is None else self.row_scales[ours].contiguous(),
        )

    def dequantise(self, rows: range) -> Tensor:
        """[rows, inputs] in fp32."""
        values = self.quantised(rows, range(self.scales.shape[1])).dequantise()[:, : self.shape[1]]
        return values if self.order is None else values[:, self.order.argsort()]


@dataclass(frozen=True)
class Packed:
    """A view of one matrix or of a stack, with those of a tensor's methods that places use."""

    name: str  # of the stored codes
    # An expert's matrix. If the flag is set, its inputs run along the stored rows.
    read: Callable[[int, bool], StoredMatrix]
    spans: tuple[range, ...]  # of the stored experts, rows and columns
    axes: tuple[int, ...]  # which of those each dimension is

    @classmethod
    def of(cls, name: str, read: Callable[[int, bool], StoredMatrix], shape: Sequence[int]) -> Self:
        experts = shape[0] if len(shape) == 3 else 1
        spans = (range(experts), range(shape[-2]), range(shape[-1]))
        return cls(name, read, spans, (_EXPERTS, _ROWS, _COLUMNS)[-len(shape) :])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.spans[axis]) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def __getitem__(self, index: int | tuple[slice, ...]) -> Self:
        if isinstance(index, int):
            return replace(self[(slice(index, index + 1),)], axes=self.axes[1:])
        spans = list(self.spans)
        for axis, part in zip(self.axes, index, strict=False):
            spans[axis] = spans[axis][part]
        return replace(self, spans=tuple(spans))

    def unsqueeze(self, dim: int) -> Self:
        assert dim == 0
        return replace(self, axes=(_EXPERTS, *self.axes))

    def transpose(self, first: int, second: int) -> Self:
        axes = list(self.axes)
        axes[first] = self.axes[second]
        axes[second] = self.axes[first]
        return replace(self, axes=tuple(axes))

    def split(self, sizes: Sequence[int], dim: int = 0) -> list[Self]:
        leading = (slice(None),) * (dim % self.ndim)
        edges = pairwise(accumulate(sizes, initial=0))
        return [self[(*leading, slice(start, stop))] for start, stop in edges]

    def matrix(self) -> tuple[StoredMatrix, range]:
        """For a view [outputs, inputs]: the matrix that it is from, and its rows there."""
        rows, columns = (self.spans[axis] for axis in self.axes)
        matrix = self.read(self.spans[_EXPERTS].start, self.axes == (_COLUMNS, _ROWS))
        if _EXPERTS in self.axes or len(columns) != matrix.shape[1]:
            raise CheckpointError(
                f"{self.name} is quantised, and the model cuts it across its rows"
            )
        return matrix, rows

    def dequantise(self) -> Tensor:
        _, rows, columns = self.spans
        matrices = [matrix.dequantise(rows)[:, as_slice(columns)] for matrix in self._matrices()]
        axes = self.axes if self.ndim == 3 else (_EXPERTS, *self.axes)
        return torch.stack(matrices).permute(axes).reshape(self.shape)

    def check_values(self) -> None:
        """Reading a matrix checks its scales. Of all codes, only e4m3 has any that mean NaN."""
        for matrix in self._matrices():
            if matrix.code == "e4m3":
                codes = matrix.codes(as_slice(self.spans[_ROWS]), slice(None))
                check_finite(self.name, codes.view(torch.float8_e4m3fn))

    def _matrices(self) -> Iterator[StoredMatrix]:
        return (self.read(expert, False) for expert in self.spans[_EXPERTS])


def check_finite(name: str, values: Tensor) -> None:
    """torch has few operations on 8-bit floats, so their bytes are looked at."""
    if values.dtype == torch.float8_e4m3fn:  # NaN is all ones, with either sign.
        finite = values.view(torch.uint8).max() < 0xFF and values.view(torch.int8).max() < 0x7F
    elif values.dtype == torch.float8_e8m0fnu:
        finite = values.view(torch.uint8).max() < 0xFF
    else:
        finite = values.isfinite().all()
    if not finite:
        raise CheckpointError(f"{name} holds NaN or infinite values")


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def select(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, for 8-bit floats too."""
    plain = values.view(torch.uint8) if values.element_size() == 1 else values
    return plain.index_select(dim, index.to(values.device)).view(values.dtype)


def padded(rows: Tensor, width: int) -> Tensor:
    return pad(rows, (0, width - rows.shape[1])) if rows.shape[1] < width else rows.contiguous()
