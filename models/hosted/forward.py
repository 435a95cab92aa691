"""One micro-batch's pass through transformers' code, which knows nothing of `await`.

It runs in a greenlet. At a collective that switches out, and the coroutine around it awaits.
"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hocket.models.batch import Batch, Collectives
from hocket.models.caches import scaled
from hocket.models.experts import Exchange
from hocket.models.hosted.attention import PagedAttention
from hocket.models.hosted.calls import AttentionArguments, answered_by
from hocket.models.hosted.experts import Experts
from hocket.models.hosted.linear import widened
from hocket.models.kernels.ops import Ops

T = TypeVar("T")


@dataclass(frozen=True)
class Hook:
    """One call of a hook, as this rank answers it."""

    kind: str
    layer: int
    index: int  # of its cache
    summed: bool  # every rank needs the whole result
    groups: range  # the cache's heads that this rank holds
    attention: PagedAttention | None = None
    channels: Tensor | None = None  # of a convolution with several heads


class HostedForward:
    """Answers the hooks, which it tells apart by their order."""

    def __init__(
        self,
        ops: Ops,
        hooks: Iterator[Hook],
        experts: dict[nn.Module, Experts],
        batch: Any,
        collectives: Collectives,
    ) -> None:
        self.batch: Batch = batch
        self.adapters: Tensor | None = None if batch is None else batch.adapters
        self._ops = ops
        self._hooks = hooks
        self._experts = experts
        self._collectives = collectives
        self.trunk_result: Any = None  # given when only the head is to run

    @property
    def positions(self) -> Tensor:
        return self.batch.rope_positions

    async def run(self, work: Callable[[], Tensor]) -> Tensor:
        def main() -> Tensor:
            with answered_by(self):
                return work()

        runner = greenlet(main)
        try:
            handed = runner.switch()
            while not runner.dead:
                handed = runner.switch(await handed)
        finally:
            if not runner.dead:
                runner.throw()
        return handed

    def all_reduce(self, x: Tensor) -> Tensor:
        return _wait(self._collectives.all_reduce(x.contiguous()))

    def all_gather(self, x: Tensor) -> Tensor:
        return _wait(self._collectives.all_gather(x.contiguous()))

    def attend(self, arguments: AttentionArguments) -> Tensor:
        hook = self._next("attention")
        assert hook.attention is not None
        mixed = hook.attention(arguments, self.batch)
        whole = widened(mixed, hook.attention.heads, arguments.queries.shape[1])
        return self._summed(hook, whole)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        hook = self._next("convolution")
        convolve = self._ops.recurrences.convolve
        if (ours := hook.channels) is None:
            return convolve(x, weight, bias, silu, self.batch, hook.index)
        bias = None if bias is None else bias[ours]
        mixed = convolve(x.index_select(1, ours), weight[ours], bias, silu, self.batch, hook.index)
        return self._summed(hook, mixed.new_zeros(x.shape).index_copy_(1, ours, mixed))

    def scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        hook = self._next("scan")
        count = values.shape[1]
        heads = scaled(hook.groups, count // keys.shape[1])
        if len(heads) < count:
            queries = _sliced(queries, hook.groups)
            keys = _sliced(keys, hook.groups)
            values = _sliced(values, heads)
            log_decay = _sliced(log_decay, heads)
            beta = None if beta is None else _sliced(beta, heads)
        scan = self._ops.recurrences.scan
        mixed = scan(queries, keys, values, log_decay, beta, self.batch, hook.index)
        return self._summed(hook, widened(mixed, heads, count))

    def experts(self, module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts = self._experts[module]
        exchange = Exchange(experts.attention_ranks, self.batch, self._collectives)
        mixed = experts(*_wait(exchange.send(x, chosen, shares, self.adapters)))
        return self.all_reduce(_wait(exchange.collect(mixed)))

    def _next(self, kind: str) -> Hook:
        hook = next(self._hooks, None)
        if hook is None or hook.kind != kind:
            raise NotImplementedError("the order of its layers' calls depends on its input")
        return hook

    def _summed(self, hook: Hook, x: Tensor) -> Tensor:
        return self.all_reduce(x) if hook.summed else x


async def hosted(
    ops: Ops,
    batch: Batch | None,
    collectives: Collectives,
    work: Callable[[], Tensor],
    adapters: Tensor | None = None,
) -> Tensor:
    """Runs code whose layers need only their forward's collectives, and its batch or `adapters`."""
    forward = HostedForward(ops, iter(()), {}, batch, collectives)
    if batch is None:
        forward.adapters = adapters
    return await forward.run(work)


def _sliced(x: Tensor, heads: range) -> Tensor:
    return x[:, heads.start : heads.stop]


def _wait(work: Awaitable[T]) -> T:
    return getcurrent().parent.switch(work)
