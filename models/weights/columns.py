"""Where a rank's columns of a quantised matrix lie on its device, which holds only whole groups.

The device's other columns are given zeros for inputs, so their weights do not matter.
"""

import math

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from hocket.models.formats import GROUP_ALIGN, Format
from hocket.models.kernels.experts import Pairs
from hocket.models.kernels.quantised import Quantised
from hocket.models.weights.formats.layer import ceil_div
from hocket.models.weights.formats.packed import as_slice, padded, select

_SHARDED_GROUP = 16  # a smaller one wastes fewer columns, and needs more scales


class Adjacent:
    """For groups of neighbouring columns."""

    def __init__(self, format: Format, ours: range) -> None:
        self.groups = range(ours.start // format.group, ceil_div(ours.stop, format.group))
        self.format = format  # the device's
        self._skipped = 0
        self._before = ours.start % format.group
        if len(self.groups) == 1:  # A lone group can shrink to fit.
            self.format = replace(format, group=ceil_div(len(ours), GROUP_ALIGN) * GROUP_ALIGN)
            self._skipped = self._before
            self._before = 0
        self.width = len(self.groups) * self.format.group
        self._after = self.width - self._before - len(ours)
        self.moves_inputs = self.width != len(ours)

    def cut(self, whole: Quantised, expert: int) -> Quantised:
        """From rows of `self.groups`, to what the device holds of them."""
        codes = padded(whole.codes[:, self._skipped : self._skipped + self.width], self.width)
        return Quantised(self.format, codes, whole.scales, whole.zero_points, whole.row_scales)

    def spread(self, x: Tensor) -> Tensor:
        """[..., ours] -> [..., width]"""
        return pad(x, (self._before, self._after)) if self.moves_inputs else x

    def spread_pairs(self, x: Tensor, pairs: Pairs) -> Tensor:
        """The same for the arguments of `ExpertOps.multiply`."""
        return self.spread(x)

    def collect(self, rows: Tensor) -> Tensor:
        """[n, width] -> [n, ours]"""
        return rows[:, self._before : self.width - self._after].contiguous()


class Reordered:
    """For act-order, where any columns may make a group, and each expert has an order of its own.

    A shard has an uneven share of every group, and holds each as several small ones. There is room
    for any shares, so new weights may come in another order.
    """

    moves_inputs = True

    def __init__(
        self, format: Format, inputs: int, ours: range, experts: int, device: torch.device
    ) -> None:
        self.groups = range(ceil_div(inputs, format.group))
        self.format = format
        self.width = len(self.groups) * format.group
        if len(ours) < inputs:
            group = math.gcd(format.group, _SHARDED_GROUP)
            self.format = replace(format, group=group)
            self.width = (len(ours) + len(self.groups) * (group - 1)) // group * group
        self._inputs = inputs
        self._whole_group = format.group
        self._ours = ours
        # For each of our inputs, its column on the device.
        self._places = torch.empty(experts, len(ours), dtype=torch.int64, device=device)
        # For each column on the device, where it is once all columns are in order.
        self._sources = torch.empty(experts, self.width, dtype=torch.int64)
        for expert in range(experts):
            self.reorder(expert, None)

    def reorder(self, expert: int, order: Tensor | None) -> None:
        """To a `StoredMatrix.order`. In place, so that captured graphs stay valid."""
        if order is None:
            order = torch.arange(self._inputs)
        positions, inputs = order.argsort()[as_slice(self._ours)].sort()
        groups = positions // self._whole_group
        spare = -groups.bincount(minlength=len(self.groups)) % self.format.group
        places = torch.arange(len(positions)) + (spare.cumsum(0) - spare)[groups]
        self._places[expert] = torch.empty_like(places).index_copy_(0, inputs, places)
        self._sources[expert].zero_().index_copy_(0, places, positions)

    def cut(self, whole: Quantised, expert: int) -> Quantised:
        if len(self._ours) == self._inputs:
            return whole
        sources = self._sources[expert]
        groups = sources[:: self.format.group] // self._whole_group
        return Quantised(
            self.format,
            select(whole.codes, 1, sources),
            select(whole.scales, 1, groups),
            None if whole.zero_points is None else select(whole.zero_points, 1, groups),
            whole.row_scales,
        )

    def spread(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.width).index_copy_(-1, self._places[0], x)

    def spread_pairs(self, x: Tensor, pairs: Pairs) -> Tensor:
        """Each pair gets a row of its own, in its expert's order."""
        experts = (pairs.chosen.flatten() - pairs.held.start).clamp_(0, len(pairs.held) - 1)
        rows = x.repeat_interleave(len(experts) // len(x), 0)
        return x.new_zeros(len(rows), self.width).scatter_(1, self._places[experts], rows)

    def collect(self, rows: Tensor) -> Tensor:
        return rows[:, self._places[0]]
