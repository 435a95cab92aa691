"""Loads one shard's weights, with no engine around them."""

import torch

from hocket.models.describe import describe
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.loader import load_model
from hocket.models.partition import partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint


def load(model, rank=0, size=1, stage=0, stages=1):
    checkpoint = Checkpoint.open(model)
    info = describe(checkpoint)
    weights = Weights(CpuOps(getattr(torch, info.dtype)))
    load_model(weights, info, partition(info, rank, size, stage, stages), 16, checkpoint)
    return weights
