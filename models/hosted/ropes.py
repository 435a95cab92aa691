"""Ropes that compute just what a fused kernel does, and so give way to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hocket.models.hosted.calls import running
from hocket.models.kernels.ops import Ops

_SAMPLE_DIM = 16


@dataclass(frozen=True)
class Turn:
    """Which channels a rope pairs, and how it is given their angles."""

    interleaved: bool = False  # neighbours, which take the first half of the angles; else halves
    shared: bool = False  # a pair of halves has one angle, and not one for each channel

    def width(self, angles: int) -> int:
        """How many of a head's first channels it turns."""
        return 2 * angles if self.shared else angles

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[rows, heads, dim] and [rows, angles] twice -> [rows, heads, dim]"""
        angles = cos.shape[1]
        width = self.width(angles)
        lanes = torch.arange(width)
        is_first = lanes % 2 == 0 if self.interleaved else lanes < width // 2
        partners = lanes ^ 1 if self.interleaved else (lanes + width // 2) % width
        index = lanes // 2 if self.interleaved else lanes % angles
        others = torch.where(is_first, -x[..., partners], x[..., partners])
        turned = x[..., :width] * cos[:, None, index] + others * sin[:, None, index]
        return torch.cat([turned, x[..., width:]], -1)


_TURNS = (Turn(), Turn(shared=True), Turn(interleaved=True), Turn(interleaved=True, shared=True))


class Rope:
    """Takes the place of a modelling module's `apply_rotary_pos_emb`, where that is a `Turn`.

    That takes queries, keys or both, and then cosines and sines as [1, rows, angles].
    """

    def __init__(self, ops: Ops, original: Callable[..., Any]) -> None:
        self._ops = ops
        self._original = original
        self._turns = _turns_of(original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        *given, cos, sin = args if len(args) > 2 else (None, None)
        heads_dim = kwargs.get("unsqueeze_dim")
        if not _has_usual_shapes(given, cos, sin) or kwargs.keys() - {"unsqueeze_dim"}:
            return self._original(*args, **kwargs)
        turn = self._turns.get(
            (len(given), heads_dim, _sample_angles(cos.shape[2], given[0].shape[3]))
        )
        if turn is None or (turn.interleaved and not running().fusion):
            return self._original(*args, **kwargs)
        by_row = [x[0] if heads_dim == 2 else x[0].transpose(0, 1) for x in given]
        turned = [self._rotate(x, cos[0], sin[0], turn) for x in by_row]
        if any(x is None for x in turned):
            return self._original(*args, **kwargs)
        results = tuple((x if heads_dim == 2 else x.transpose(0, 1)).unsqueeze(0) for x in turned)
        return results if len(results) > 1 else results[0]

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor, turn: Turn) -> Any:
        if fusion := running().fusion:
            return fusion.rotate(x, cos, sin, turn)
        if turn.shared:
            cos = torch.cat([cos, cos], 1)
            sin = torch.cat([sin, sin], 1)
        return self._ops.rotate(x, cos, sin)


def _has_usual_shapes(given: list[Any], cos: Any, sin: Any) -> bool:
    if not all(isinstance(each, Tensor) for each in (*given, cos, sin)):
        return False
    alike = all(x.dim() == 4 and x.shape[::3] == (1, given[0].shape[-1]) for x in given)
    return alike and cos.dim() == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0


def _sample_angles(angles: int, dim: int) -> int:
    """As many for a head of the samples, as far as a rope's code could tell."""
    if angles >= dim:
        return _SAMPLE_DIM if angles == dim else 0
    if 2 * angles == dim:
        return _SAMPLE_DIM // 2
    return _SAMPLE_DIM // 4 if 2 * angles < dim else 3 * _SAMPLE_DIM // 4


@cache
def _turns_of(function: Callable[..., Any]) -> dict[tuple[int, int | None, int], Turn | None]:
    """By its count of tensors, its `unsqueeze_dim` if it is given one, and the sample's angles."""
    quarters = range(_SAMPLE_DIM // 4, _SAMPLE_DIM + 1, _SAMPLE_DIM // 4)
    return {call: _turn_of(function, *call) for call in product((1, 2), (None, 2), quarters)}


def _turn_of(
    function: Callable[..., Any], count: int, heads_dim: int | None, angles: int
) -> Turn | None:
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(count, 3, 2, _SAMPLE_DIM, generator=generator)
    cos, sin = torch.randn(2, 3, angles, generator=generator)
    named = {"unsqueeze_dim": heads_dim} if heads_dim else {}
    given = [x[None].movedim(2, heads_dim or 1) for x in samples]
    try:
        result = function(*given, cos[None], sin[None], **named)
        found = torch.cat([result] if count == 1 else result).movedim(heads_dim or 1, 2)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):  # It takes others.
        return None
    for turn in _TURNS:
        if turn.width(angles) <= _SAMPLE_DIM and found.shape == samples.shape:
            expected = torch.stack([turn(x, cos, sin) for x in samples])
            if torch.allclose(found, expected, atol=1e-5):
                return turn
    return None
