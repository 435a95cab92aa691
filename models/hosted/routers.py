"""Finds the routers that choose just as `ExpertOps` does, and so can give way to it.

One that multiplies by a `weight` of its own gives way whole. One that has a linear layer for that
keeps its code up to the logits.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hocket.models.adapters.sites import whole_site
from hocket.models.hosted.calls import running
from hocket.models.hosted.linear import in_dtype
from hocket.models.hosted.survey import Survey
from hocket.models.kernels.experts import Routing
from hocket.models.kernels.ops import Ops
from hocket.models.kernels.torch_experts import TorchExperts
from hocket.models.weights.bindings import Weights

_CORRECTION = "e_score_correction_bias"
_SCALES = "per_expert_scale"  # of the shares
_OWN_TENSORS = {"weight": 2, "bias": 1, _CORRECTION: 1}  # with their counts of dimensions
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class RouterForm:
    routing: Routing
    results: tuple[str, ...]  # what it returns: "chosen", "shares", and "" for what nothing uses
    layer: str | None  # the child that gives its logits, if it has one
    in_fp32: bool = False  # it widens its own weight


def routers(survey: Survey, ops: Ops) -> dict[str, RouterForm]:
    """By the module's name. Each gives its results to an expert layer, and to nothing else."""
    found = {}
    for experts, top_k in survey.trace.experts.items():
        block = experts.rpartition(".")[0]
        for child, module in survey.module.get_submodule(block).named_children():
            name = f"{block}.{child}"
            results = _results(survey, name, experts)
            layer = _only_layer(survey, name)
            if results and (layer or _has_only_its_own_tensors(module)):
                like = survey.trace.calls[name][0].args[0]
                if form := _proven(module, like, RouterForm(Routing(top_k), results, layer), ops):
                    found[name] = form
    return found


def _results(survey: Survey, name: str, experts: str) -> tuple[str, ...] | None:
    calls = [survey.trace.calls.get(each, []) for each in (name, experts)]
    if any(len(each) != 1 for each in calls) or name in survey.trace.results_read:
        return None
    (router,), (mixing,) = calls
    if len(router.args) != 1 or router.kwargs or not isinstance(router.result, tuple):
        return None
    roles = dict(zip(map(id, mixing.args[1:]), ("chosen", "shares"), strict=False))
    results = tuple(roles.get(id(each), "") for each in router.result)
    return results if {"chosen", "shares"} <= set(results) else None


def _only_layer(survey: Survey, name: str) -> str | None:
    children = survey.module.get_submodule(name).named_children()
    layers = [child for child, module in children if isinstance(module, nn.Linear)]
    calls = [len(survey.trace.calls.get(f"{name}.{child}", [])) for child in layers]
    return layers[0] if calls == [1] else None


def _has_only_its_own_tensors(module: nn.Module) -> bool:
    dims = {name: tensor.dim() for name, tensor in module.state_dict().items()}
    known = dims.items() <= _OWN_TENSORS.items()
    return known and "weight" in dims and not isinstance(module, nn.Linear)


def _proven(module: Any, like: Tensor, form: RouterForm, ops: Ops) -> RouterForm | None:
    """Runs the module's own forward on random tensors, with logits of small and large sizes."""
    generator = torch.Generator().manual_seed(0)
    stand_ins: dict[str, Any] = {
        name: torch.randn(tensor.shape, generator=generator) / 4
        for name, tensor in module.state_dict().items()
        if "." not in name and tensor.is_floating_point()
    }
    if _CORRECTION in stand_ins:  # Below zero, it shows whether other groups are masked by zeros.
        stand_ins[_CORRECTION] -= 2
    count, width = (getattr(module, form.layer) if form.layer else module).weight.shape
    by_expert = (stand_ins[name].shape for name in (_CORRECTION, _SCALES) if name in stand_ins)
    if like.shape[-1] != width or any(shape != (count,) for shape in by_expert):
        return None
    rows = torch.randn(_SAMPLE_ROWS, width, generator=generator)
    rows *= torch.linspace(0.5, 3, _SAMPLE_ROWS).unsqueeze(1)
    if form.layer:
        logits = 2 * torch.randn(_SAMPLE_ROWS, count, generator=generator)
        stand_ins[form.layer] = _with_forward(
            getattr(module, form.layer), lambda x: logits.view(*x.shape[:-1], count).clone()
        )
    else:
        stand_ins["weight"] *= 4 / width**0.5
        logits = linear(rows, stand_ins["weight"], stand_ins.get("bias"))
    x = rows.view(*[1] * (like.dim() - 2), *rows.shape)
    try:
        theirs = _run(module, stand_ins, x, form)
    except Exception:  # A model's own code raises every kind, and then keeps its place.
        return None
    if theirs["chosen"].shape != (_SAMPLE_ROWS, form.routing.top_k):
        return None
    expected = _by_expert(logits, theirs["chosen"], theirs["shares"])
    for routing in _likely_routings(module, count, form.routing.top_k):
        ours = TorchExperts(ops).choose(
            logits, routing, *map(stand_ins.get, (_CORRECTION, _SCALES))
        )
        if torch.allclose(_by_expert(logits, *ours), expected, rtol=1e-4, atol=0):
            in_fp32 = not form.layer and _widens(module, stand_ins, x, form)
            return replace(form, routing=routing, in_fp32=in_fp32)
    return None


def _widens(module: Any, tensors: dict[str, Tensor], x: Tensor, form: RouterForm) -> bool:
    halves = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    try:
        logits = _run(module, halves, x.bfloat16(), form).get("")
    except RuntimeError:  # It counts on a weight that is kept in fp32.
        return True
    return not isinstance(logits, Tensor) or logits.dtype == torch.float32


def _run(module: Any, stand_ins: dict[str, Any], x: Tensor, form: RouterForm) -> dict[str, Tensor]:
    trial = copy(module)
    for name, child in module.named_children():  # without the survey's record
        trial.__dict__[name] = _with_forward(child, partial(type(child).forward, child))
    trial.__dict__.update(stand_ins)
    return dict(zip(form.results, type(module).forward(trial, x), strict=True))


def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    changed = copy(module)
    changed.forward = forward
    return changed


def _by_expert(logits: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """[rows, experts], since the order of a row's experts does not matter."""
    return torch.zeros_like(logits).scatter_(1, chosen.long(), shares.float())


def _likely_routings(module: Any, count: int, top_k: int) -> Iterator[Routing]:
    scale = float(getattr(module, "routed_scaling_factor", None) or 1)
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    top_groups = getattr(module, "topk_group", None) or 1
    if count % groups or count < 2 * groups or top_groups >= groups:
        groups = top_groups = 1
    for sigmoid, normalise in product((False, True), repeat=2):
        yield Routing(top_k, sigmoid, normalise, scale, groups, top_groups)


class _Reached(BaseException):
    """Ends a router's own forward at its logits."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits


def _stop_after(forward: Callable[[Tensor], Tensor], x: Tensor) -> NoReturn:
    raise _Reached(forward(x))


class Router:
    """In place of the forward of a module whose tensors have their places. They stay its own."""

    def __init__(self, weights: Weights, name: str, module: Any, form: RouterForm) -> None:
        self._ops = weights.ops
        self._module = module
        self._own_forward = module.forward
        self._form = form
        if form.layer:
            layer = getattr(module, form.layer)
            layer.forward = partial(_stop_after, layer.forward)
        else:
            self._site = whole_site(weights, f"{name}.weight", tuple(module.weight.shape))

    def __call__(self, x: Tensor) -> tuple[Tensor | None, ...]:
        chosen, shares = self._after_layer(x) if self._form.layer else self._whole(x)
        return tuple({"chosen": chosen, "shares": shares}.get(role) for role in self._form.results)

    def _after_layer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        try:
            self._own_forward(x)
        except _Reached as reached:
            return self._choose(reached.logits.flatten(0, -2))
        raise AssertionError("the router passed its layer by")

    def _whole(self, x: Tensor) -> tuple[Tensor, Tensor]:
        calls = running()
        weight = self._module.weight
        bias = getattr(self._module, "bias", None)
        with calls.unfused(x):
            x = x.flatten(0, -2)
            if calls.adapters is None:
                correction = getattr(self._module, _CORRECTION, None)
                return self._ops.experts.route(x, weight, self._form.routing, bias, correction)
            logits = linear(x.to(weight.dtype), weight, bias)
            inputs = in_dtype(x, self._ops.dtype)
            return self._choose(self._site.add(logits, inputs, calls.adapters))

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        correction = getattr(self._module, _CORRECTION, None)
        scales = getattr(self._module, _SCALES, None)
        with running().unfused(logits):
            return self._ops.experts.choose(logits, self._form.routing, correction, scales)
