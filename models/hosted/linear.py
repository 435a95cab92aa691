"""The linear hook: `nn.Linear`, GPT-2's `Conv1D` and the embeddings, on Hocket's matrices.

The model's code always sees a layer's full width. Outputs that this rank does not compute are
zero, and sharding.py has shown that nothing it keeps depends on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from hocket.models.adapters.sites import Site
from hocket.models.adapters.slices import Slices
from hocket.models.caches import scaled
from hocket.models.hosted.calls import running
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source, bind_matrix

_KINDS = (nn.Linear, Conv1D, nn.Embedding)


@dataclass(frozen=True)
class Share:
    """A rank's part of a linear layer. With `inputs`, its result is a term of a sum over ranks."""

    outputs: tuple[range, ...] | None = None
    inputs: range | None = None


def is_matrix(module: nn.Module) -> bool:
    return isinstance(module, _KINDS) and getattr(module, "max_norm", None) is None


def sides(module: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def replace_product(module: Any, product: Callable[[Tensor], Tensor]) -> None:
    """A subclass keeps its own forward, and reaches `product` through `super()`."""
    kind = next(kind for kind in _KINDS if isinstance(module, kind))
    if type(module).forward is kind.forward:
        module.forward = product
    else:
        module.__class__ = _redirected(module.__class__, kind)
        module.product = product


@cache
def _redirected(subclass: type, kind: type) -> type:
    between = type(kind.__name__, (kind,), {"forward": lambda self, x: self.product(x)})
    return type(subclass.__name__, (subclass, between), {"__module__": subclass.__module__})


class Linear:
    def __init__(self, weights: Weights, name: str, module: Any, share: Share) -> None:
        self._dtype = weights.ops.dtype
        self._module = module
        self._share = share
        self._width, inputs = sides(module)
        outputs = share.outputs or (range(self._width),)
        source = Source(
            f"{name}.weight",
            (self._width, inputs),
            (outputs,),
            transposed=isinstance(module, Conv1D),
        )
        self._matrix = bind_matrix(weights, [source], sum(map(len, outputs)), share.inputs)
        self._site = Site(weights, Slices([source], sum(map(len, outputs)), share.inputs))
        self._index = None
        if share.outputs:
            index = torch.cat([torch.arange(run.start, run.stop) for run in outputs])
            self._index = index.to(weights.ops.device)

    def __call__(self, x: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        calls = running()
        with calls.unfused(x):
            y = self._product(in_dtype(x, self._dtype))
        bias = self._module.bias
        if self._share.inputs is not None and bias is not None:
            return y + bias
        if self._index is None:
            return y
        whole = calls.fusion and calls.fusion.widened(y, self._share.outputs, self._width)
        if whole is None:
            whole = y.new_zeros(*y.shape[:-1], self._width).index_copy_(-1, self._index, y)
        return whole

    def _product(self, x: Tensor) -> Tensor:
        """This rank's outputs. Where ranks sum their terms, the bias is left out."""
        if (columns := self._share.inputs) is not None:
            return running().all_reduce(self._multiply(x[..., columns.start : columns.stop], None))
        bias = self._module.bias
        if bias is not None and self._index is not None:
            bias = bias[self._index]
        return self._multiply(x, bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = self._matrix.multiply(x, bias)
        adapters = running().adapters
        return y if adapters is None else self._site.add(y, x, adapters)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A model may compute some steps in fp32. The test is quicker than a `to` that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def widened(x: Tensor, ours: range, width: int) -> Tensor:
    """[rows, ours, dim] -> [rows, width, dim], with zeros for the other ranks' heads."""
    if len(ours) == width:
        return x
    rows, _, dim = x.shape
    fusion = running().fusion
    whole = fusion and fusion.widened(x.flatten(1), [scaled(ours, dim)], width * dim)
    if whole is None:
        return pad(x, (0, 0, ours.start, width - ours.stop))
    return whole.view(rows, width, dim)
