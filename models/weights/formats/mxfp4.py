"""gpt-oss's MXFP4: [outputs, groups, 16] pairs of 4-bit floats, with a power of two for a scale."""

import torch

from hocket.models.weights.formats.layer import Layer, packed_along_rows
from hocket.models.weights.formats.packed import StoredMatrix

_GROUP = 32


def read(layer: Layer) -> StoredMatrix:
    layer.allow("blocks", "scales")
    blocks = layer.take("blocks", [torch.uint8], None, None, _GROUP // 2)
    outputs, groups, _ = blocks.shape
    return StoredMatrix(
        shape=(outputs, groups * _GROUP),
        code="e2m1",
        codes=packed_along_rows(blocks.flatten(1), 4),
        scales=layer.scales("scales", [torch.uint8, torch.float8_e8m0fnu], outputs, groups),
        group=_GROUP,
    )
