"""`Ops.cut` for CUDA: top-k, top-p and min-p in torch's own operations."""

import torch
from torch import Tensor

from hocket.models.kernels.cuda.fixed_sums import row_sums

_WHOLE = 2.0**52  # a probability of 1, as an integer


def cut(logits: Tensor, rows: Tensor, cuts: Tensor, width: int, batch_invariant: bool) -> None:
    top_k, top_p, log_min_p = cuts.unsqueeze(2).unbind(1)
    vocab = logits.shape[1]
    picked = logits[rows]
    best = picked.topk(width).values if width < vocab else picked.sort(descending=True).values
    kth = best.gather(1, top_k.long().clamp(max=width) - 1)
    k_floor = torch.where(top_k < vocab, kth, -torch.inf)
    falls_short = _falls_short_in_fixed_order if batch_invariant else _falls_short
    short = falls_short(picked.masked_fill(picked < k_floor, -torch.inf), best, top_p)
    last = short.sum(1, keepdim=True).clamp(max=width - 1)
    p_floor = torch.where(top_p < 1, best.gather(1, last), -torch.inf)
    floor = k_floor.maximum(p_floor).maximum(best[:, :1] + log_min_p)
    logits[rows] = picked.masked_fill_(picked < floor, -torch.inf)


def _falls_short(logits: Tensor, best: Tensor, top_p: Tensor) -> Tensor:
    """Whether each of the `best` [rows, width], with those before it, has less than `top_p`."""
    return (best - logits.logsumexp(1, keepdim=True)).exp().cumsum(1) < top_p


def _falls_short_in_fixed_order(logits: Tensor, best: Tensor, top_p: Tensor) -> Tensor:
    """The same, and it overwrites `logits`. Sums of integers are the same in any order."""
    top = best[:, :1]
    mass = row_sums(logits.sub_(top).exp_()).unsqueeze(1)
    shares = (best - top).exp_().mul_(_WHOLE / mass).long()
    return shares.cumsum_(1) < (top_p * _WHOLE).long()
