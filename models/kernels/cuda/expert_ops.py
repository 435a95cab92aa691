"""`ExpertOps` for CUDA. The host never reads the routing: every grid follows from the row count.

A few rows take three launches: routing, the first product with its activation, and the second with
the weighted sum. For more, cuBLAS gives the logits, and sorting and the sum have a launch each.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear

from hocket.models.kernels.cuda.cards import rounding
from hocket.models.kernels.cuda.expert_kernels import activate_pairs, combine_pairs, grouped_product
from hocket.models.kernels.cuda.product_tiles import PROGRAMS, Tile, fitting
from hocket.models.kernels.cuda.routing import choose_experts, route_rows, sort_pairs
from hocket.models.kernels.experts import ExpertActivation, Pairs, Routing

_FEW_ROWS = 8
_EXPERTS_PER_PAIR = 4  # With so many, pairs seldom share an expert, and sorting them saves nothing.
_UNEVEN = 1.5  # A tile has room for an expert with so many times the mean of pairs.
_ROUTER_TEAM = 2  # experts of one program, so that a row's logits keep many processors busy
_ROUTER_DEPTH = 2048
_SORT_BLOCK = 2048
_ROW_BLOCK = 1024


class CudaExperts:
    """A pair of no held expert comes out as whatever the memory held."""

    def __init__(self, device: torch.device, batch_invariant: bool) -> None:
        self._device = device
        self._batch_invariant = batch_invariant
        self._rounding = rounding(batch_invariant)
        self._compiled: set[tuple[object, ...]] = set()

    @cached_property
    def _arrivals(self) -> Tensor:
        return torch.zeros(_FEW_ROWS, device=self._device, dtype=torch.int32)

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not self._batch_invariant:  # `route_rows` has another order of sums than a product.
            operands = x.contiguous(), weight.contiguous(), routing, bias, correction
            if 0 < len(x) <= _FEW_ROWS:
                return self._route_rows(*operands)
            kind = routing, weight.shape, weight.dtype, x.dtype, bias is None, correction is None
            if kind not in self._compiled:  # The first step is a warm-up. No later one should wait.
                self._compiled.add(kind)
                self._route_rows(*operands, only_compile=True)
        return self.choose(linear(x.to(weight.dtype), weight, bias), routing, correction)

    def _route_rows(
        self,
        x: Tensor,
        weight: Tensor,
        routing: Routing,
        bias: Tensor | None,
        correction: Tensor | None,
        only_compile: bool = False,
    ) -> tuple[Tensor, Tensor]:
        experts, inputs = weight.shape
        routed = _unfilled_routing(x, routing)
        route_rows.run(
            x,
            weight,
            bias,
            weight.new_empty(len(x), experts),
            self._arrivals,
            correction,
            *routed,
            ROUTING=routing,
            EXPERTS=experts,
            INPUTS=inputs,
            TEAM=_ROUTER_TEAM,
            DEPTH=min(triton.next_power_of_2(inputs), _ROUTER_DEPTH),
            grid=(len(x), triton.cdiv(experts, _ROUTER_TEAM)),
            warmup=only_compile,
        )
        return routed

    def choose(
        self,
        logits: Tensor,
        routing: Routing,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        routed = _unfilled_routing(logits, routing)
        if rows:
            choose_experts[(rows,)](
                logits.contiguous(),
                correction,
                scales,
                *routed,
                ROUTING=routing,
                EXPERTS=experts,
                num_warps=1,
                **self._rounding,
            )
        return routed

    def dispatch(self, chosen: Tensor, held: range, total: int, adapters: Tensor | None) -> Pairs:
        pairs = Pairs(chosen.contiguous(), held, total)
        rows, top_k = chosen.shape
        count = rows * top_k
        are_apart = rows <= 1 or (rows <= _FEW_ROWS and count * _EXPERTS_PER_PAIR <= total)
        if are_apart and adapters is None:
            return pairs
        order = chosen.new_empty(count)
        bounds = chosen.new_empty(len(held) + 1)
        factors = None if adapters is None else chosen.new_empty(count)
        sort_pairs[(len(bounds),)](
            pairs.chosen,
            None if adapters is None else adapters.contiguous(),
            order,
            bounds,
            factors,
            count,
            held.start,
            TOP_K=top_k,
            BLOCK=_SORT_BLOCK,
            num_warps=8,
        )
        return pairs._replace(order=order, bounds=bounds, factors=factors)

    def multiply(
        self,
        stack: "CudaStack",
        x: Tensor,
        pairs: Pairs,
        bias: Tensor | None = None,
        activation: ExpertActivation | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        rows, top_k = pairs.chosen.shape
        out = x.new_empty(rows * top_k, _width(stack.outputs, activation))
        if not stack.count or not out.numel():
            return out if shares is None else out.new_zeros(rows, out.shape[1])
        bias = None if bias is None else bias.contiguous()
        product = _Product(x.contiguous(), out, bias, pairs, activation, self._rounding)
        if shares is not None:
            mixed = out.new_empty(rows, out.shape[1])
            product = product._replace(shares=shares.contiguous(), mixed=mixed)
        stack.multiply(product)
        if shares is None:
            return out
        return mixed if pairs.order is None else self.combine(out, pairs, shares)

    def activate(self, x: Tensor, activation: ExpertActivation) -> Tensor:
        width = _width(x.shape[1], activation)
        out = x.new_empty(len(x), width)
        if out.numel():
            grid = len(x), triton.cdiv(width, _ROW_BLOCK)
            activate_pairs[grid](
                x.contiguous(), out, activation, width, _ROW_BLOCK, **self._rounding
            )
        return out

    def combine(self, results: Tensor, pairs: Pairs, shares: Tensor) -> Tensor:
        rows, top_k = shares.shape
        outputs = results.shape[1]
        out = results.new_empty(rows, outputs)
        if out.numel():
            combine_pairs[(rows, triton.cdiv(outputs, _ROW_BLOCK))](
                results.contiguous(),
                pairs.chosen,
                shares.contiguous(),
                out,
                pairs.held.start,
                COUNT=len(pairs.held),
                OUTPUTS=outputs,
                TOP_K=top_k,
                BLOCK=_ROW_BLOCK,
                **self._rounding,
            )
        return out


class _Product(NamedTuple):
    """Contiguous. `mixed` is filled only if the pairs are not sorted."""

    x: Tensor  # [n, inputs]
    out: Tensor  # [pairs, width]
    bias: Tensor | None
    pairs: Pairs
    activation: ExpertActivation | None
    options: dict[str, int]
    shares: Tensor | None = None
    mixed: Tensor | None = None  # [rows, width]


class CudaStack:
    """Launches `grouped_product`. A subclass holds the weights, and writes them."""

    def __init__(self, shape: Sequence[int], tiles: list[Tile], weights: dict[str, Any]) -> None:
        """`shape` is [count, outputs, inputs], and `weights` are arguments of the kernel."""
        self.count, self.outputs, self._inputs = shape
        self._tiles = tiles
        self._weights = weights
        counters = _FEW_ROWS * triton.cdiv(self.outputs, tiles[0].side)
        self._pair_arrivals = weights["weight"].new_zeros(counters, dtype=torch.int32)
        self._split_arrivals = self._pair_arrivals.new_zeros(PROGRAMS)
        self._compiled: set[tuple[object, ...]] = set()

    def multiply(self, product: _Product) -> None:
        kind = product.activation, product.bias is None, product.shares is None
        if kind not in self._compiled:  # The first step is a warm-up. No later one should wait.
            self._compiled.add(kind)
            self._compile(product)
        mean = len(product.out) / product.pairs.total
        self._launch(fitting(self._tiles, mean * _UNEVEN), product)

    def _compile(self, product: _Product) -> None:
        pairs = product.pairs
        unsorted = product._replace(pairs=pairs._replace(order=None, bounds=None))
        self._launch(self._tiles[0], unsorted, only_compile=True)
        stand_in = pairs.chosen  # Only its dtype counts.
        as_if_sorted = product._replace(pairs=pairs._replace(order=stand_in, bounds=stand_in))
        for tile in self._tiles:
            self._launch(tile, as_if_sorted, only_compile=True)

    def _launch(self, tile: Tile, product: _Product, only_compile: bool = False) -> None:
        pairs = product.pairs
        count = len(product.out)
        is_sorted = pairs.order is not None
        # The host cannot know each expert's pairs, so there are as many tiles as any could need.
        tiles = min(count, count // tile.rows + self.count) if is_sorted else count
        tiles *= triton.cdiv(self.outputs, tile.side)
        splits = tile.splits(tiles, self._inputs)
        grouped_product.run(
            product.x,
            product.out,
            product.bias,
            pairs.chosen,
            pairs.order,
            pairs.bounds,
            shares=None if is_sorted else product.shares,
            mixed=None if is_sorted else product.mixed,
            partials=product.x.new_empty(tile.partial_sums(tiles, splits), dtype=torch.float32),
            fan=count // len(product.x),
            first=pairs.held.start,
            split_arrivals=self._split_arrivals,
            pair_arrivals=self._pair_arrivals,
            COUNT=self.count,
            OUTPUTS=self.outputs,
            INPUTS=self._inputs,
            ACTIVATION=product.activation,
            TOP_K=pairs.chosen.shape[1],
            ROWS=tile.rows,
            SIDE=tile.side,
            DEPTH=tile.depth,
            MAX_SPLITS=tile.max_splits,
            grid=(tiles, 1, splits),
            warmup=only_compile,
            **self._weights,
            **tile.options(),
            **product.options,
        )


def _unfilled_routing(rows: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    shape = len(rows), routing.top_k
    return rows.new_empty(shape, dtype=torch.int64), rows.new_empty(shape, dtype=torch.float32)


def _width(outputs: int, activation: ExpertActivation | None) -> int:
    return outputs // 2 if activation and activation.gated else outputs
