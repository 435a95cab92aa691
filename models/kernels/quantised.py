"""Rows of a quantised matrix on their way into a device's layout, or back out of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.formats import Format

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MIDDLE = 128  # the zero point of a format that stores none


@dataclass(frozen=True)
class Quantised:
    format: Format
    codes: Tensor  # [rows, inputs] in uint8, one code in each
    scales: Tensor  # [rows, groups] in the format's `scale_type`
    zero_points: Tensor | None = None  # [rows, groups] in uint8: see `Format.zero_point_step`
    row_scales: Tensor | None = None  # [rows] in fp32

    def __len__(self) -> int:
        return len(self.codes)

    def dequantise(self) -> Tensor:
        """[rows, inputs] in fp32."""
        values = code_values(self.format, self.codes).unflatten(1, (-1, self.format.group))
        if self.format.is_integer:
            zero_points = MIDDLE if self.zero_points is None else self.zero_points.unsqueeze(2)
            values = values - zero_points * self.format.zero_point_step
        scales = self.scales.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales.unsqueeze(1)
        return (values * scales.unsqueeze(2)).flatten(1)


def code_values(format: Format, codes: Tensor) -> Tensor:
    """In fp32, before any zero point."""
    if format.code == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if format.code == "e2m1":
        return torch.tensor(E2M1, device=codes.device)[codes.int()]
    return codes.float()
