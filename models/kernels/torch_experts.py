"""`ExpertOps` for the CPU, where a call costs little: torch's operations around its stacks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from hocket.models.kernels.experts import ExpertActivation, Pairs, Routing
from hocket.models.kernels.ops import Activation, Ops


class TorchExperts:
    """A pair of no held expert comes out as zeros."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self.choose(linear(x.to(weight.dtype), weight, bias), routing, correction)

    def choose(
        self,
        logits: Tensor,
        routing: Routing,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
        candidates = scores if correction is None else scores + correction
        if routing.top_groups < routing.groups:
            candidates = _in_best_groups(candidates, routing)
        chosen = candidates.topk(routing.top_k).indices
        shares = scores.gather(1, chosen)
        if routing.normalise:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        if routing.scale != 1:
            shares *= routing.scale
        return chosen, shares if scales is None else shares * scales[chosen]

    def dispatch(self, chosen: Tensor, held: range, total: int, adapters: Tensor | None) -> Pairs:
        chosen = chosen.contiguous()
        experts, order = chosen.flatten().sort()
        edges = torch.from_numpy(np.arange(held.start, held.stop + 1))  # so no graph replays it
        factors = None
        if adapters is not None:
            places = adapters.unsqueeze(1)
            ours = _is_held(chosen, held) & (places >= 0)
            factors = torch.where(ours, places * len(held) + chosen - held.start, -1).flatten()
        return Pairs(chosen, held, total, order, torch.searchsorted(experts, edges), factors)

    def multiply(
        self,
        stack: Any,
        x: Tensor,
        pairs: Pairs,
        bias: Tensor | None = None,
        activation: ExpertActivation | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        y: Tensor = stack.multiply(x, pairs.order, pairs.bounds)
        if bias is not None:
            y = y + bias[pairs.chosen.view(-1)]
            if len(pairs.held) < pairs.total:
                y *= _is_held(pairs.chosen.view(-1, 1), pairs.held)
        if activation:
            y = self.activate(y, activation)
        return y if shares is None else self.combine(y, pairs, shares)

    def activate(self, x: Tensor, activation: ExpertActivation) -> Tensor:
        if activation == ExpertActivation(activation.linear, activation.cubic):
            return self._ops.gate(x, Activation(activation.linear, activation.cubic))
        return activation(x)

    def combine(self, results: Tensor, pairs: Pairs, shares: Tensor) -> Tensor:
        by_row = results.reshape(*shares.shape, results.shape[1])
        return (shares.to(results.dtype).unsqueeze(1) @ by_row).squeeze(1)


def _in_best_groups(candidates: Tensor, routing: Routing) -> Tensor:
    """[rows, experts], with -inf outside the best groups."""
    groups = candidates.unflatten(1, (routing.groups, -1))
    totals = groups.topk(2).values.sum(2)
    mask = torch.full_like(totals, -math.inf)
    mask.scatter_(1, totals.topk(routing.top_groups).indices, 0)
    return (groups + mask.unsqueeze(2)).flatten(1)


def _is_held(chosen: Tensor, held: range) -> Tensor:
    return (chosen >= held.start) & (chosen < held.stop)
