"""Grouped-query attention, with the biases and head norms that some families add."""

from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.ops import Rotation
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.native.kv_scales import fitted, normed_bounds, rotated_bounds
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights


class Attention:
    def __init__(
        self, weights: Weights, name: str, spec: ModelSpec, part: Partition, cos_sin: Tensor
    ) -> None:
        dim, hidden = spec.head_dim, spec.hidden_size
        heads = spec.cache(0).queries(part.rank, part.size)
        kv_heads = spec.cache(0).held(part.rank, part.size)
        q = spec.num_attention_heads * dim, range(heads.start * dim, heads.stop * dim)
        kv_rows = range(kv_heads.start * dim, kv_heads.stop * dim)
        kv = spec.num_key_value_heads * dim, kv_rows
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._ops = weights.ops
        self._qkv = ColumnLinear(weights, hidden, parts, spec.qkv_bias)
        self._out = RowLinear(weights, f"{name}.o_proj", (hidden, q[0]), q[1], spec.output_bias)
        norms = None
        if spec.qk_norm:
            norms = weights.zeros(2, dim)
            weights.bind(f"{name}.q_norm.weight", (dim,), norms[0].copy_)
            weights.bind(f"{name}.k_norm.weight", (dim,), norms[1].copy_)
        self._rotation = Rotation(cos_sin, norms, spec.rms_norm_eps)
        first_key = len(heads) * dim
        self._kv_outputs = range(first_key, first_key + 2 * len(kv_rows))
        self._scales: Tensor | None = None

    def fit_kv_scales(self, gain: Tensor) -> None:
        """`gain` is the weight of the norm before this block."""
        cos_sin = self._rotation.cos_sin
        bounds = self._qkv.bounds(self._kv_outputs, gain).view(2, -1, cos_sin.shape[1])
        if self._rotation.norms is not None:
            bounds[0] = normed_bounds(self._rotation.norms[1])
        low, high = bounds[0].chunk(2, 1)
        bounds[0] = rotated_bounds(low, high, cos_sin)
        self._scales = fitted(self._scales, bounds)

    def __call__(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        mixed = self._ops.attention(self._qkv(x), self._rotation, batch, layer, self._scales)
        return self._out(mixed)
