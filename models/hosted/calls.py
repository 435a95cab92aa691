"""How a hook in transformers' code finds the forward that it is part of.

That code passes no `Batch` to its layers, so the forward is a context variable. Each micro-batch
runs in a greenlet, which has a context of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class AttentionArguments:
    queries: Tensor  # [rows, heads, dim]
    keys: Tensor  # [rows, kv_heads, dim]
    values: Tensor  # [rows, kv_heads, value_dim]
    scale: float
    soft_cap: float
    sinks: Tensor | None  # [heads]
    mask: Any  # what the mask hook made, or None


class Calls(Protocol):
    """Every tensor has the model's full width, whichever part of it this rank computes."""

    @property
    def positions(self) -> Tensor:
        """[rows]"""

    def attend(self, arguments: AttentionArguments) -> Tensor:
        """[rows, heads, value_dim]"""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """As `Recurrences.convolve`."""

    def scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        """As `Recurrences.scan`."""

    def experts(self, module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """[rows, hidden], with each row's experts and their shares as [rows, chosen]."""


_current: ContextVar[Calls | None] = ContextVar("hosted_calls", default=None)


def current() -> Calls | None:
    """None where transformers runs for someone else."""
    return _current.get()


def running() -> Any:
    """The calls of a forward that is known to be Hocket's."""
    return _current.get()


@contextmanager
def answered_by(calls: Calls) -> Iterator[None]:
    token = _current.set(calls)
    try:
        yield
    finally:
        _current.reset(token)
