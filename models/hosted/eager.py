"""Compares a model's own eager attention with what the attention hook computes in its place.

The eager function is the reference, and may use more of its module than the hook is told of.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

_SCORE_SPREAD = 8  # enough to meet a soft cap


def check_eager(module: nn.Module, shapes: list[torch.Size], kwargs: dict[str, Any]) -> None:
    """`shapes` are the query's, the key's and the value's: [1, heads, rows, dim] each."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        return
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(shape, generator=generator) for shape in shapes)
    _, _, rows, dim = query.shape
    scale = kwargs.get("scaling") or dim**-0.5
    query *= _SCORE_SPREAD / (scale * dim**0.5)
    mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
    theirs, _ = eager(module, query, key, value, attention_mask=mask, **kwargs)

    group = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(group, 1).mT * scale
    if cap := kwargs.get("softcap"):
        scores = (scores / cap).tanh() * cap
    ours = _softmax(scores + mask, kwargs.get("s_aux")) @ value.repeat_interleave(group, 1)
    if not torch.allclose(theirs, ours.transpose(1, 2), atol=1e-3):
        raise NotImplementedError("its attention is more than a softmax with a cap and sinks")


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """[1, heads, rows, keys] -> the same. A head's sink is one more score, with no value."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]
