"""What a device does for a mixture of experts: it routes rows, and multiplies them by stacks.

A "pair" is a row and one of its `top_k` experts. Pair i belongs to row `i // top_k`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Routing:
    """How a router's logits become each row's experts, and their shares."""

    top_k: int
    sigmoid: bool = False  # gives the scores; else a softmax over all experts does
    normalise: bool = True  # the chosen scores, to a sum of one
    scale: float = 1.0  # of the shares, last of all
    groups: int = 1  # of neighbouring experts. A group counts as the sum of its best two.
    top_groups: int = 1  # among which the experts are chosen


@dataclass(frozen=True)
class ExpertActivation:
    """gate * sigmoid(linear * gate + cubic * gate**3) * (up + offset), unless it is not `gated`."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # of the gate from above, and of `up` from both sides
    offset: float = 0.0
    interleaved: bool = False  # gates and ups take turns; else the gates are the first half
    gated: bool = True  # if not, it is relu(x) ** 2

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return x.relu().square()
        gate, up = (x[:, ::2], x[:, 1::2]) if self.interleaved else x.chunk(2, 1)
        gate = gate.clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        slope = self.linear + self.cubic * gate.square() if self.cubic else self.linear
        return gate * torch.sigmoid(gate * slope) * (up + self.offset)


SWIGLU = ExpertActivation()
SQUARED_RELU = ExpertActivation(gated=False)


class Pairs(NamedTuple):
    """A step's pairs, for a stack whose experts are the `held` of `total`."""

    chosen: Tensor  # [rows, top_k] in int64, contiguous: each pair's expert, or -1 for none
    held: range
    total: int
    # The stack's expert i takes the pairs `order[bounds[i] : bounds[i + 1]]`. A device may leave
    # few pairs unsorted, with None for both.
    order: Tensor | None = None
    bounds: Tensor | None = None
    factors: Tensor | None = None  # [pairs], in a step with adapters: as `LowRank.add` takes them

    def of(self, experts: range) -> "Pairs":
        """For a stack of some of the held experts, counted from the first of those."""
        bounds = None if self.bounds is None else self.bounds[experts.start : experts.stop + 1]
        return self._replace(held=self.held[experts.start : experts.stop], bounds=bounds)


class ExpertOps(Protocol):
    """What a pair of no held expert comes out as is up to the device. `combine` leaves it out."""

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`choose` by the logits `x @ weight.T + bias`, which have the dtype of `weight`.

        x: [rows, hidden] in any dtype; weight: [experts, hidden]; bias: [experts]
        """

    def choose(
        self,
        logits: Tensor,
        routing: Routing,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """[rows, experts] -> the best experts in int64, and their shares in fp32: [rows, top_k]

        `correction` [experts] is added to the scores for the choice, but not for the shares.
        `scales` [experts] multiply the shares last.
        """

    def dispatch(self, chosen: Tensor, held: range, total: int, adapters: Tensor | None) -> Pairs:
        """Given each row's experts, [rows, top_k], and its adapter's place, [rows]."""

    def multiply(
        self,
        stack: Any,
        x: Tensor,
        pairs: Pairs,
        bias: Tensor | None = None,
        activation: ExpertActivation | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        """[n, inputs] -> [pairs, outputs], where each row of `x` serves `pairs / n` pairs in turn.

        `stack` is from this device's `Ops.stack`, and `bias` is [total, outputs]. An `activation`
        or `shares` give the bits that `activate` or `combine` would make of that result.
        """

    def activate(self, x: Tensor, activation: ExpertActivation) -> Tensor:
        """[pairs, outputs] -> [pairs, outputs / 2], or the same shape if it is not gated"""

    def combine(self, results: Tensor, pairs: Pairs, shares: Tensor) -> Tensor:
        """[pairs, outputs], weighted by [rows, top_k] -> [rows, outputs]"""
