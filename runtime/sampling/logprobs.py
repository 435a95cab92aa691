"""Logprobs of tokens and of their best alternatives: found on the device, read on the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.kernels.ops import Ops
from hocket.runtime.messages import Logprob


@dataclass(frozen=True)
class Ranking:
    ids: Tensor  # [rows, 1 + alternatives]: the token itself, then the likeliest
    values: Tensor
    wanted: dict[int, int]  # for each of these rows, its number in the step and its alternatives

    def entries(self) -> dict[int, Logprob]:
        """By row. The tensors must be on the host."""
        entries = {}
        rows = zip(self.ids.tolist(), self.values.tolist(), self.wanted.items(), strict=True)
        for ids, values, (row, wanted) in rows:
            best = zip(ids[1 : wanted + 1], values[1:], strict=False)
            top = {token: value for token, value in best if value > -math.inf}
            entries[row] = Logprob(ids[0], values[0], top)
        return entries


def rank(ops: Ops, logprobs: Tensor, tokens: Tensor, wanted: dict[int, int]) -> Ranking:
    """logprobs: [rows, vocab]; tokens: [rows]"""
    ids = tokens.unsqueeze(1)
    if count := min(max(wanted.values()), logprobs.shape[1]):
        ids = torch.cat([ids, ops.likeliest(logprobs, count)], dim=1)
    return Ranking(ids, logprobs.gather(1, ids), wanted)
