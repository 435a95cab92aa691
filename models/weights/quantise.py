"""Quantise rows of a matrix, each group from its own weights alone.

Zero stays exact in every format, so zero points are whole codes. The inputs with the largest
activations meet weights that are nearly zero, and an offset there costs more than it saves.
"""

from itertools import pairwise

import torch
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.quantised import E2M1, Quantised

_CPU_WEIGHTS_AT_ONCE = 1 << 19  # so that every pass finds them in the cache
_LARGEST_VALUE = {"e4m3": 448.0, "e2m1": 6.0}
_LARGEST_GROUP_SCALE = 256.0  # under a row's scale, which leaves an e4m3 scale room to round up
_SPANS = 14.6, 15.2, 15.8  # steps that a 4-bit group's weights may span; above 15 they are clipped
_SCALE_SHORTFALL = 2**-8  # the most that a stored scale may lack: half a step at the last code


def quantise(rows: Tensor, format: Format) -> Quantised:
    """`rows` is [rows, inputs], of any floating type and on any device.

    A row's scale, if the format has one, comes from all of that row's groups.
    """
    count = len(rows)
    if rows.is_cpu:
        count = _CPU_WEIGHTS_AT_ONCE // rows.shape[1]
    pieces = [_quantise_piece(piece, format) for piece in rows.split(max(count, 1))]
    joined = [None if parts[0] is None else torch.cat(parts) for parts in zip(*pieces, strict=True)]
    codes, scales, zero_points, row_scales = joined
    assert codes is not None
    assert scales is not None
    return Quantised(format, codes, scales, zero_points, row_scales)


def _quantise_piece(
    rows: Tensor, format: Format
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The tensors of a `Quantised`."""
    groups = rows.float().contiguous().unflatten(1, (-1, format.group))
    if format.is_integer:
        wanted, zero_points = _fit_integers(groups, format)
    else:
        wanted = groups.abs().amax(2, keepdim=True) / _LARGEST_VALUE[format.code]

    row_scales = None
    if format.has_row_scales:
        largest = wanted.amax(1, keepdim=True)
        row_scales = (largest / _LARGEST_GROUP_SCALE).clamp_min(torch.finfo().tiny)
        scales = _stored(wanted / row_scales, format)
        steps = scales.float() * row_scales
    else:
        scales = _stored(wanted, format)
        steps = scales.float()

    values = groups / _nonzero(steps)
    if format.is_integer:
        codes = _integer_codes(values, zero_points, format).to(torch.uint8)
    else:
        codes = _float_codes(values, format)
    zero_point_bytes = None
    if format.has_zero_points:
        zero_point_bytes = (zero_points / format.zero_point_step).to(torch.uint8).squeeze(2)
    if row_scales is not None:
        row_scales = row_scales.flatten()
    return codes.flatten(1), scales.squeeze(2), zero_point_bytes, row_scales


def _fit_integers(groups: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """[rows, groups, group] -> scales and zero points, each [rows, groups, 1]."""
    last = 2**format.code_bits - 1
    low = groups.amin(2, keepdim=True).clamp_max_(0)
    high = groups.amax(2, keepdim=True).clamp_min_(0)
    if format.has_zero_points:
        scales = high / last - low / last  # The difference itself could overflow.
        zero_points = (-low / _nonzero(scales)).round_().clamp_max_(last)
    else:
        middle = 2 ** (format.code_bits - 1)
        scales = torch.maximum(high / (last - middle), -low / middle)
        zero_points = torch.full_like(scales, middle)
    if format.code_bits == 4:
        scales *= _best_stretch(groups / _nonzero(scales), zero_points, format)
    return scales, zero_points


def _best_stretch(values: Tensor, zero_points: Tensor, format: Format) -> Tensor:
    """The factor by which each group's scale should change. `values` are in steps of that scale.

    Of a few roundings, the one that points most nearly along the weights is taken, and scaled
    to leave no error along them. Least squares would shrink every product a little.
    """
    best_alignment = torch.zeros_like(zero_points)
    best_overlap = torch.zeros_like(zero_points)
    for span in _SPANS:
        levels = _integer_codes(values * (span / 15), zero_points, format).sub_(zero_points)
        length = torch.linalg.vector_norm(levels, dim=2, keepdim=True)
        overlap = levels.mul_(values).sum(2, keepdim=True)
        alignment = overlap / length  # NaN in a group of zeros, and so never better
        is_better = alignment > best_alignment
        best_alignment = torch.where(is_better, alignment, best_alignment)
        best_overlap = torch.where(is_better, overlap, best_overlap)
    return values.square_().sum(2, keepdim=True) / _nonzero(best_overlap)


def _stored(wanted: Tensor, format: Format) -> Tensor:
    """Scales in their type. A coarse or subnormal one rounds up, or it would clip its group."""
    dtype = getattr(torch, format.scale_type)
    wanted = wanted.clamp_max(torch.finfo(dtype).max)
    nearest = wanted.to(dtype)
    is_short = nearest.float() < wanted * (1 - _SCALE_SHORTFALL)
    bits = nearest.view(getattr(torch, f"int{format.scale_bits}"))
    return (bits + is_short).view(dtype)


def _integer_codes(values: Tensor, zero_points: Tensor, format: Format) -> Tensor:
    """In place, so still as floats."""
    return values.round_().add_(zero_points).clamp_(0, 2**format.code_bits - 1)


def _float_codes(values: Tensor, format: Format) -> Tensor:
    if format.code == "e4m3":
        largest = _LARGEST_VALUE[format.code]
        return values.clamp_(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    magnitudes = E2M1[:8]  # The next eight are their negatives.
    midpoints = values.new_tensor([(below + above) / 2 for below, above in pairwise(magnitudes)])
    codes = torch.bucketize(values.abs(), midpoints, out_int32=True)
    return torch.where(values < 0, codes + len(magnitudes), codes).to(torch.uint8)


def _nonzero(divisors: Tensor) -> Tensor:
    """A divisor is zero only where all that it divides is."""
    return divisors.masked_fill(divisors == 0, 1)
