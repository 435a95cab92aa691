"""DeepSeek's latent attention. The pool holds one compressed vector a token, for all heads.

Keys and values are never made from it: their projections are applied to queries and results.
"""

import torch
from torch import Tensor

from hocket.models.adapters.sites import HeadsSite
from hocket.models.adapters.slices import Slices
from hocket.models.batch import Batch
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.native.attention import channels
from hocket.models.native.indexer import Indexer
from hocket.models.native.kv_scales import fitted, normed_bounds, rotated_bounds
from hocket.models.native.rope import pairs, rotated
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
        self._cos_sin = cos_sin
        self._latent = spec.latent
        self._interleaved = spec.latent.rope_interleave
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
                self._indexer = Indexer(weights, f"{name}.indexer", spec, cache, len(cos_sin))
        self._name = name
        self._all_heads = range(spec.num_attention_heads)
        self._stored_scales = weights.kv_scales
        self._stored_scales.claim(name, spec.num_attention_heads)
        self._kv_scales = weights.kv_scale_storage(rank + spec.head_dim)

    def fit_kv_scales(self, gain: Tensor) -> None:
        """`gain` is the weight of the norm before this block."""
        assert self._kv_scales is not None
        stored = self._stored_scales.of(self._name, self._all_heads)
        # As in vLLM, the latent takes the keys' scale. It serves all heads, so the largest.
        self._kv_scales.copy_(fitted(self._bounds(gain)) if stored is None else stored[0].max())

    def _bounds(self, gain: Tensor) -> Tensor:
        """[rank + rotated]"""
        rank = self._latent.kv_lora_rank
        outputs = range(rank, rank + self._cos_sin.shape[1])
        (bounds,) = self._kv_down.bounds(outputs, normed_bounds(gain), len(outputs))
        low, high = pairs(bounds, self._interleaved)
        return torch.cat([normed_bounds(self._kv_norm), rotated_bounds(low, high, self._cos_sin)])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, hidden] -> partial [rows, hidden]"""
        angles = self._cos_sin[batch.rope_positions]
        adapters = batch.adapters
        compressed = x
        if self._q_down:
            compressed = self._ops.rms_norm(self._q_down(x, adapters), self._q_norm, _EPS)
        if self._indexer:  # Its choice also serves the layers after it that have none.
            batch.memo[Indexer] = self._indexer(x, compressed, angles, batch)
        queries = self._queries(compressed, angles, adapters)
        mixed = self._attend(queries, self._latents(x, angles, adapters), batch)
        values = (mixed.transpose(0, 1) @ self._values_up).transpose(0, 1)
        if adapters is not None:
            values = self._values_site.add(values, mixed, adapters)
        return self._out(values.flatten(1), adapters)

    def _queries(self, x: Tensor, angles: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows, heads, rank + rotated], to be multiplied by the latents themselves."""
        by_head = self._q(x, adapters).view(len(x), len(self._keys_up), -1).transpose(0, 1)
        nope_dim = self._latent.qk_nope_head_dim
        still = by_head[..., :nope_dim]
        absorbed = (still @ self._keys_up).transpose(0, 1)
        if adapters is not None:
            absorbed = self._keys_site.add(absorbed, still.transpose(0, 1), adapters)
        turned = rotated(by_head[..., nope_dim:], angles, self._interleaved)
        return torch.cat([absorbed, turned.transpose(0, 1)], 2).contiguous()

    def _latents(self, x: Tensor, angles: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows, rank + rotated]"""
        rank = self._latent.kv_lora_rank
        kv = self._kv_down(x, adapters)
        normed = self._ops.rms_norm(kv[:, :rank], self._kv_norm, _EPS)
        return torch.cat([normed, rotated(kv[:, rank:], angles, self._interleaved)], 1)

    def _attend(self, queries: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        rank = self._latent.kv_lora_rank
        scales = self._kv_scales
        if scales is not None:
            queries.mul_(scales)
            latents.div_(scales)
        chosen = batch.memo.get(Indexer)
        mixed = self._ops.latent_attention(
            queries, latents, rank, self._scale, batch, self._cache, chosen
        )
        return mixed if scales is None else mixed.mul_(scales[:rank])
