"""Grouped-query attention, with the biases and head norms that some families add."""

from torch import Tensor

from hocket.models.batch import Batch
from hocket.models.kernels.ops import Rotation
from hocket.models.layers import ColumnLinear, RowLinear
from hocket.models.partition import Partition
from hocket.models.spec import ModelSpec
from hocket.models.weights import Weights


class Attention:
    def __init__(
        self, weights: Weights, name: str, spec: ModelSpec, part: Partition, cos_sin: Tensor
    ) -> None:
        dim, hidden = spec.head_dim, spec.hidden_size
        q = spec.num_attention_heads * dim, range(part.heads.start * dim, part.heads.stop * dim)
        kv_rows = range(part.kv_heads.start * dim, part.kv_heads.stop * dim)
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

    def __call__(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        return self._out(self._ops.attention(self._qkv(x), self._rotation, batch, layer))
