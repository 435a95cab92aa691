"""A `weight` of codes, beside its scales: fp8, ModelOpt's formats, and unpacked compressed-tensors.

A scale always multiplies, also where it is called `weight_scale_inv`.
"""

import torch
from torch import Tensor

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats.layer import Layer, packed_along_rows
from hocket.models.weights.formats.packed import StoredMatrix


def read(layer: Layer) -> StoredMatrix:
    if layer.scheme.code == "e2m1":
        return _read_nvfp4(layer)
    scale_role = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
    layer.allow("weight", scale_role, "weight_zero_point", "weight_g_idx", "weight_shape")
    is_fp8 = layer.scheme.code == "e4m3"
    weight = layer.take("weight", [torch.float8_e4m3fn if is_fp8 else torch.int8], None, None)
    outputs, inputs = weight.shape
    scales, block_rows = layer.scale_grid(scale_role, outputs, inputs)
    zero_points = None
    if is_fp8:
        _check_symmetric(layer)
    else:
        _check_range(layer, "weight")
        zero_points = signed_zero_points(layer, scales)

    def codes(rows: slice, columns: slice) -> Tensor:
        ours = weight[rows, columns]
        return ours.view(torch.uint8) if is_fp8 else _unsigned(layer, ours)

    return StoredMatrix(
        shape=(outputs, inputs),
        code=layer.scheme.code,
        codes=codes,
        scales=scales,
        group=layer.scheme.group,
        block_rows=block_rows,
        zero_points=zero_points,
        order=layer.order("weight_g_idx", inputs),
    )


def _read_nvfp4(layer: Layer) -> StoredMatrix:
    layer.allow("weight", "weight_scale", "weight_scale_2")
    pairs = layer.take("weight", [torch.uint8], None, None)
    outputs = len(pairs)
    inputs = 2 * pairs.shape[1]
    return StoredMatrix(
        shape=(outputs, inputs),
        code="e2m1",
        codes=packed_along_rows(pairs, 4),
        scales=layer.scales("weight_scale", [torch.float8_e4m3fn], outputs, layer.groups(inputs)),
        group=layer.scheme.group,
        row_scales=layer.tensor_scale("weight_scale_2", outputs),
    )


def signed_zero_points(layer: Layer, scales: Tensor) -> Tensor | None:
    """compressed-tensors' `weight_zero_point`, where that has an int8 for each scale."""
    if "weight_zero_point" not in layer and not layer.scheme.has_zero_points:
        return None
    stored = layer.take("weight_zero_point", [torch.int8])
    if stored.squeeze().shape != scales.squeeze().shape:
        raise layer.misshapen("weight_zero_point", scales.shape)
    _check_range(layer, "weight_zero_point")
    return layer.zero_points(_unsigned(layer, stored.reshape(scales.shape)))


def _unsigned(layer: Layer, signed: Tensor) -> Tensor:
    return signed.view(torch.uint8) + 2 ** (layer.scheme.code_bits - 1)  # The sum wraps around.


def _check_range(layer: Layer, role: str) -> None:
    if layer.scheme.code_bits == 4:
        least, most = layer.tensors[role].aminmax()
        if least < -8 or most > 7:
            raise CheckpointError(f"{layer.names[role]} holds values that 4 bits cannot")


def _check_symmetric(layer: Layer) -> None:
    if "weight_zero_point" in layer and layer.tensors["weight_zero_point"].float().any():
        raise CheckpointError(f"{layer.names['weight_zero_point']} is not zero, as fp8 needs")
