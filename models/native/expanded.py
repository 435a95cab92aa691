"""Latent attention in expanded form: each head's keys and values are made from the latents.

A query and a key then meet in 192 channels of DeepSeek's, where the absorbed form has 576. But the
context has to be expanded again in every step, so only the long runs of prompts gain.
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from hocket.models.adapters.sites import Site
from hocket.models.adapters.slices import Slices
from hocket.models.batch import Batch, PromptRun
from hocket.models.kernels.long_runs import ExpandingOps, Expansion, other_rows
from hocket.models.kernels.ops import Ops
from hocket.models.native.spec import ModelSpec
from hocket.models.weights.bindings import Weights

_LEAST_ROWS = 128  # Fewer do not fill a tile of the kernel, whatever their FLOPs.


@dataclass(frozen=True)
class Division:
    """Of a batch's rows between the two forms."""

    runs: list[PromptRun]  # to expand
    others: Tensor  # [n]: the rows that stay absorbed
    batch_of_others: Batch  # with only what `Ops.latent_attention` and adapters read


def expansion_pays(run: PromptRun, spec: ModelSpec) -> bool:
    """By one head's multiplications. After a long context, DeepSeek's break even at 187 rows.

    Expanding the run's own latents costs what absorbing its queries and results would.
    """
    assert spec.latent is not None
    rank = spec.latent.kv_lora_rank
    nope_dim = spec.latent.qk_nope_head_dim
    absorbed = 2 * rank + spec.head_dim
    expanded = 2 * (nope_dim + spec.head_dim)  # Values are as wide as keys.
    pairs = run.count * (run.position + (run.count + 1) / 2)
    expanding = run.position * rank * (nope_dim + spec.latent.v_head_dim)
    return run.count >= _LEAST_ROWS and pairs * (absorbed - expanded) > expanding


class ExpandedAttention:
    @staticmethod
    def suits(ops: Ops, spec: ModelSpec) -> bool:
        assert spec.latent is not None
        query_dim = spec.latent.qk_nope_head_dim + spec.head_dim
        value_dim = spec.latent.v_head_dim
        if not isinstance(ops, ExpandingOps) or value_dim > query_dim:
            return False
        return ops.can_expand(query_dim, value_dim, spec.head_dim)

    def __init__(
        self,
        weights: Weights,
        spec: ModelSpec,
        cache: int,
        up: Tensor,
        slices: Slices,
        scale: float,
        kv_scales: Tensor | None,
    ) -> None:
        """`up` and `slices` are `kv_b_proj`'s: [heads, nope_dim + value_dim, rank]."""
        assert spec.latent is not None
        self.ops = cast(ExpandingOps, weights.ops)
        self._spec = spec
        self._cache = cache
        self._up = up
        self._site = Site(weights, slices)
        self._query_dim = spec.latent.qk_nope_head_dim + spec.head_dim
        self._value_dim = spec.latent.v_head_dim
        heads, width, rank = up.shape
        numbers = rank + spec.head_dim + heads * (2 * width + spec.head_dim)
        self._expansion = Expansion(self._expand, numbers, scale, kv_scales)

    def divide(self, batch: Batch) -> Division | None:
        """None if no run gains."""
        if Division not in batch.memo:
            runs = [self._before_choices(run) for run in batch.prompt_runs]
            runs = [run for run in runs if expansion_pays(run, self._spec)]
            batch.memo[Division] = _division(runs, batch) if runs else None
        division: Division | None = batch.memo[Division]
        return division

    def __call__(
        self, still: Tensor, turned: Tensor, runs: list[PromptRun], batch: Batch
    ) -> Tensor:
        """The two parts of all rows' queries -> [rows, heads, value_dim], right for `runs`."""
        queries = torch.cat([turned, still], 2).contiguous()
        out = self.ops.attend_expanded(queries, self._expansion, runs, batch, self._cache)
        return out[:, :, -self._value_dim :]

    def _before_choices(self, run: PromptRun) -> PromptRun:
        """As far as an indexer lets its rows attend to every token."""
        if self._spec.index is None:
            return run
        return replace(run, count=min(run.count, self._spec.index.index_topk - run.position))

    def _expand(self, latents: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """A head has its rotated key, the rest of its key, and its value, side by side.

        Values must be as wide as keys. So they begin inside the key, and need no padded copy.
        """
        heads, _, rank = self._up.shape
        normed, turned = latents.tensor_split([rank], 1)
        made = normed @ self._up.flatten(0, 1).T
        if adapters is not None:
            made = self._site.add(made, normed, adapters)
        shared = turned.unsqueeze(1).expand(-1, heads, -1)
        joined = torch.cat([shared, made.unflatten(1, (heads, -1))], 2)
        return joined[:, :, : self._query_dim], joined[:, :, -self._query_dim :]


def _division(runs: list[PromptRun], batch: Batch) -> Division:
    others = other_rows(runs, batch)
    theirs = replace(
        batch,
        positions=batch.positions[others],
        slots=batch.slots[others],
        adapters=None if batch.adapters is None else batch.adapters[others],
        memo={},
    )
    return Division(runs, others, theirs)
