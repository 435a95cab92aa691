"""Random weights. They depend on a tensor's name alone, so every sharding runs one model."""

import math
import zlib
from collections.abc import Iterator

import torch

from hocket.models.weights.bindings import Weights
from hocket.models.weights.places import Block

_BLOCK_NUMBERS = 1 << 26  # drawn at once, so that no shard needs room for all of a layer's experts
_DEVIATION = 0.02


def randomise(weights: Weights) -> None:
    for name, binding in weights.bindings.items():
        binding.write([cut for block in _blocks(weights, name) for cut in binding.held.cut(block)])


def _blocks(weights: Weights, name: str) -> Iterator[Block]:
    """Those that have any row which this shard holds."""
    shape = weights.shapes[name]
    corner = (0,) * len(shape)
    buffer = weights.naming.buffers.get(name)
    if buffer is not None and not buffer.is_floating_point():  # It may be a table of indices.
        yield Block(name, corner, weights.zeros(*shape, dtype=buffer.dtype))
        return
    # A norm's gain, or a scale. Some are divided by, or have their root taken.
    is_gain = not shape or (len(shape) == 1 and not name.endswith("bias"))
    generator = torch.Generator(weights.ops.device)

    def draw(first: int, *size: int) -> torch.Tensor:
        generator.manual_seed(zlib.crc32(name.encode(), first))
        return weights.zeros(*size).normal_(float(is_gain), _DEVIATION, generator=generator)

    if math.prod(shape) <= _BLOCK_NUMBERS:
        yield Block(name, corner, draw(0, *shape))
        return
    step = max(1, _BLOCK_NUMBERS // math.prod(shape[1:]))
    for first in range(0, shape[0], step):
        rows = range(first, min(first + step, shape[0]))
        if any(map(weights.bindings[name].held.has_row, rows)):
            yield Block(name, (first, *corner[1:]), draw(first, len(rows), *shape[1:]))
