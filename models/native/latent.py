"""DeepSeek's latent attention. The pool holds one compressed vector a token, for all heads.

Keys and values are never made from it: their projections are applied to queries and results.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from hocket.models.batch import Batch
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.native.kv_scales import fitted, normed_bounds, rotated_bounds
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights

_EPS = 1e-6  # of the two inner norms, whatever the config says


class LatentAttention:
    def __init__(
        self, weights: Weights, name: str, spec: ModelSpec, part: Partition, cos_sin: Tensor
    ) -> None:
        assert spec.latent is not None
        self._ops, self._cos_sin, self._shape = weights.ops, cos_sin, spec.latent
        hidden, rank, q_rank = spec.hidden_size, spec.latent.kv_lora_rank, spec.latent.q_lora_rank
        plain, value = spec.latent.qk_nope_head_dim, spec.latent.v_head_dim
        self._scale = spec.rope.magnitude(spec.rope.mscale_all_dim) ** 2
        self._scale /= (plain + spec.head_dim) ** 0.5

        heads = spec.cache(0).queries(part.rank, part.size)

        def by_head(dim: int) -> tuple[int, range]:
            ours = range(heads.start * dim, heads.stop * dim)
            return spec.num_attention_heads * dim, ours

        def down(projection: str, width: int) -> ColumnLinear:
            whole = {f"{name}.{projection}": (width, range(width))}
            return ColumnLinear(weights, hidden, whole, spec.qkv_bias)

        def norm(norm_name: str, width: int) -> Tensor:
            weight = weights.zeros(width)
            weights.bind(f"{name}.{norm_name}.weight", (width,), weight.copy_)
            return weight

        self._q_down = None
        if q_rank:
            self._q_down, self._q_norm = down("q_a_proj", q_rank), norm("q_a_layernorm", q_rank)
        queries = {f"{name}.{'q_b_proj' if q_rank else 'q_proj'}": by_head(plain + spec.head_dim)}
        self._q = ColumnLinear(weights, q_rank or hidden, queries, False)
        self._kv_down = down("kv_a_proj_with_mqa", rank + spec.head_dim)
        self._kv_norm = norm("kv_a_layernorm", rank)
        size, rows = by_head(plain + value)
        up = weights.zeros(len(heads), plain + value, rank)
        weights.bind(f"{name}.kv_b_proj.weight", (size, rank), up.view(-1, rank).copy_, rows)
        self._keys_up, self._values_up = up[:, :plain], up[:, plain:].mT
        size, columns = by_head(value)
        self._out = RowLinear(weights, f"{name}.o_proj", (hidden, size), columns, spec.output_bias)
        self._kv_scales: Tensor | None = None

    def fit_kv_scales(self, gain: Tensor) -> None:
        """`gain` is the weight of the norm before this block."""
        rank = self._shape.kv_lora_rank
        outputs = range(rank, rank + self._cos_sin.shape[1])
        low, high = self._pairs(self._kv_down.bounds(outputs, gain))
        bounds = [normed_bounds(self._kv_norm), rotated_bounds(low, high, self._cos_sin)]
        self._kv_scales = fitted(self._kv_scales, torch.cat(bounds))

    def __call__(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        rank, plain = self._shape.kv_lora_rank, self._shape.qk_nope_head_dim
        angles = self._cos_sin[batch.rope_positions]
        source = _normed(self._q_down(x), self._q_norm) if self._q_down else x
        q = self._q(source).view(len(x), len(self._keys_up), -1).transpose(0, 1)  # [heads, rows, *]
        queries = [q[..., :plain] @ self._keys_up, self._rotated(q[..., plain:], angles)]
        kv = self._kv_down(x)
        latents = [_normed(kv[:, :rank], self._kv_norm), self._rotated(kv[:, rank:], angles)]
        mixed = self._attend(
            torch.cat([part.transpose(0, 1) for part in queries], 2).contiguous(),
            torch.cat(latents, 1),
            batch,
            layer,
        )
        values = mixed.transpose(0, 1) @ self._values_up
        return self._out(values.transpose(0, 1).flatten(1).contiguous())

    def _attend(self, queries: Tensor, latents: Tensor, batch: Batch, layer: int) -> Tensor:
        rank = self._shape.kv_lora_rank
        scales = self._kv_scales
        if scales is not None:
            queries.mul_(scales)
            latents.div_(scales)
        mixed = self._ops.latent_attention(queries, latents, rank, self._scale, batch, layer)
        return mixed if scales is None else mixed.mul_(scales[:rank])

    def _pairs(self, x: Tensor) -> tuple[Tensor, ...]:
        """The first and the second of each two channels that rotate together."""
        return (x[..., ::2], x[..., 1::2]) if self._shape.rope_interleave else x.chunk(2, -1)

    def _rotated(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles.chunk(2, 1)
        low, high = self._pairs(x)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, _EPS)
