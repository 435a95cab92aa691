"""Rotary angles, computed in fp32 as transformers computes them, and the rotation by them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.ops import Ops
from hocket.models.native.spec import ModelSpec, Rope


def cos_sin_table(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines."""
    rope = spec.rope
    dim = spec.head_dim
    scale = 1.0
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often in the original context stay; slow ones stretch by `factor`.
        turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = rope.high_freq_factor - rope.low_freq_factor
        kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    elif rope.rope_type == "yarn":
        stretched = _yarn_ramp(rope, dim)
        frequencies = stretched * frequencies / rope.factor + (1 - stretched) * frequencies
        scale = _yarn_scale(rope)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale


def pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """The first and the second of each two channels that rotate together."""
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


@dataclass(frozen=True)
class Rotary:
    """Turns the first channels of each head, as many as the model's one table is wide."""

    ops: Ops
    cos_sin: Tensor
    interleaved: bool = False

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, heads, dim]. The result has the pairs' first channels, and then their second."""
        if Rotary not in batch.memo:
            angles = self.cos_sin[batch.rope_positions].chunk(2, 1)
            batch.memo[Rotary] = [half.repeat(1, 2) for half in angles]
        if self.interleaved:
            turning, still = x.tensor_split([self.cos_sin.shape[1]], 2)
            x = torch.cat([*pairs(turning, interleaved=True), still], 2)
        return self.ops.rotate(x, *batch.memo[Rotary])


def _yarn_scale(rope: Rope) -> float:
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.magnitude(rope.mscale) / rope.magnitude(rope.mscale_all_dim)
    return rope.magnitude(1)


def _yarn_ramp(rope: Rope, dim: int) -> Tensor:
    """0 for waves that turn `beta_fast` times in the original context, 1 at `beta_slow`."""
    radians = rope.original_max_position_embeddings / (2 * math.pi)
    low = dim / 2 * math.log(radians / rope.beta_fast, rope.rope_theta)
    high = dim / 2 * math.log(radians / rope.beta_slow, rope.rope_theta)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    return ((torch.arange(dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
