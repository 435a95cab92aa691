"""What a model's forward is given: one micro-batch, and its way to the other ranks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

AllReduce = Callable[[Tensor], Awaitable[Tensor]]


@dataclass(frozen=True, slots=True)
class Batch:
    """Tokens of many sequences, a row each. Every row is in `singles` or in exactly one tile."""

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]; a row attends to its sequence up to and including this
    slots: Tensor  # [rows]: the sequence's row in `page_table`
    singles: Tensor  # [n]: rows that attend one at a time, as decoding rows do
    tiles: Tensor  # [m, 2]: first row and length of runs of one sequence that attend together
    page_table: Tensor  # [slots, pages]
    kv: Tensor  # from `Ops.kv_pool`
    layers: range = range(0)  # those to run
    hidden: Tensor | None = None  # [rows, hidden]: what enters them, in place of embedded `ids`
    memo: list[Any] = field(default_factory=list)  # what the device's ops derive once
