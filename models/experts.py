"""How the tokens that a router has sent to experts reach those of one shard, and come back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hocket.models.adapters.sites import Site, repeated
from hocket.models.adapters.slices import Slices
from hocket.models.batch import Batch, Collectives
from hocket.models.kernels.experts import ExpertActivation, Pairs
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import SectionedStack, Source, bind_stack

_NO_EXPERT = -1


class Exchange:
    """Brings every attention rank's rows to this shard's experts, and takes their results back.

    All rows go to all ranks, so no size depends on the routing, and no token can be dropped.
    With one attention rank it does nothing.
    """

    def __init__(self, ranks: int, batch: Batch, collectives: Collectives) -> None:
        self._ranks = ranks
        self._batch = batch
        self._collectives = collectives

    async def send(
        self, x: Tensor, chosen: Tensor, shares: Tensor, adapters: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """[rows, hidden], [rows, chosen] twice and [rows] -> the same for all ranks' rows."""
        if adapters is not None:
            adapters = repeated(adapters, len(x))
        if self._ranks == 1:
            return x, chosen, shares, adapters
        batch = self._batch
        if len(x) == len(batch):  # Padding rows are alike, and would crowd a few experts.
            padding = batch.slots == batch.padding_slot
            chosen = chosen.masked_fill(padding.unsqueeze(1), _NO_EXPERT)
        parts = [x, chosen, shares] if adapters is None else [x, chosen, shares, adapters]
        as_bytes = [part.contiguous().view(-1).view(torch.uint8).view(len(x), -1) for part in parts]
        rank_rows = self._rank_rows(len(x), len(batch))
        gathered = await self._collectives.gather_rows(torch.cat(as_bytes, 1), rank_rows)
        columns = gathered.split([part.shape[1] for part in as_bytes], 1)
        x, chosen, shares, *places = (
            each.contiguous().view(part.dtype) for each, part in zip(columns, parts, strict=True)
        )
        return x, chosen, shares, places[0].flatten() if places else None

    async def collect(self, mixed: Tensor) -> Tensor:
        """What our experts gave all ranks' rows -> what all ranks' experts gave our rows."""
        if self._ranks == 1:
            return mixed
        rank_rows = self._rank_rows(len(mixed), sum(self._batch_rows()))
        terms = await self._collectives.all_to_all(mixed.contiguous(), rank_rows)
        return terms.view(self._ranks, -1, mixed.shape[1]).sum(0)

    def _batch_rows(self) -> list[int]:
        return list(self._batch.rank_rows or [len(self._batch)] * self._ranks)

    def _rank_rows(self, rows: int, tokens: int) -> list[int]:
        """Where a model gives its experts so many `rows` for so many `tokens`."""
        if rows % tokens:
            raise NotImplementedError("data_parallel_size needs all its rows to reach the experts")
        return [count * rows // tokens for count in self._batch_rows()]


class StackedLinear:
    """A projection of each of a rank's experts."""

    def __init__(
        self,
        weights: Weights,
        sources: Sequence[Source],
        shape: tuple[int, int, int],
        is_gate_up: bool,
        turned: bool = False,
    ) -> None:
        """`shape` is [experts, outputs, inputs] on this rank, and `turned` is as in `Slices`."""
        count, outputs, inputs = shape
        self._ops = weights.ops.experts
        self._stack = bind_stack(weights, sources, *shape)
        slices = Slices(sources, outputs, range(inputs), count, turned)
        self._site = Site(weights, slices, ranks=2 if is_gate_up else 1)

    def __call__(
        self,
        x: Tensor,
        pairs: Pairs,
        bias: Tensor | None = None,
        activation: ExpertActivation | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        """As `ExpertOps.multiply`, which fuses it all unless sections or adapters come between."""
        ops = self._ops
        if isinstance(self._stack, SectionedStack):
            y = self._stack.multiply(x, pairs, bias)
        elif pairs.factors is not None:
            y = ops.multiply(self._stack, x, pairs, bias)
        else:
            return ops.multiply(self._stack, x, pairs, bias, activation, shares)
        if pairs.factors is not None:
            y = self._site.add(y, x, pairs.factors)
        if activation:
            y = ops.activate(y, activation)
        return y if shares is None else ops.combine(y, pairs, shares)
