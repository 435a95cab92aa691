"""A mixture of experts. Every shard routes its tokens, and computes the experts that it holds."""

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.experts import Exchange, StackedLinear
from hocket.models.kernels.experts import SWIGLU, Routing
from hocket.models.layers import Mlp, WideLinear
from hocket.models.native.spec import Mixture, ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source


class Router:
    """In fp32, since a rounding here changes the choice of experts."""

    def __init__(self, weights: Weights, name: str, hidden: int, mixture: Mixture) -> None:
        self._ops = weights.ops.experts
        self._routing = Routing(
            mixture.num_experts_per_tok,
            sigmoid=mixture.grouped,
            normalise=mixture.norm_topk_prob,
            scale=mixture.routed_scaling_factor,
            groups=mixture.n_group,
            top_groups=mixture.topk_group,
        )
        count = mixture.num_experts
        self._logits = WideLinear(weights, name, count, hidden)
        self._correction = None
        if mixture.grouped:
            correction = f"{name}.e_score_correction_bias"
            self._correction = weights.whole(correction, count, dtype=torch.float32)
            weights.buffers.add(correction)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares, both [rows, top_k]."""
        if adapters is None:
            weight = self._logits.weight
            return self._ops.route(x, weight, self._routing, correction=self._correction)
        return self._ops.choose(self._logits(x, adapters), self._routing, self._correction)


class Experts:
    """Takes the place of an `Mlp`, and like it gives a partial result."""

    def __init__(self, weights: Weights, name: str, spec: ModelSpec, part: Partition) -> None:
        assert spec.mixture is not None
        self._ops = weights.ops.experts
        self._attention_ranks = part.attention_ranks
        mixture = spec.mixture
        hidden = spec.hidden_size
        width = mixture.moe_intermediate_size
        self._router = Router(weights, f"{name}.gate", hidden, mixture)
        count = mixture.num_experts
        held = part.experts(count)
        self._held = held
        self._count = count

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
        pairs = self._ops.dispatch(chosen, self._held, self._count, places)
        inner = self._gate_up(rows, pairs, activation=SWIGLU)
        mixed = await exchange.collect(self._down(inner, pairs, shares=shares))
        return mixed + self._shared(x, adapters) if self._shared else mixed
