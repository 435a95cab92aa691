"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share; `ModelSpec` holds their differences.

The forward is written once. Whether another micro-batch runs during an `await` is not its concern.
"""

import torch
from torch import Tensor

from hocket.models.batch import AllReduce, Batch
from hocket.models.kernels.ops import Rotation
from hocket.models.layers import AddNorm, ColumnLinear, RowLinear, Vocabulary
from hocket.models.partition import Partition
from hocket.models.rope import cos_sin_table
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


class Mlp:
    def __init__(self, weights: Weights, name: str, spec: ModelSpec, part: Partition) -> None:
        shape = hidden, width = spec.hidden_size, spec.intermediate_size
        parts = {f"{name}.gate_proj": (width, part.mlp), f"{name}.up_proj": (width, part.mlp)}
        self._ops = weights.ops
        self._gate_up = ColumnLinear(weights, hidden, parts, spec.mlp_bias)
        self._down = RowLinear(weights, f"{name}.down_proj", shape, part.mlp, spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.silu_mul(self._gate_up(x)))


class Layer:
    def __init__(
        self, weights: Weights, index: int, spec: ModelSpec, part: Partition, cos_sin: Tensor
    ) -> None:
        name, self._index = f"model.layers.{index}", index
        self._attention_norm = AddNorm(weights, f"{name}.input_layernorm", spec)
        self._attention = Attention(weights, f"{name}.self_attn", spec, part, cos_sin)
        self._mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", spec)
        self._mlp = Mlp(weights, f"{name}.mlp", spec, part)

    async def forward(self, x: Tensor, residual: Tensor, batch: Batch, reduce: AllReduce) -> Tensor:
        x = await reduce(self._attention(self._attention_norm(x, residual), batch, self._index))
        return await reduce(self._mlp(self._mlp_norm(x, residual)))


class Llama:
    def __init__(self, weights: Weights, spec: ModelSpec, part: Partition, max_len: int) -> None:
        cos_sin = cos_sin_table(spec, max_len).to(weights.ops.device)
        self._embedding = self.head = Vocabulary(weights, "model.embed_tokens", spec, part)
        self._layers = [
            Layer(weights, index, spec, part, cos_sin) for index in range(spec.num_hidden_layers)
        ]
        self._norm = AddNorm(weights, "model.norm", spec)
        if not spec.tie_word_embeddings:
            self.head = Vocabulary(weights, "lm_head", spec, part)

    async def forward(self, batch: Batch, reduce: AllReduce) -> Tensor:
        """Final hidden states, [rows, hidden]."""
        x = await reduce(self._embedding.embed(batch.ids))
        residual = torch.zeros_like(x)
        for layer in self._layers[batch.layers]:
            x = await layer.forward(x, residual, batch, reduce)
        return self._norm(x, residual)
