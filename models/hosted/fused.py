"""Norms and ropes that compute just what a fused kernel does, and so give way to it.

A module is judged by what it computes, never by its name alone.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from hocket.models.kernels.ops import Ops

_SAMPLE_DIM = 16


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


class Rope:
    """Takes the place of a modelling module's `apply_rotary_pos_emb`."""

    def __init__(self, ops: Ops, original: Callable[..., Any]) -> None:
        self._ops = ops
        self._original = original
        self._whole = _turns_halves(original, _SAMPLE_DIM)
        self._partial = _turns_halves(original, _SAMPLE_DIM // 2)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Queries and keys [1, heads, rows, dim], and cosines and sines [1, rows, width]."""
        if kwargs or len(args) != 4 or args[2].dim() != 3:
            return self._original(*args, **kwargs)
        queries, keys, cos, sin = args
        if not (self._whole if cos.shape[2] == queries.shape[3] else self._partial):
            return self._original(*args)
        return tuple(
            self._ops.rotate(x[0].transpose(0, 1), cos[0], sin[0]).transpose(0, 1).unsqueeze(0)
            for x in (queries, keys)
        )


def _turns_halves(function: Callable[..., Any], width: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    pair = torch.randn(2, 1, 2, 3, _SAMPLE_DIM, generator=generator)
    cos, sin = torch.randn(2, 1, 3, width, generator=generator)
    low, high, rest = pair.split([width // 2, width // 2, _SAMPLE_DIM - width], -1)
    turned = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
    try:
        result = torch.stack(function(*pair, cos, sin))
        return torch.allclose(result, torch.cat([turned, rest], -1), atol=1e-6)
    except (RuntimeError, TypeError, ValueError, IndexError):  # It takes other shapes.
        return False
