"""The few layouts in which devices hold quantised matrices. Every stored format becomes one.

A weight is `(value of its code - zero point) * scale of its group * scale of its row`.
"""

from typing import Literal

import msgspec

Code = Literal["uint8", "uint4", "e4m3", "e2m1"]
ScaleType = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]

GROUP_ALIGN = 8  # 4-bit codes in a 32-bit word


class Format(msgspec.Struct, frozen=True, kw_only=True):
    code: Code
    group: int  # inputs that share a scale: a multiple of GROUP_ALIGN, which divides the inputs
    scale_type: ScaleType
    # Integer codes only. Without its own, a group's zero point is the middle code: 8, or 128.
    has_zero_points: bool = False
    has_row_scales: bool = False
    # Whether products may round their inputs to 8 bits. Otherwise they keep at least 16.
    rounds_inputs: bool = False

    @property
    def code_bits(self) -> int:
        return 8 if self.code in ("uint8", "e4m3") else 4

    @property
    def is_integer(self) -> bool:
        return self.code in ("uint8", "uint4")

    @property
    def scale_bits(self) -> int:
        return {"float32": 32, "float16": 16, "bfloat16": 16}.get(self.scale_type, 8)

    @property
    def bits(self) -> float:
        """For each weight, with its share of its group's scale and zero point."""
        zero_point_bits = 8 if self.has_zero_points else 0
        return self.code_bits + (self.scale_bits + zero_point_bits) / self.group

    @property
    def zero_point_step(self) -> float:
        """A zero point is a byte that spans the codes, so a 4-bit one counts sixteenths."""
        return 2**self.code_bits / 256


def format_for(quantization: str, inputs: int, is_vocabulary: bool = False) -> Format:
    """What "int8", "int4" or "fp8" means for a matrix whose whole width is `inputs`.

    If the group does not divide that width, the caller pads the rows with zeros.
    """
    if quantization == "int4" and not is_vocabulary:
        return Format(
            code="uint4", group=64, scale_type="bfloat16", has_zero_points=True, rounds_inputs=True
        )
    code: Code = "e4m3" if quantization == "fp8" else "uint8"
    group = 128 if inputs % 128 == 0 else 64
    return Format(code=code, group=group, scale_type="bfloat16")
