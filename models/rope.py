"""The table of rotary angles, computed in fp32 as transformers computes them."""

import math

import torch
from torch import Tensor

from hocket.models.spec import ModelSpec


def cos_sin_table(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines."""
    rope, dim = spec.rope, spec.head_dim
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often in the original context stay; slow ones stretch by `factor`.
        turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = rope.high_freq_factor - rope.low_freq_factor
        kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
