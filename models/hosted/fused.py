"""Norms and gated MLPs that compute just what a fused kernel does, and so give way to it.

A module is judged by what it computes, never by its name alone.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from hocket.models.hosted.calls import running
from hocket.models.kernels.ops import Ops


def is_silu(activation: Any) -> bool:
    if isinstance(activation, nn.Module) and activation.state_dict():
        return False
    sample = torch.cat([torch.linspace(-8, 8, 33), torch.tensor([-500.0, 500.0])])
    return torch.allclose(activation(sample.clone()), silu(sample))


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
        return self._ops.rms_norm(x, self._gain, self._form.eps)


def as_module(mlp: Any) -> Any:
    """A forward of any leading shape, for a native `Mlp`."""

    def forward(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return running().all_reduce(mlp(rows)).reshape(x.shape)

    return forward
