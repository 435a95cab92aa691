"""The values that a quantised model computes with, as the tensors of a plain checkpoint."""

from collections import defaultdict

import torch
from torch import Tensor

from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.loader import load_model
from hocket.models.model import ModelInfo
from hocket.models.partition import partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.formats.packed import Packed
from hocket.models.weights.formats.tensors import LogicalTensors
from hocket.models.weights.places import Place, arrange
from hocket.models.weights.reader import open_tensors


def dequantised_tensors(checkpoint: Checkpoint, info: ModelInfo) -> dict[str, Tensor]:
    """In fp32, by their stored names, so that transformers places them itself. This blocks."""
    assert info.quantisation is not None
    # A loaded model's bindings know which tensors are matrices, and how each is quantised.
    weights = Weights(CpuOps(getattr(torch, info.dtype)))
    load_model(weights, info, partition(info, 0, 1), 1, checkpoint)
    tensors: dict[str, Tensor] = {}
    with open_tensors(checkpoint) as stored:
        logical = LogicalTensors(stored, info.quantisation)
        by_target: dict[str, list[Place]] = defaultdict(list)
        for name in logical:
            for place in weights.naming.places(name):
                by_target[place.target].append(place)
        for target, places in by_target.items():
            binding = weights.bindings.get(weights.naming.ties.get(target, target))
            transposed = binding is not None and binding.transposed
            for place in places:
                if place.name not in tensors:
                    tensors[place.name] = _plain_copy(logical.get(place.name, transposed))
            if binding and info.quantisation.on_load:
                _, blocks = arrange(places, tensors)
                binding.round([cut for block in blocks for cut in binding.held.cut(block)])
    return tensors


def _plain_copy(values: Tensor | Packed) -> Tensor:
    if isinstance(values, Packed):
        return values.dequantise().contiguous()
    return values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True)
