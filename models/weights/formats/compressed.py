"""compressed-tensors' `weight_packed`: integers in 32-bit words, or pairs of 4-bit floats."""

import torch
from torch import Tensor

from hocket.models.weights.formats.layer import Layer, ceil_div, packed_along_rows, unpack
from hocket.models.weights.formats.packed import StoredMatrix, check_finite
from hocket.models.weights.formats.scaled import signed_zero_points


def read(layer: Layer) -> StoredMatrix:
    return _read_floats(layer) if layer.scheme.code == "e2m1" else _read_integers(layer)


def _read_integers(layer: Layer) -> StoredMatrix:
    layer.allow(
        "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"
    )
    bits = layer.scheme.code_bits
    outputs, inputs = layer.take("weight_shape", [torch.int64, torch.int32], 2).tolist()
    words = layer.take("weight_packed", [torch.int32], outputs, ceil_div(inputs * bits, 32))
    scales, block_rows = layer.scale_grid("weight_scale", outputs, inputs)
    return StoredMatrix(
        shape=(outputs, inputs),
        code="uint4" if bits == 4 else "uint8",
        codes=packed_along_rows(words, bits),
        scales=scales,
        group=layer.scheme.group,
        block_rows=block_rows,
        zero_points=_zero_points(layer, scales),
        order=layer.order("weight_g_idx", inputs),
    )


def _zero_points(layer: Layer, scales: Tensor) -> Tensor | None:
    """Those of channels and groups are packed, down each column."""
    if "weight_zero_point" not in layer or layer.tensors["weight_zero_point"].dtype == torch.int8:
        return signed_zero_points(layer, scales)
    bits = layer.scheme.code_bits
    rows, groups = scales.shape
    words = layer.take("weight_zero_point", [torch.int32], ceil_div(rows * bits, 32), groups)
    return layer.zero_points(unpack(words.T, bits).T[:rows])


def _read_floats(layer: Layer) -> StoredMatrix:
    pairs = layer.take("weight_packed", [torch.uint8], None, None)
    outputs = len(pairs)
    inputs = 2 * pairs.shape[1]
    row_scales = None
    if layer.scheme.has_row_scales:
        layer.allow("weight_packed", "weight_scale", "weight_shape", "weight_global_scale")
        row_scales = 1 / layer.tensor_scale("weight_global_scale", outputs)
        check_finite(f"the inverse of {layer.names['weight_global_scale']}", row_scales)
    else:
        layer.allow("weight_packed", "weight_scale", "weight_shape")
    scales, _ = layer.scale_grid("weight_scale", outputs, inputs)
    return StoredMatrix(
        shape=(outputs, inputs),
        code="e2m1",
        codes=packed_along_rows(pairs, 4),
        scales=scales,
        group=layer.scheme.group,
        row_scales=row_scales,
    )
