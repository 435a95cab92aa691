"""Chooses the implementation that runs a checkpoint, and asks it for the `ModelInfo`."""

from hocket.models.model import ModelInfo
from hocket.models.native.spec import read_spec
from hocket.models.weights.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> ModelInfo:
    return read_spec(checkpoint).info()
