"""Logprobs of tokens and of their best alternatives: found on the device, read on the host."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hocket.models.kernels.ops import Ops
from hocket.runtime.messages import Logprob

_CPU_LOGITS = 4 << 20  # at one time: a copy of more would be given fresh pages, which is slow


@dataclass(frozen=True)
class Ranking:
    ids: Tensor  # [rows, 1 + alternatives]: the token itself, then the likeliest
    values: Tensor
    wanted: dict[int, int]  # for each of these rows, its number in the step and its alternatives
    ranks: Tensor | None = None  # [rows], of a prompt's tokens

    @property
    def tensors(self) -> list[Tensor]:
        return [self.ids, self.values] + ([] if self.ranks is None else [self.ranks])

    def on_host(self, copies: Iterator[Tensor]) -> "Ranking":
        """Takes the copies of its `tensors`."""
        ids = next(copies)
        values = next(copies)
        return Ranking(ids, values, self.wanted, None if self.ranks is None else next(copies))

    def entries(self) -> dict[int, Logprob]:
        """By row. The tensors must be on the host."""
        entries = {}
        rows = zip(self.ids.tolist(), self.values.tolist(), self.wanted.items(), strict=True)
        for ids, values, (row, wanted) in rows:
            best = zip(ids[1 : wanted + 1], values[1:], strict=False)
            top = {token: value for token, value in best if value > -math.inf}
            entries[row] = Logprob(ids[0], values[0], top)
        if self.ranks is not None:
            for entry, place in zip(entries.values(), self.ranks.tolist(), strict=True):
                entry.rank = place
        return entries


def blocks_of(ops: Ops, logits: Tensor) -> list[slice]:
    """The rows whose logprobs may exist at one time."""
    rows, vocab = logits.shape
    size = max(1, _CPU_LOGITS // vocab) if ops.host_reads_are_free else rows
    return [slice(first, first + size) for first in range(0, rows, size)]


def rank(ops: Ops, logprobs: Tensor, tokens: Tensor, wanted: dict[int, int]) -> Ranking:
    """logprobs: [rows, vocab]; tokens: [rows]"""
    ids = tokens.unsqueeze(1)
    if count := min(max(wanted.values()), logprobs.shape[1]):
        ids = torch.cat([ids, ops.likeliest(logprobs, count)], dim=1)
    return Ranking(ids, logprobs.gather(1, ids), wanted)


def with_ranks(ranking: Ranking, logprobs: Tensor) -> Ranking:
    """Overwrites `logprobs`, which spares a copy. A token that ties with the best has rank 1."""
    likelier = logprobs.gt_(ranking.values[:, :1]).sum(1)
    return replace(ranking, ranks=likelier.long() + 1)
