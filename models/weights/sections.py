"""A section is rows of a matrix, or of a run of experts, that share a format: one device matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.quantised import MIDDLE, Quantised
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.columns import Adjacent, Reordered
from hocket.models.weights.formats.layer import ceil_div
from hocket.models.weights.formats.packed import Packed, StoredMatrix, as_slice, padded
from hocket.models.weights.quantise import quantise

_WEIGHTS_AT_ONCE = 1 << 21  # that are unpacked or quantised, so that no tensor is copied whole


class Layout(NamedTuple):
    format: Format | None = None  # of whole rows
    act_order: bool = False

    @classmethod
    def of(cls, rows: Tensor | Packed) -> "Layout":
        if isinstance(rows, Tensor):
            return cls()
        matrix, _ = rows.matrix()
        return cls(matrix.format, matrix.order is not None)

    @property
    def rounding(self) -> Format | None:
        """What plain weights are rounded to.

        A config does not say whether scales are in float32 or bfloat16, so both round alike.
        """
        if self.format and self.format.scale_type == "float32":
            return msgspec.structs.replace(self.format, scale_type="bfloat16")
        return self.format

    def __str__(self) -> str:
        format = self.format
        if format is None:
            return "plain weights"
        traits = [f"{format.code} in groups of {format.group}", f"{format.scale_type} scales"]
        if format.has_zero_points:
            traits.append("zero points")
        if self.act_order:
            traits.append("act-order")
        return ", ".join(traits)


@dataclass(frozen=True)
class Extent:
    experts: range  # of this rank's; a lone matrix counts as one
    rows: range
    layout: Layout


class Section:
    """`store` is set once the device's storage exists. Rows and experts count from its first."""

    store: Callable[[int, int, Tensor | Quantised], None]

    def __init__(self, extent: Extent, inputs: int, ours: range, device: torch.device) -> None:
        self.experts = extent.experts
        self.rows = extent.rows
        self.layout = extent.layout
        self.columns: Adjacent | Reordered | None = None
        if format := extent.layout.format:
            self.columns = Adjacent(format, ours)
            if extent.layout.act_order:
                self.columns = Reordered(format, inputs, ours, len(extent.experts), device)
        self.format = self.columns.format if self.columns else None
        self.width = self.columns.width if self.columns else len(ours)
        self.column_scales: Tensor | None = None  # [inputs], taken out of plain rows
        self._ours = ours
        self._device = device

    def check(self, rows: Packed) -> None:
        """Whether it can hold these codes as they are. To quantise them again would lose more."""
        ours = self.layout
        if ours.format is None:
            return
        theirs = Layout.of(rows)
        assert theirs.format is not None
        scale_type = "float32" if ours.format.scale_type == "float32" else theirs.format.scale_type
        has_zero_points = ours.format.has_zero_points or theirs.format.has_zero_points
        widened = msgspec.structs.replace(
            theirs.format, scale_type=scale_type, has_zero_points=has_zero_points
        )
        if widened != ours.format or (theirs.act_order and not ours.act_order):
            raise CheckpointError(f"{rows.name} is ({theirs}), but the model holds it as ({ours})")
        if ours.act_order and rows.shape[0] != len(self.rows):
            raise CheckpointError(f"{rows.name} has an act-order of its own, but is fused")

    def write(self, expert: int, first: int, rows: Tensor | Packed) -> None:
        """`rows` are whole, or else just this rank's columns of a matrix that is not quantised."""
        if self.columns is None:
            plain = rows.dequantise() if isinstance(rows, Packed) else rows
            if plain.shape[1] > len(self._ours):
                plain = plain[:, as_slice(self._ours)]
            self.store(expert, first, plain.contiguous())
            return
        assert self.layout.format is not None
        if isinstance(rows, Packed):
            matrix, span = rows.matrix()
            order = matrix.order
            runs = self._unpacked(matrix, span)
        else:
            order = None  # The order of earlier weights is unknown to a replica that starts later.
            runs = self._quantised(rows)
        if isinstance(self.columns, Reordered):
            self.columns.reorder(expert, order)
        for run in runs:
            self.store(expert, first, self.columns.cut(_widened(run, self.layout.format), expert))
            first += len(run)

    def round(self, rows: Tensor) -> None:
        """In place, to the values that `write` would hold. For a rank that has every column."""
        if self.columns is None:
            return
        values = torch.cat([run.dequantise() for run in self._quantised(rows)])
        rows.copy_(values[:, : rows.shape[1]])
        if self.column_scales is not None:
            rows.mul_(self.column_scales)

    def _unpacked(self, matrix: StoredMatrix, rows: range) -> Iterator[Quantised]:
        assert self.columns is not None
        for run in row_runs(rows, matrix.shape[1]):
            yield matrix.quantised(run, self.columns.groups)

    def _quantised(self, rows: Tensor) -> Iterator[Quantised]:
        """From whole groups, so that every sharding gets the same weights."""
        assert self.columns is not None
        format = self.layout.rounding
        assert format is not None
        ours = self.columns.groups
        # A row's scale depends on all of its groups.
        groups = range(ceil_div(rows.shape[1], format.group)) if format.has_row_scales else ours
        index = slice(groups.start * format.group, groups.stop * format.group)
        for run in row_runs(range(len(rows)), rows.shape[1]):
            values = rows[as_slice(run), index].to(self._device)
            if self.column_scales is not None:
                values = values / self.column_scales[index]
            quantised = quantise(padded(values, len(groups) * format.group), format)
            yield quantised if groups == ours else _only(quantised, ours)


def row_runs(rows: range, inputs: int) -> Iterator[range]:
    step = max(_WEIGHTS_AT_ONCE // inputs // 64, 1) * 64
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _only(rows: Quantised, groups: range) -> Quantised:
    assert rows.zero_points is None
    codes = rows.codes.unflatten(1, (-1, rows.format.group))[:, as_slice(groups)].flatten(1)
    return replace(rows, codes=codes, scales=rows.scales[:, as_slice(groups)].contiguous())


def _widened(rows: Quantised, format: Format) -> Quantised:
    """Nothing is lost: see `Section.check`."""
    zero_points = rows.zero_points
    if format.has_zero_points and zero_points is None:
        zero_points = torch.full(rows.scales.shape, MIDDLE, dtype=torch.uint8)
    scales = rows.scales.to(getattr(torch, format.scale_type))
    return replace(rows, format=format, scales=scales, zero_points=zero_points)
