"""AWQ's GEMM layout: [inputs, outputs / 8], with eight outputs in each 32-bit word."""

import torch
from torch import Tensor

from hocket.models.weights.formats.layer import FLOATS, Layer, ceil_div, unpack
from hocket.models.weights.formats.packed import StoredMatrix


def read(layer: Layer) -> StoredMatrix:
    layer.allow("qweight", "qzeros", "scales")
    words = layer.take("qweight", [torch.int32], None, None)
    inputs = len(words)
    outputs = 8 * words.shape[1]
    groups = layer.groups(inputs)
    zero_points = None
    if layer.scheme.has_zero_points or "qzeros" in layer:
        zeros = layer.take("qzeros", [torch.int32], groups, outputs // 8)
        zero_points = layer.zero_points(_by_output(zeros))

    def codes(rows: slice, columns: slice) -> Tensor:
        ours = _by_output(words[columns, rows.start // 8 : ceil_div(rows.stop, 8)])
        skipped = rows.start % 8
        return ours[skipped : skipped + rows.stop - rows.start]

    return StoredMatrix(
        shape=(outputs, inputs),
        code="uint4",
        codes=codes,
        scales=layer.scales("scales", FLOATS, groups, outputs).T,
        group=layer.scheme.group,
        zero_points=zero_points,
    )


def _by_output(words: Tensor) -> Tensor:
    """[n, outputs / 8] -> [outputs, n]. A word holds its four even outputs, then its four odd."""
    codes = unpack(words.T, 4).view(-1, len(words), 2, 4)
    return codes.permute(0, 3, 2, 1).flatten(0, 2)
