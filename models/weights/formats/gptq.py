"""GPTQ: [inputs / the codes in a word, outputs], with the group of each input in `g_idx`."""

import torch

from hocket.models.weights.formats.layer import FLOATS, Layer, ceil_div, packed_along_rows, unpack
from hocket.models.weights.formats.packed import StoredMatrix

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def read(layer: Layer, version: int) -> StoredMatrix:
    """Version 1 stores each zero point less one."""
    layer.allow("qweight", "qzeros", "scales", "g_idx")
    bits = layer.scheme.code_bits
    words = layer.take("qweight", [torch.int32], None, None).T
    outputs = len(words)
    inputs = words.shape[1] * 32 // bits
    groups = layer.groups(inputs)
    zeros = layer.take("qzeros", [torch.int32], groups, ceil_div(outputs * bits, 32))
    if version == 1:  # GPTQModel subtracts from whole words, so a zero borrows from its neighbour.
        zeros = zeros + _ONE_IN_EACH_CODE[bits]
    return StoredMatrix(
        shape=(outputs, inputs),
        code=layer.scheme.code,
        codes=packed_along_rows(words, bits),
        scales=layer.scales("scales", FLOATS, groups, outputs).T,
        group=layer.scheme.group,
        zero_points=layer.zero_points(unpack(zeros, bits).T[:outputs]),
        order=layer.order("g_idx", inputs),
    )
