"""Finds the routers that compute just what `ExpertOps.route` does, and so can give way to it."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import product
from typing import Any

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
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class RouterForm:
    routing: Routing
    results: tuple[str, ...]  # what it returns: "chosen", "shares", and "" for what nothing uses
    in_fp32: bool  # its logits, whatever its weight's dtype


def routers(survey: Survey, ops: Ops) -> dict[str, RouterForm]:
    """By the module's name. Each gives its results to an expert layer, and to nothing else."""
    found = {}
    for experts in survey.trace.experts:
        block = experts.rpartition(".")[0]
        for child, module in survey.module.get_submodule(block).named_children():
            name = f"{block}.{child}"
            results = _results(survey, name, experts)
            if results and _has_the_tensors(module):
                top_k = survey.trace.experts[experts]
                if form := _form(module, survey.trace.calls[name][0].args[0], results, top_k, ops):
                    found[name] = form
    return found


def _results(survey: Survey, name: str, experts: str) -> tuple[str, ...] | None:
    calls = [survey.trace.calls.get(each, []) for each in (name, experts)]
    if any(len(each) != 1 for each in calls):
        return None
    (router,), (mixing,) = calls
    if len(router.args) != 1 or router.kwargs or not isinstance(router.result, tuple):
        return None
    roles = dict(zip(map(id, mixing.args[1:]), ("chosen", "shares"), strict=False))
    results = tuple(roles.get(id(each), "") for each in router.result)
    if name in survey.trace.results_read:
        return None
    return results if {"chosen", "shares"} <= set(results) else None


def _has_the_tensors(module: nn.Module) -> bool:
    tensors = module.state_dict()
    dims = {name: tensor.dim() for name, tensor in tensors.items()}
    known = dims.items() <= {"weight": 2, "bias": 1, _CORRECTION: 1}.items()
    return known and "weight" in dims and not isinstance(module, nn.Linear)


def _form(
    module: Any, like: Tensor, results: tuple[str, ...], top_k: int, ops: Ops
) -> RouterForm | None:
    """Runs the module's own forward on random tensors, with logits of small and large sizes."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(tensor.shape, generator=generator) / 4
        for name, tensor in module.state_dict().items()
    }
    tensors["weight"] *= 4 / module.weight.shape[1] ** 0.5
    if _CORRECTION in tensors:  # Below zero, it shows whether other groups are masked with zeros.
        tensors[_CORRECTION] -= 2
    rows = torch.randn(_SAMPLE_ROWS, like.shape[-1], generator=generator)
    rows *= torch.linspace(0.5, 3, _SAMPLE_ROWS).unsqueeze(1)
    x = rows.view(*[1] * (like.dim() - 2), *rows.shape)
    theirs = _run(module, tensors, x, results)
    if theirs["chosen"].shape != (_SAMPLE_ROWS, top_k) or rows.shape[1] != module.weight.shape[1]:
        return None
    logits = linear(rows, tensors["weight"], tensors.get("bias"))
    expected = _by_expert(logits, theirs["chosen"], theirs["shares"])
    for routing in _likely_routings(module, top_k):
        ours = TorchExperts(ops).choose(logits, routing, tensors.get(_CORRECTION))
        if torch.allclose(_by_expert(logits, *ours), expected, rtol=1e-4, atol=0):
            return RouterForm(routing, results, _widens(module, tensors, x, results))
    return None


def _widens(module: Any, tensors: dict[str, Tensor], x: Tensor, results: tuple[str, ...]) -> bool:
    halves = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    try:
        logits = _run(module, halves, x.bfloat16(), results).get("")
    except RuntimeError:  # It counts on a weight that is kept in fp32.
        return True
    return not isinstance(logits, Tensor) or logits.dtype == torch.float32


def _run(
    module: Any, tensors: dict[str, Tensor], x: Tensor, results: tuple[str, ...]
) -> dict[str, Tensor]:
    trial = copy(module)
    trial.__dict__.update(tensors)
    return dict(zip(results, type(module).forward(trial, x), strict=True))


def _by_expert(logits: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """[rows, experts], since the order of a row's experts does not matter."""
    return torch.zeros_like(logits).scatter_(1, chosen.long(), shares.float())


def _likely_routings(module: Any, top_k: int) -> Iterator[Routing]:
    scale = float(getattr(module, "routed_scaling_factor", None) or 1)
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    top_groups = getattr(module, "topk_group", None) or 1
    if len(module.weight) % groups or len(module.weight) < 2 * groups or top_groups >= groups:
        groups = top_groups = 1
    for sigmoid, normalise in product((False, True), repeat=2):
        yield Routing(top_k, sigmoid, normalise, scale, groups, top_groups)


class Router:
    """In place of a module's forward. The tensors stay the module's own."""

    def __init__(self, weights: Weights, name: str, module: Any, form: RouterForm) -> None:
        self._ops = weights.ops
        self._module = module
        self._form = form
        self._site = whole_site(weights, f"{name}.weight", tuple(module.weight.shape))

    def __call__(self, x: Tensor) -> tuple[Tensor | None, ...]:
        calls = running()
        with calls.unfused(x):
            chosen, shares = self._route(x.reshape(-1, x.shape[-1]), calls.adapters)
        return tuple({"chosen": chosen, "shares": shares}.get(role) for role in self._form.results)

    def _route(self, x: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self._module.weight
        bias = getattr(self._module, "bias", None)
        correction = getattr(self._module, _CORRECTION, None)
        if adapters is None:
            return self._ops.experts.route(x, weight, self._form.routing, bias, correction)
        logits = linear(x.to(weight.dtype), weight, bias)
        logits = self._site.add(logits, in_dtype(x, self._ops.dtype), adapters)
        return self._ops.experts.choose(logits, self._form.routing, correction)
