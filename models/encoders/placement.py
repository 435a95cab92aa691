"""Gives the tensors of an encoder, its decoder or a tower their places on one rank.

transformers' attention takes the number of heads from its projections' widths. So a rank's layers
are simply narrower, and those that close a block end in an all-reduce.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation

from hocket.models.caches import Paged, scaled
from hocket.models.hosted import linear, norms, placement
from hocket.models.hosted.calls import running
from hocket.models.hosted.mlps import as_module
from hocket.models.hosted.survey import stored_tensors
from hocket.models.kernels.ops import GELU_TANH
from hocket.models.layers import ColumnLinear, Mlp, MlpForm, RowLinear, Vocabulary
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights

# The ends of names within a numbered layer.
_OPENS_ATTENTION = re.compile(r"\.\d+\..*\b(query|key|value|[qkv]|[qkv]_proj)$")
_CLOSES_ATTENTION = re.compile(r"\.\d+\..*\b(attention\.output\.dense|o|out_proj)$")
_OPENS_MLP = re.compile(r"\.\d+\.(.*\.)?(intermediate\.dense|wi|wi_[01]|fc1)$")
_CLOSES_MLP = re.compile(r"\.\d+\.(output\.dense|fc2|.*\.wo)$")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_T5_MLP = MlpForm("wi_0", "wi_1", "wo", GELU_TANH)


class Placement:
    """With no `cache` to say which heads are this rank's, every layer stays whole."""

    def __init__(self, weights: Weights, module: Any, part: Partition, cache: Paged | None) -> None:
        self._weights = weights
        self._module = module
        self._part = part
        self._cache = cache
        self._left = {
            f"{owner}.{attribute}".removeprefix("."): tensor
            for owner, attribute, tensor in stored_tensors(module)
        }

    def place(self, wanted: re.Pattern[str] | None = None) -> None:
        """All that the module still has, or only what is `wanted` by its name."""
        module: Any
        for name, module in list(self._module.named_modules()):
            if wanted and not wanted.match(f"{name}."):
                continue
            if _is_fused_mlp(self._module.config, module):
                self._place_mlp(name, module)
            elif type(module) is nn.Linear and f"{name}.weight" in self._left:
                self._place_linear(name, module)
            elif isinstance(module, GELUTanh | NewGELUActivation):
                module.forward = self._weights.ops.gelu_tanh
            elif type(module) in _CONVOLUTIONS:
                module.forward = partial(_convolve, module.forward)
        for name in list(self._left):
            if not wanted or wanted.match(name):
                self._place_parameter(name)
        placement.move_buffers(self._module, self._weights.ops.device)

    def place_vocabulary(self, weight: Tensor) -> None:
        """An embedding or a head, and all that are tied to it."""
        names = [name for name, tensor in self._left.items() if tensor is weight]
        size, hidden = weight.shape
        owner = names[0].removesuffix(".weight")
        vocabulary = Vocabulary(self._weights, owner, self._part, size, hidden)
        for name in (each.removesuffix(".weight") for each in names):
            module = self._module.get_submodule(name)
            product = placement.vocabulary_product(self._weights, name, module, vocabulary)
            linear.replace_product(module, product)
            self._take(name, module)

    def _place_mlp(self, name: str, module: Any) -> None:
        width, hidden = module.wi_0.weight.shape
        mlp = Mlp(self._weights, name, self._part, hidden, width, False, _T5_MLP)
        module.forward = as_module(mlp, self._weights.ops)
        for child in _T5_MLP.gate, _T5_MLP.up, _T5_MLP.down:
            self._take(f"{name}.{child}", getattr(module, child))

    def _place_linear(self, name: str, module: Any) -> None:
        outputs, inputs = shape = module.weight.shape
        has_bias = module.bias is not None
        rows = range(outputs)
        columns = None
        if cache := self._cache:
            channels = scaled(cache.held(self._part.rank, self._part.size), cache.head_dim)
            if _OPENS_ATTENTION.search(name):
                rows = channels
            elif _OPENS_MLP.search(name):
                rows = self._part.columns(outputs)
            elif _CLOSES_ATTENTION.search(name):
                columns = channels
            elif _CLOSES_MLP.search(name):
                columns = self._part.columns(inputs)
        else:  # A lone rank's all-reduce does nothing but let other tasks run.
            columns = range(inputs)
        if columns is None:
            opening = ColumnLinear(self._weights, inputs, {name: (outputs, rows)}, has_bias)
            module.forward = partial(_projected, opening)
        else:
            layer = RowLinear(self._weights, name, tuple(shape), columns, has_bias)
            module.forward = partial(_summed, layer)
        self._take(name, module)

    def _take(self, name: str, module: Any) -> None:
        for attribute, tensor in list(module.named_parameters(recurse=False)):
            del self._left[f"{name}.{attribute}"]
            setattr(module, attribute, placement.blank_like(self._weights, tensor))

    def _place_parameter(self, name: str) -> None:
        owner, _, attribute = name.rpartition(".")
        module = self._module.get_submodule(owner)
        form = norms.norm_form(module)
        storage = self._weights.whole(name, *self._left.pop(name).shape)
        setattr(module, attribute, nn.Parameter(storage, requires_grad=False))
        if form and not form.offset:
            module.forward = partial(self._weights.ops.rms_norm, weight=storage, eps=form.eps)


def _is_fused_mlp(config: Any, module: nn.Module) -> bool:
    return hasattr(module, _T5_MLP.gate) and config.dense_act_fn == "gelu_new"


def _convolve(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """With the channels last in memory, since every later layer would keep the result's layout."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return forward(x).movedim(1, -1).contiguous().movedim(-1, 1)


def _projected(layer: ColumnLinear | RowLinear, x: Tensor) -> Tensor:
    return layer(x, running().adapters)


def _summed(layer: RowLinear, x: Tensor) -> Tensor:
    return running().all_reduce(_projected(layer, x))
