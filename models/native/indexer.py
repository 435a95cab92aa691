"""DeepSeek-V3.2's indexer: learned labels, by which each token chooses the latents it attends to.

Every shard of an attention rank runs all its heads, so all choose alike with no collective.
"""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from hocket.models.batch import Batch
from hocket.models.kernels.ops import Choosing
from hocket.models.layers import ColumnLinear, WideLinear
from hocket.models.native.rope import Rotary
from hocket.models.native.spec import ModelSpec
from hocket.models.weights.bindings import Weights

_EPS = 1e-6


class Indexer:
    def __init__(
        self, weights: Weights, name: str, spec: ModelSpec, cache: int, cos_sin: Tensor
    ) -> None:
        assert spec.index and spec.latent and spec.latent.q_lora_rank
        self._ops = weights.ops
        self._cache = cache
        self._index = spec.index
        self._choosing = Choosing(min(spec.index.index_topk, len(cos_sin)))
        self._rotary = Rotary(weights.ops, cos_sin, spec.index.rope_interleave)
        hidden = spec.hidden_size
        heads = spec.index.index_n_heads
        dim = spec.index.index_head_dim

        def linear(projection: str, inputs: int, width: int) -> ColumnLinear:
            parts = {f"{name}.{projection}": (width, range(width))}
            return ColumnLinear(weights, inputs, parts, bias=False)

        def in_fp32(tensor: str, *shape: int) -> Tensor:
            return weights.whole(f"{name}.{tensor}", *shape, dtype=torch.float32)

        self._queries = linear("wq_b", spec.latent.q_lora_rank, heads * dim)
        self._labels = linear("wk", hidden, dim)
        self._norm = in_fp32("k_norm.weight", dim), in_fp32("k_norm.bias", dim)
        self._gates = WideLinear(weights, f"{name}.weights_proj", heads, hidden)

    def __call__(self, x: Tensor, compressed: Tensor, batch: Batch) -> Tensor:
        """Given the layer's input and its compressed queries. Returns what `Ops.choose` does.

        The model's positive factors on the scores are left out, since they change no choice.
        """
        dim = self._index.index_head_dim
        adapters = batch.adapters
        labels = self._labels(x, adapters)
        labels = layer_norm(labels.float(), [dim], *self._norm, eps=_EPS).to(x.dtype)
        self._ops.store_labels(self._rotary(labels.unsqueeze(1), batch), batch, self._cache)
        queries = self._rotary(self._queries(compressed, adapters).view(len(x), -1, dim), batch)
        gates = self._gates(x, adapters)
        return self._ops.choose(queries, gates, batch, self._cache, self._choosing)
