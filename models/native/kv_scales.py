"""Scales that fit each channel of a layer's keys and values into an fp8, from the weights alone.
They serve where the checkpoint stores none.

An RMS norm's output has a known length, so whatever is projected from it has a bound. A channel is
stored divided by its scale, a power of two that puts the bound in e4m3's top binade. Nothing is
clipped, and a usual value, some sqrt(hidden) times smaller, lies well inside the 14 below.

A scale depends only on weights that every holder of its head has, so all replicas and shardings
agree on it. Bounds are in fp64: in fp32, the order of a sum could tip one over a power of two.
"""

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float8_e4m3fn).max  # e5m2 has room to spare on both sides of it
_LEAST_SCALE = 1e-20  # for a channel whose weights are all zero


def normed_bounds(gain: Tensor) -> Tensor:
    """Of each channel that leaves an RMS norm with this weight."""
    return gain.double().abs() * len(gain) ** 0.5


def rotated_bounds(low: Tensor, high: Tensor, cos_sin: Tensor) -> Tensor:
    """Of [..., low and high] after the rotation, given the bounds of each pair's two channels."""
    magnitude = cos_sin[0, 0]  # YaRN makes it more than 1.
    pairs = torch.hypot(low, high) * magnitude
    return torch.cat([pairs, pairs], -1)


def fitted(bounds: Tensor) -> Tensor:
    """The scales for `bounds`."""
    exponents = (bounds / _LARGEST).clamp(min=_LEAST_SCALE).log2().ceil()
    return (2**exponents).float()
