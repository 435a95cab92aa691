"""Logprobs of tokens and of their best alternatives: found on the device, read on the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.runtime.messages import Logprob


@dataclass(frozen=True)
class Ranking:
    ids: Tensor  # [rows, 1 + alternatives]: the token itself, then the likeliest
    values: Tensor
    wanted: list[int]  # how many alternatives each row asked for; -1 if it asked for nothing

    def entries(self) -> dict[int, Logprob]:
        """By row. The tensors must be on the host."""
        entries = {}
        rows = zip(self.ids.tolist(), self.values.tolist(), self.wanted, strict=True)
        for row, (ids, values, wanted) in enumerate(rows):
            if wanted >= 0:
                best = zip(ids[1 : wanted + 1], values[1:], strict=False)
                top = {token: value for token, value in best if value > -math.inf}
                entries[row] = Logprob(ids[0], values[0], top)
        return entries


def rank(logprobs: Tensor, tokens: Tensor, wanted: list[int]) -> Ranking:
    """logprobs: [rows, vocab]; tokens: [rows]"""
    best = logprobs.topk(min(max(wanted), logprobs.shape[1])).indices
    ids = torch.cat([tokens.unsqueeze(1), best], dim=1)
    return Ranking(ids, logprobs.gather(1, ids), wanted)
