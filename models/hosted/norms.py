"""Norms that compute just what a fused kernel does, and so give way to it.

A module is judged by what it computes, never by its name alone.
"""

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from hocket.models.hosted.calls import running
from hocket.models.kernels.ops import Ops


@dataclass(frozen=True)
class NormForm:
    eps: float
    offset: float  # added to the weight: Gemma stores it less one


def norm_form(module: nn.Module) -> NormForm | None:
    """None unless the module is an RMS norm of the last dimension, with a weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or list(module.state_dict()) != ["weight"]:
        return None
    shape = module.state_dict()["weight"].shape
    if len(shape) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator)
    # The small rows show where eps goes.
    scales = torch.tensor([eps**0.5, 1.0, 1e3]).view(1, 3, 1)
    sample = (torch.randn(1, 3, *shape, generator=generator) + 0.5) * scales
    trial = copy(module)
    trial._parameters = {**module._parameters, "weight": nn.Parameter(weight, requires_grad=False)}
    result = type(module).forward(trial, sample)
    for offset in 0.0, 1.0:
        expected = rms_norm(sample, shape, weight + offset, eps)
        if torch.allclose(result, expected, rtol=1e-5, atol=1e-6):
            return NormForm(eps, offset)
    return None


class Norm:
    def __init__(self, ops: Ops, form: NormForm, width: int) -> None:
        self._ops = ops
        self._form = form
        self._gain = torch.zeros(width, device=ops.device)

    def write(self, weight: Tensor) -> None:
        self._gain.copy_(weight).add_(self._form.offset)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() == 4 and x.stride(1) < x.stride(2):  # Heads, whose rows would be copied twice.
            return self._normed(x.transpose(1, 2)).transpose(1, 2)
        return self._normed(x)

    def _normed(self, x: Tensor) -> Tensor:
        calls = running()
        normed = calls.fusion and calls.fusion.rms_norm(x, self._gain, self._form.eps)
        if normed is not None:
            return normed
        with calls.unfused(x):
            return self._ops.rms_norm(x, self._gain, self._form.eps)
