"""Quantise rows of a matrix, each group from its own weights alone."""

import torch
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.quantised import E2M1, Quantised

LARGEST = {"uint8": 127.0, "uint4": 7.0, "e4m3": 448.0, "e2m1": 6.0}  # of a code's values


def quantise(rows: Tensor, format: Format) -> Quantised:
    """`rows` is [rows, inputs], in any floating type and on any device."""
    groups = rows.float().unflatten(1, (-1, format.group))
    scales = groups.abs().amax(2) / LARGEST[format.code]
    scale_type = getattr(torch, format.scale_type)
    row_scales = None
    if format.has_row_scales:
        row_scales = (scales.amax(1) / 256).clamp_min(1e-30)
        scales = scales / row_scales.unsqueeze(1)
    if format.scale_type == "float8_e8m0fnu":
        scales = scales.log2().ceil().exp2()
    scales = scales.to(scale_type)
    steps = scales.float() if row_scales is None else scales.float() * row_scales.unsqueeze(1)
    largest = LARGEST[format.code]
    values = (groups / steps.unsqueeze(2)).nan_to_num().clamp(-largest, largest).flatten(1)
    if format.is_integer:
        codes = (values.round() + largest + 1).to(torch.uint8)
    elif format.code == "e4m3":
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        table = torch.tensor(E2M1, device=rows.device)
        codes = (values.unsqueeze(2) - table).abs().argmin(2).to(torch.uint8)
    zero_points = None
    if format.has_zero_points:
        zero_points = torch.full_like(steps, 128, dtype=torch.uint8)
    return Quantised(format, codes, scales, zero_points, row_scales)
