"""DeepSeek's latent attention. The pool holds one compressed vector a token, for all heads.

In the absorbed form no keys and values are made from it: their projections are applied to queries
and results. The long runs of prompts take the expanded form instead, where a device has it.
"""

import torch
from torch import Tensor

from hocket.models.adapters.sites import HeadsSite
from hocket.models.adapters.slices import Slices
from hocket.models.batch import Batch
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.native.attention import channels
from hocket.models.native.expanded import Division, ExpandedAttention
from hocket.models.native.indexer import Indexer
from hocket.models.native.kv_scales import fitted, normed_bounds, rotated_bounds
from hocket.models.native.rope import Rotary, pairs
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source

_EPS = 1e-6  # of the two inner norms, whatever the config says


class LatentAttention:
    def __init__(
        self,
        weights: Weights,
        name: str,
        spec: ModelSpec,
        part: Partition,
        cos_sin: Tensor,
        layer: int,
    ) -> None:
        assert spec.latent is not None
        self._ops = weights.ops
        self._cache = layer
        self._rotary = Rotary(weights.ops, cos_sin, spec.latent.rope_interleave)
        self._latent = spec.latent
        hidden = spec.hidden_size
        rank = spec.latent.kv_lora_rank
        q_rank = spec.latent.q_lora_rank
        nope_dim = spec.latent.qk_nope_head_dim
        value_dim = spec.latent.v_head_dim
        query_dim = nope_dim + spec.head_dim
        self._scale = spec.rope.magnitude(spec.rope.mscale_all_dim) ** 2 / query_dim**0.5
        heads = spec.cache(layer).queries(part.rank, part.size)

        def by_head(dim: int) -> tuple[int, range]:
            return spec.num_attention_heads * dim, channels(heads, dim)

        def down(projection: str, width: int) -> ColumnLinear:
            whole = {f"{name}.{projection}": (width, range(width))}
            return ColumnLinear(weights, hidden, whole, spec.qkv_bias)

        self._q_down = None
        if q_rank:
            self._q_down = down("q_a_proj", q_rank)
            self._q_norm = weights.whole(f"{name}.q_a_layernorm.weight", q_rank)
        q_name = f"{name}.q_b_proj" if q_rank else f"{name}.q_proj"
        self._q = ColumnLinear(weights, q_rank or hidden, {q_name: by_head(query_dim)}, False)
        self._kv_down = down("kv_a_proj_with_mqa", rank + spec.head_dim)
        self._kv_norm = weights.whole(f"{name}.kv_a_layernorm.weight", rank)
        size, rows = by_head(nope_dim + value_dim)
        up = weights.zeros(len(heads), nope_dim + value_dim, rank)
        weights.bind(f"{name}.kv_b_proj.weight", (size, rank), up.view(-1, rank).copy_, rows)
        self._keys_up = up[:, :nope_dim]
        self._values_up = up[:, nope_dim:].mT
        slices = Slices([Source(f"{name}.kv_b_proj.weight", (size, rank), (rows,))], len(rows))
        of_a_head = range(nope_dim + value_dim)
        self._keys_site = HeadsSite(weights, slices, len(heads), of_a_head[:nope_dim], True)
        self._values_site = HeadsSite(weights, slices, len(heads), of_a_head[nope_dim:], False)
        size, columns = by_head(value_dim)
        self._out = RowLinear(weights, f"{name}.o_proj", (hidden, size), columns, spec.output_bias)
        self._indexer = None
        for cache, labels in spec.labels().items():
            if labels.layer == layer:
                self._indexer = Indexer(weights, f"{name}.indexer", spec, cache, cos_sin)
        self._name = name
        self._all_heads = range(spec.num_attention_heads)
        self._stored_scales = weights.kv_scales
        self._stored_scales.claim(name, spec.num_attention_heads)
        self._kv_scales = weights.kv_scale_storage(rank + spec.head_dim)
        self._expanded = None
        if ExpandedAttention.suits(weights.ops, spec):
            self._expanded = ExpandedAttention(
                weights, spec, layer, up, slices, self._scale, self._kv_scales
            )

    def fit_kv_scales(self, gain: Tensor) -> None:
        """`gain` is the weight of the norm before this block."""
        assert self._kv_scales is not None
        stored = self._stored_scales.of(self._name, self._all_heads)
        # As in vLLM, the latent takes the keys' scale. It serves all heads, so the largest.
        self._kv_scales.copy_(fitted(self._bounds(gain)) if stored is None else stored[0].max())

    def _bounds(self, gain: Tensor) -> Tensor:
        """[rank + rotated]"""
        rank = self._latent.kv_lora_rank
        cos_sin = self._rotary.cos_sin
        outputs = range(rank, rank + cos_sin.shape[1])
        (bounds,) = self._kv_down.bounds(outputs, normed_bounds(gain), len(outputs))
        low, high = pairs(bounds, self._rotary.interleaved)
        return torch.cat([normed_bounds(self._kv_norm), rotated_bounds(low, high, cos_sin)])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, hidden] -> partial [rows, hidden]"""
        adapters = batch.adapters
        compressed = x
        if self._q_down:
            compressed = self._ops.rms_norm(self._q_down(x, adapters), self._q_norm, _EPS)
        if self._indexer:  # Its choice also serves the layers after it that have none.
            batch.memo[Indexer] = self._indexer(x, compressed, batch)
        queries = self._q(compressed, adapters).view(len(x), len(self._keys_up), -1)
        still, turning = queries.tensor_split([self._latent.qk_nope_head_dim], 2)
        turned = self._rotary(turning, batch)
        latents = self._latents(x, batch)
        if self._expanded and (division := self._expanded.divide(batch)):
            values = self._both_ways(still, turned, latents, batch, self._expanded, division)
        else:
            absorbed = self._absorbed(still, turned, adapters)
            values = self._attend(absorbed, latents, batch, batch.memo.get(Indexer))
        return self._out(values.flatten(1), adapters)

    def _latents(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, rank + rotated], as the pool holds them."""
        rank = self._latent.kv_lora_rank
        kv = self._kv_down(x, batch.adapters)
        normed = self._ops.rms_norm(kv[:, :rank], self._kv_norm, _EPS)
        turned = self._rotary(kv[:, None, rank:], batch).squeeze(1)
        latents = torch.cat([normed, turned], 1)
        return latents if self._kv_scales is None else latents.div_(self._kv_scales)

    def _both_ways(
        self,
        still: Tensor,
        turned: Tensor,
        latents: Tensor,
        batch: Batch,
        expanded: ExpandedAttention,
        division: Division,
    ) -> Tensor:
        """All latents are stored first, since a run may see a prefix that another is computing."""
        expanded.ops.store_latents(latents, batch, self._cache)
        others = division.others
        if not len(others):
            return expanded(still, turned, division.runs, batch)
        theirs = division.batch_of_others
        chosen = batch.memo.get(Indexer)
        values = self._attend(
            self._absorbed(still[others], turned[others], theirs.adapters),
            latents[others],
            theirs,
            None if chosen is None else chosen[others],
        )
        return expanded(still, turned, division.runs, batch).index_copy_(0, others, values)

    def _absorbed(self, still: Tensor, turned: Tensor, adapters: Tensor | None) -> Tensor:
        """The two parts of the queries, as [rows, heads, rank + rotated] that meet the latents."""
        absorbed = (still.transpose(0, 1) @ self._keys_up).transpose(0, 1)
        if adapters is not None:
            absorbed = self._keys_site.add(absorbed, still, adapters)
        queries = torch.cat([absorbed, turned], 2).contiguous()
        return queries if self._kv_scales is None else queries.mul_(self._kv_scales)

    def _attend(
        self, absorbed: Tensor, latents: Tensor, batch: Batch, chosen: Tensor | None
    ) -> Tensor:
        """[rows, heads, value_dim]"""
        rank = self._latent.kv_lora_rank
        mixed = self._ops.latent_attention(
            absorbed, latents, rank, self._scale, batch, self._cache, chosen
        )
        if self._kv_scales is not None:
            mixed.mul_(self._kv_scales[:rank])
        values = (mixed.transpose(0, 1) @ self._values_up).transpose(0, 1)
        if batch.adapters is None:
            return values
        return self._values_site.add(values, mixed, batch.adapters)
