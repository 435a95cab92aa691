"""The scales that a checkpoint stores for an fp8 KV cache, which holds values divided by them.

They are optional, so they have no bindings. An attention block claims its own, and finds them by
the numbers in its name, which every renaming of tensors keeps.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.names import kv_scale_kind, numbers_in

BlockId = tuple[int, ...]  # the numbers in an attention block's name
Scales = dict[tuple[BlockId, str], Tensor]  # [heads] in fp32, for "k" and for "v"

# What each kind of stored scale is for. A later kind overrides an earlier one.
_KINDS = {"kv": "kv", "k_output": "k", "v_output": "v", "k": "k", "v": "v"}


@dataclass(frozen=True)
class _Claim:
    name: str
    heads: int
    required: bool


class KvScales:
    """Of one shard's attention blocks. Unless they are `wanted`, none is read."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self._claims: dict[BlockId, _Claim] = {}
        self._scales: Scales = {}

    @property
    def are_stored(self) -> bool:
        return bool(self._scales)

    def claim(self, name: str, heads: int, required: bool = False) -> None:
        """`heads` counts those of all ranks."""
        if self.wanted:
            self._claims[numbers_in(name)] = _Claim(name, heads, required)

    def of(self, name: str, heads: range) -> Tensor | None:
        """[2, heads, 1] for keys and values. As in vLLM, values without a scale take the keys'."""
        block = numbers_in(name)
        keys = self._scales.get((block, "k"))
        if keys is None:
            return None
        values = self._scales.get((block, "v"), keys)
        return torch.stack([keys, values])[:, heads.start : heads.stop, None]

    def check(self, stored: Mapping[str, Tensor], partial: bool = False) -> Scales:
        """The scales that `write` would leave. A `partial` update keeps those that it lacks."""
        scales = dict(self._scales) if partial else {}
        if not self._claims:
            return scales
        kinds = {name: kind for name in stored if (kind := kv_scale_kind(name))}
        ours = [name for name in kinds if numbers_in(name) in self._claims]
        for name in ours:
            if kinds[name] == "zero_point" and stored[name].float().any():
                raise CheckpointError(f"{name} is not zero, and an fp8 KV cache has no zero points")
        for kind, parts in _KINDS.items():
            for name in ours:
                if kinds[name] == kind:
                    block = numbers_in(name)
                    scale = _by_head(name, stored[name], self._claims[block].heads)
                    scales |= {(block, part): scale for part in parts}
        for block, claim in self._claims.items():
            if (block, "k") not in scales and (claim.required or (block, "v") in scales):
                raise CheckpointError(
                    f"the checkpoint lacks {claim.name}.k_scale, which an fp8 KV cache needs"
                )
        return scales

    def write(self, stored: Mapping[str, Tensor], partial: bool = False) -> None:
        self._scales = self.check(stored, partial)


def _by_head(name: str, scale: Tensor, heads: int) -> Tensor:
    if scale.squeeze().shape not in ((), (heads,)):
        raise CheckpointError(
            f"{name} has shape {tuple(scale.shape)}, not one scale, or one for each of "
            f"{heads} heads"
        )
    scale = scale.flatten().to(torch.float32, copy=True)
    if not (scale.isfinite() & (scale > 0)).all():
        raise CheckpointError(f"{name} must be finite and above zero to scale an fp8 KV cache")
    return scale.expand(heads)
