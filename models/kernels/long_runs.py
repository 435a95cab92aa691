"""What a device may offer for the long runs of prompts, beyond `Ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from hocket.models.batch import Batch, PromptRun

# Tiles read a context once for every 64 rows, and FlashAttention once for every 128. From here on
# that pays for gathering it, which is a read and a write, even if no two heads share their keys.
LEAST_ROWS = 256


@dataclass(frozen=True)
class Expansion:
    """How a layer makes each head's keys and values from its latents."""

    # Latents [n, dim] and their rows' adapters -> keys and values, both as wide as the queries.
    expand: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
    numbers: int  # that exist meanwhile for each latent, itself included
    scale: float  # of each product of a query and a key
    kv_scales: Tensor | None  # [dim]: the pool holds latents divided by these


@runtime_checkable
class ExpandingOps(Protocol):
    def can_expand(self, *widths: int) -> bool:
        """Whether `attend_expanded` takes heads, and parts of them, of these widths."""

    def store_latents(self, latents: Tensor, batch: Batch, cache: int) -> None:
        """[rows, dim]"""

    def attend_expanded(
        self,
        queries: Tensor,
        expansion: Expansion,
        runs: Sequence[PromptRun],
        batch: Batch,
        cache: int,
    ) -> Tensor:
        """[rows, heads, width] -> the same shape, in which only the rows of `runs` count.

        Their latents are stored already. All layers of a batch have the same `runs`.
        """


def other_rows(runs: Sequence[PromptRun], batch: Batch) -> Tensor:
    """The rows that are in none of these runs, in order."""
    starts = [0, *(run.row + run.count for run in runs)]
    stops = [*(run.row for run in runs), len(batch.positions)]
    rows = torch.arange(stops[-1], device=batch.positions.device)
    return torch.cat([rows[start:stop] for start, stop in zip(starts, stops, strict=True)])
