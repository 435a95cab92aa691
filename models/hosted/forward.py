"""One micro-batch's pass through transformers' code, which knows nothing of `await`.

It runs in a greenlet. At a collective that switches out, and the coroutine around it awaits.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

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

if TYPE_CHECKING:  # It needs Triton.
    from hocket.models.hosted.fusion import Fusion

T = TypeVar("T")
_NOTHING = nullcontext()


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
        fusion: "Fusion | None" = None,
    ) -> None:
        self._fusion = fusion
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

    @property
    def fusion(self) -> "Fusion | None":
        """Only in the model's own code, and not inside `unfused`."""
        return self._fusion if self._fusion and self._fusion.is_noting else None

    async def run(self, work: Callable[[], Tensor]) -> Tensor:
        def main() -> Tensor:
            with answered_by(self), self._fusion or _NOTHING:
                result = work()
            if self._fusion:  # Besides the result, a module may keep a tensor for later steps.
                self._fusion.compute_all()
            return result

        runner = greenlet(main)
        try:
            handed = runner.switch()
            while not runner.dead:
                handed = runner.switch(await handed)
        finally:
            if not runner.dead:
                runner.throw()
        return handed

    def unfused(self, *needed: Tensor | None) -> AbstractContextManager[None]:
        """Around Hocket's own kernels and collectives, which need the values of these tensors."""
        return self._fusion.paused(*needed) if self._fusion else _NOTHING

    def all_reduce(self, x: Tensor) -> Tensor:
        with self.unfused(x):
            return _wait(self._collectives.all_reduce(x.contiguous()))

    def pass_turn(self, x: Tensor) -> None:
        """For a lone rank, whose all-reduce reads nothing. So `x` may stay pending."""
        with self.unfused():
            _wait(self._collectives.all_reduce(x))

    def all_gather(self, x: Tensor) -> Tensor:
        with self.unfused(x):
            return _wait(self._collectives.all_gather(x.contiguous()))

    def attend(self, arguments: AttentionArguments) -> Tensor:
        hook = self._next("attention")
        assert hook.attention is not None
        with self.unfused(arguments.queries, arguments.keys, arguments.values, arguments.sinks):
            mixed = hook.attention(arguments, self.batch)
        whole = widened(mixed, hook.attention.heads, arguments.queries.shape[1])
        return self._summed(hook, whole)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        hook = self._next("convolution")
        convolve = self._ops.recurrences.convolve
        with self.unfused(x, weight, bias):
            mixed = convolve(x, weight, bias, silu, self.batch, hook.index, hook.channels)
            return mixed if hook.channels is None else self._summed(hook, mixed)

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
        with self.unfused(queries, keys, values, log_decay, beta):
            mixed = scan(queries, keys, values, log_decay, beta, self.batch, hook.index)
        return self._summed(hook, widened(mixed, heads, count))

    def experts(self, module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts = self._experts[module]
        exchange = Exchange(experts.attention_ranks, self.batch, self._collectives)
        with self.unfused(x, chosen, shares):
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
