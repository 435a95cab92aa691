"""Scales for a matrix's input columns, which are taken out before it is quantised.

Training gives tiny weights to the inputs whose activations are huge. Beside the others of their
group those weights would round to zero, which is most of what 4 bits cost a model. So the matrix
holds `weights / scales` and multiplies `inputs * scales`. Any scales give the same product up to
rounding. These are powers of two, so that both steps are exact, and at most 1, so that no input
overflows.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from hocket.models.kernels.ops import Ops

_SAMPLED_ROWS = 256  # of each tensor, or up to twice as many
_LOG_RANGE = (-6.0, 2.0)  # that one weight counts for, in octaves from its row's mean
_CHANCE = 8.0  # octaves: over five standard deviations of one weight's logarithm
_MOST_HALVINGS = 4  # A large weight in a scaled column costs the rest of its group these bits.


class _Product(Protocol):
    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def rows(self, index: Tensor) -> Tensor: ...


class ScaledMatrix:
    """Multiplies and looks up as a `Matrix` does, given one that holds `weights / scales`.

    The scales come from whole tensors, so that every sharding gets the same. An update of named
    tensors keeps them, since a rank sees only its own parts of those, and perhaps not all.
    """

    def __init__(self, matrix: _Product, ops: Ops, inputs: int, ours: range | None) -> None:
        self._matrix = matrix
        self._ops = ops
        self._ours = slice(None) if ours is None else slice(ours.start, ours.stop)
        self.scales = torch.ones(inputs, device=ops.device)
        self._multipliers = self.scales[self._ours].to(ops.dtype, copy=True)

    def fit(self, tensors: Sequence[Tensor]) -> None:
        """In place, so that captured graphs stay valid. All rows must then be written."""
        self.scales.copy_(column_scales(tensors))
        self._multipliers.copy_(self.scales[self._ours])

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._matrix.multiply(self._ops.scale_columns(x, self._multipliers), bias)

    def rows(self, index: Tensor) -> Tensor:
        return self._matrix.rows(index) * self._multipliers


def column_scales(tensors: Sequence[Tensor]) -> Tensor:
    """For tensors [rows, inputs] that meet the same input: [inputs] in fp32.

    Only a sample of rows is read. Each tensor has the same say, whatever its height.
    """
    octaves = torch.stack([_octaves_below_median(rows) for rows in tensors]).mean(0)
    return 0.5 ** octaves.round().clamp_max(_MOST_HALVINGS)


def _octaves_below_median(rows: Tensor) -> Tensor:
    """[rows, inputs] -> [inputs], with 0 where chance could explain how small a column is."""
    stride = max(len(rows) // _SAMPLED_ROWS, 1)
    sample = rows[::stride].float().abs()
    logs = (sample / sample.mean(1, keepdim=True)).log2_().clamp_(*_LOG_RANGE)
    # A pruned weight is exact at any scale, and says nothing of those that are left.
    means = logs.masked_fill_(sample == 0, torch.nan).nanmean(0)
    octaves = means.nanmedian() - means
    return torch.where(octaves > _CHANCE / sample.count_nonzero(0).sqrt(), octaves, 0)
