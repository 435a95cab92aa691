"""Gives each of a module's stored tensors its place on one rank, and binds it there.

Matrices, experts, norms and MLPs go to Hocket's layers. The rest stay parameters of the module.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hocket.models.hosted import linear, norms
from hocket.models.hosted.adapted import hook_router, takes_the_tokens
from hocket.models.hosted.calls import running
from hocket.models.hosted.dataflow import BEFORE_LAYERS
from hocket.models.hosted.experts import Experts, stacked_names
from hocket.models.hosted.mlps import as_module, gated_mlps
from hocket.models.hosted.routers import Router, routers
from hocket.models.hosted.structure import Structure
from hocket.models.hosted.survey import stored_tensors
from hocket.models.layers import Embedding, Head, Mlp, MlpForm, Vocabulary
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights

# Some types make these fp32 in their constructors, and list them nowhere.
_DECLARED_IN_FP32 = (r"\.expert_bias$", r"\.A_log$")


class Placement:
    def __init__(
        self,
        weights: Weights,
        module: Any,
        structure: Structure,
        shares: dict[str, linear.Share],
        part: Partition,
        headless: bool,
    ) -> None:
        self.experts: dict[nn.Module, Experts] = {}
        self.mlps = gated_mlps(structure.survey)
        self._routers = routers(structure.survey, weights.ops)
        self._weights = weights
        self._module = module
        self._structure = structure
        self._shares = dict(shares)  # those that are still to be given to a layer
        self._part = part
        self._fp32 = _kept_in_fp32(module, weights.ops.dtype)
        # Each tensor's owners and attributes: a tied one has several.
        self._places: dict[Tensor, list[tuple[str, str]]] = {}
        for owner, attribute, tensor in stored_tensors(module):
            if structure.is_tower(owner):  # The model's code may take its device from one.
                setattr(module.get_submodule(owner), attribute, blank_like(weights, tensor))
            elif not (headless and structure.is_head(owner)):
                self._places.setdefault(tensor, []).append((owner, attribute))
        self._place_experts()
        self._place_mlps()
        for tensor, places in self._places.items():
            self._place(tensor, places)
        self._place_routers()
        # Left whole, such a layer would read columns that this rank has not computed.
        assert all(share.inputs is None for share in self._shares.values()), self._shares
        move_buffers(module, weights.ops.device)

    def _holds(self, name: str) -> bool:
        layers = self._structure.layers_of(name)
        if BEFORE_LAYERS in layers and self._structure.layers_read_embeddings:
            return True
        return any(max(layer, 0) in self._part.layers for layer in layers)

    def _place_experts(self) -> None:
        for name in self._structure.trace.experts:
            module = self._module.get_submodule(name)
            weights = self._weights.only_if(self._holds(name))
            self.experts[module] = Experts(weights, name, module, self._part)
            for attribute in stacked_names(module):
                del self._places[getattr(module, attribute)]

    def _place_mlps(self) -> None:
        for name, form in self.mlps.items():
            module = self._module.get_submodule(name)
            if not self._may_fuse(name, module, form):
                continue
            up = getattr(module, form.up)
            width, hidden = up.weight.shape
            weights = self._weights.only_if(self._holds(name))
            with weights.adaptable_if(takes_the_tokens(self._structure.trace, name)):
                mlp = Mlp(weights, name, self._part, hidden, width, up.bias is not None, form)
            module.forward = as_module(mlp, self._weights.ops)
            self._shares.pop(f"{name}.{form.down}", None)
            for tensor in module.parameters():
                del self._places[tensor]

    def _place_routers(self) -> None:
        for name, form in self._routers.items():
            if self._holds(name):
                module = self._module.get_submodule(name)
                module.forward = Router(self._weights, name, module, form)

    def _may_fuse(self, name: str, mlp: Any, form: MlpForm) -> bool:
        if any(len(self._places[tensor]) > 1 for tensor in mlp.parameters()):  # It is tied.
            return False
        opening = (self._shares.get(f"{name}.{each}") for each in (form.gate, form.up))
        if any(share and share.inputs is not None for share in opening):  # Its input is divided.
            return False
        parts = map(self._part.for_rank, range(self._part.size))
        return all(part.columns(getattr(mlp, form.up).out_features) for part in parts)

    def _place(self, tensor: Tensor, places: list[tuple[str, str]]) -> None:
        names = [owner for owner, _ in places]
        modules = [self._module.get_submodule(name) for name in names]
        trace = self._structure.trace
        hooked = all(
            attribute == "weight" and linear.is_matrix(module) and name not in trace.weights_read
            for (name, attribute), module in zip(places, modules, strict=True)
        ) and any(trace.calls.get(name) for name in names)
        if hooked and self._is_vocabulary(names, modules):
            self._place_vocabulary(names, modules)
        elif hooked and len(modules) == 1 and not isinstance(modules[0], nn.Embedding):
            weights = self._weights.only_if(self._holds(names[0]))
            share = self._shares.pop(names[0], linear.Share())
            with weights.adaptable_if(takes_the_tokens(trace, names[0])):
                product = linear.Linear(weights, names[0], modules[0], share)
            self._replace(names[0], product, linear.sides(modules[0])[0])
        else:
            self._place_parameter(tensor, places)

    def _is_vocabulary(self, names: list[str], modules: list[Any]) -> bool:
        return len(modules[0].weight) == self._structure.vocab_size and all(
            isinstance(module, nn.Embedding)
            or (isinstance(module, nn.Linear) and self._structure.is_head(name))
            for name, module in zip(names, modules, strict=True)
        )

    def _place_vocabulary(self, names: list[str], modules: list[Any]) -> None:
        size, hidden = modules[0].weight.shape
        weights = self._weights.only_if(any(map(self._holds, names)))
        vocabulary = Vocabulary(weights, names[0], self._part, size, hidden)
        for name, module in zip(names, modules, strict=True):
            with weights.adaptable_if(takes_the_tokens(self._structure.trace, name)):
                product = vocabulary_product(weights, name, module, vocabulary)
            self._replace(name, product, hidden if isinstance(module, nn.Embedding) else size)

    def _replace(self, name: str, product: Callable[[Tensor], Tensor], outputs: int) -> None:
        """A later stage runs the code before the layers too, but only for what positions give."""
        module = self._module.get_submodule(name)
        module.weight = blank_like(self._weights, module.weight)
        if not self._holds(name):
            product = partial(_blank, module.weight, outputs, isinstance(module, nn.Embedding))
        linear.replace_product(module, product)

    def _place_parameter(self, tensor: Tensor, places: list[tuple[str, str]]) -> None:
        name = ".".join(places[0]).removeprefix(".")
        shape = tuple(tensor.shape)
        held = any(self._holds(owner) for owner, _ in places)
        runs = any(BEFORE_LAYERS in self._structure.layers_of(owner) for owner, _ in places)
        dtype = None if tensor.is_floating_point() else tensor.dtype
        router = self._routers.get(places[0][0])
        if dtype is None and (self._fp32.search(name) or (router and router.in_fp32)):
            dtype = torch.float32
        storage = self._weights.zeros(*(shape if held or runs else ()), dtype=dtype)
        writes: list[Callable[[Tensor], object]] = [storage.copy_]
        for owner, attribute in places:
            module = self._module.get_submodule(owner)
            if held and (form := self._norm_form(owner, module)):
                norm = norms.Norm(self._weights.ops, form, shape[0])
                module.forward = norm
                writes.append(norm.write)
            setattr(module, attribute, nn.Parameter(storage.expand(shape), requires_grad=False))
        self._weights.only_if(held).bind(name, shape, partial(_write_all, writes))
        if held and not router and len(shape) == 2 and places == [(owner, "weight")]:
            hook_router(self._weights, self._structure.survey, owner, module)

    def _norm_form(self, name: str, module: nn.Module) -> norms.NormForm | None:
        calls = self._structure.trace.calls.get(name)
        if calls and all(len(call.args) == 1 and not call.kwargs for call in calls):
            return norms.norm_form(module)
        return None


def blank_like(weights: Weights, tensor: Tensor) -> nn.Parameter:
    """In place of a weight that is held elsewhere, which code may ask for its dtype or its device.

    Should that code read the values, NaN fails the request where zeros would not.
    """
    blank = weights.zeros().fill_(torch.nan)
    return nn.Parameter(blank.expand(tensor.shape), requires_grad=False)


def move_buffers(module: Any, device: torch.device) -> None:
    """Those that no checkpoint stores."""
    for name, buffer in list(module.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.to(device))


def _kept_in_fp32(module: Any, dtype: torch.dtype) -> re.Pattern[str]:
    """The names that transformers keeps in fp32 beside weights of `dtype`."""
    patterns = {*_DECLARED_IN_FP32, *(module._keep_in_fp32_modules_strict or ())}
    if dtype == torch.float16:
        patterns |= set(module._keep_in_fp32_modules or ())
    return re.compile("|".join(patterns))


def _write_all(writes: list[Callable[[Tensor], object]], tensor: Tensor) -> None:
    for write in writes:
        write(tensor)


def _blank(like: Tensor, outputs: int, looks_up: bool, x: Tensor) -> Tensor:
    return like.new_zeros(*(x.shape if looks_up else x.shape[:-1]), outputs)


def vocabulary_product(
    weights: Weights, name: str, module: Any, vocabulary: Vocabulary
) -> Callable[[Tensor], Tensor]:
    """In place of that of an embedding or a head."""
    if isinstance(module, nn.Embedding):
        return partial(_embed, Embedding(weights, name, vocabulary))
    return partial(_logits, Head(weights, name, vocabulary), module)


def _embed(embedding: Embedding, ids: Tensor) -> Tensor:
    calls = running()
    with calls.unfused():
        return calls.all_reduce(embedding(ids.flatten(), calls.adapters)).view(*ids.shape, -1)


def _logits(product: Head, head: nn.Linear, x: Tensor) -> Tensor:
    calls = running()
    rows = x.reshape(-1, x.shape[-1]).to(head.weight.dtype).contiguous()
    logits = calls.all_gather(product(rows, calls.adapters))[:, : head.out_features]
    if head.bias is not None:
        logits = logits + head.bias
    return logits.view(*x.shape[:-1], -1)
