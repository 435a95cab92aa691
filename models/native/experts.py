"""A mixture of experts. Every shard routes its tokens, and computes the experts that it holds."""

import math

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.experts import Dispatch, Exchange, StackedLinear, combine
from hocket.models.layers import Mlp, WideLinear
from hocket.models.native.spec import Mixture, ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source


class Router:
    """In fp32, since a rounding here changes the choice of experts."""

    def __init__(self, weights: Weights, name: str, hidden: int, mixture: Mixture) -> None:
        self._mixture = mixture
        count = mixture.num_experts
        self._logits = WideLinear(weights, name, count, hidden)
        if mixture.grouped:
            self._bias = weights.whole(
                f"{name}.e_score_correction_bias", count, dtype=torch.float32
            )

    def __call__(self, x: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares, both [rows, chosen]."""
        mixture = self._mixture
        logits = self._logits(x, adapters)
        scores = logits.sigmoid() if mixture.grouped else logits.softmax(1)
        candidates = self._in_best_groups(scores) if mixture.grouped else scores
        chosen = candidates.topk(mixture.num_experts_per_tok).indices
        shares = scores.gather(1, chosen)
        if mixture.norm_topk_prob:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        return chosen, shares * mixture.routed_scaling_factor

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """[rows, experts] biased, and -inf outside the best groups. A group counts as its top 2."""
        groups = (scores + self._bias).view(len(scores), self._mixture.n_group, -1)
        totals = groups.topk(2).values.sum(2)
        mask = torch.full_like(totals, -math.inf)
        mask.scatter_(1, totals.topk(self._mixture.topk_group).indices, 0)
        return (groups + mask.unsqueeze(2)).flatten(1)


class Experts:
    """Takes the place of an `Mlp`, and like it gives a partial result."""

    def __init__(self, weights: Weights, name: str, spec: ModelSpec, part: Partition) -> None:
        assert spec.mixture is not None
        self._ops = weights.ops
        self._attention_ranks = part.attention_ranks
        mixture = spec.mixture
        hidden = spec.hidden_size
        width = mixture.moe_intermediate_size
        self._router = Router(weights, f"{name}.gate", hidden, mixture)
        count = mixture.num_experts
        self._dispatch = Dispatch(count, part, weights.ops.device)
        held = self._dispatch.held

        def sources(projection: str, shape: tuple[int, int], first: int = 0) -> list[Source]:
            names = [f"{name}.experts.{each}.{projection}.weight" for each in range(count)]
            for each in names:
                weights.expect(each, shape)
            return [
                Source(names[each], shape, first=first, expert=each - held.start) for each in held
            ]

        gate_up = sources("gate_proj", (width, hidden)) + sources("up_proj", (width, hidden), width)
        down = sources("down_proj", (hidden, width))
        self._gate_up = StackedLinear(weights, gate_up, (len(held), 2 * width, hidden), True)
        self._down = StackedLinear(weights, down, (len(held), hidden, width), False)
        self._shared = None
        if shared := mixture.n_shared_experts * width:
            self._shared = Mlp(weights, f"{name}.shared_experts", part, hidden, shared, bias=False)

    async def __call__(
        self, x: Tensor, adapters: Tensor | None, batch: Batch, collectives: Collectives
    ) -> Tensor:
        """[rows, hidden] -> partial [rows, hidden]"""
        exchange = Exchange(self._attention_ranks, batch, collectives)
        rows, chosen, shares, places = await exchange.send(x, *self._router(x, adapters), adapters)
        pairs = self._dispatch(chosen, places)
        inner = self._ops.gate(self._gate_up(rows, pairs))
        mixed = await exchange.collect(combine(self._down(inner, pairs), shares))
        return mixed + self._shared(x, adapters) if self._shared else mixed
