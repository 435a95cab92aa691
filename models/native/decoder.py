"""The decoder that every family shares; `ModelSpec` holds their differences.

The forward is written once. Whether another micro-batch runs during an `await`, and why it is asked
for only some of its layers, are not its concern.
"""

from functools import partial

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.layers import AddNorm, Embedding, Head, Mlp, Vocabulary
from hocket.models.native.attention import Attention
from hocket.models.native.experts import Experts
from hocket.models.native.latent import LatentAttention
from hocket.models.native.rope import cos_sin_table
from hocket.models.native.spec import ModelSpec
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


class Layer:
    def __init__(
        self,
        weights: Weights,
        index: int,
        spec: ModelSpec,
        part: Partition,
        cos_sin: Tensor,
        sparsity: DoubleSparsity,
    ) -> None:
        name = f"model.layers.{index}"
        hidden = spec.hidden_size
        eps = spec.rms_norm_eps
        attention = LatentAttention if spec.latent else partial(Attention, sparsity=sparsity)
        self._is_last = index == spec.num_hidden_layers - 1
        self._attention_norm = AddNorm(weights, f"{name}.input_layernorm", hidden, eps)
        self._attention = attention(weights, f"{name}.self_attn", spec, part, cos_sin, index)
        self._mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", hidden, eps)
        self._mlp = (
            Experts(weights, f"{name}.mlp", spec, part)
            if spec.has_experts(index)
            else Mlp(weights, f"{name}.mlp", part, hidden, spec.intermediate_size, spec.mlp_bias)
        )

    def fit_kv_scales(self) -> None:
        self._attention.fit_kv_scales(self._attention_norm.weight)

    async def forward(
        self, x: Tensor, residual: Tensor, batch: Batch, collectives: Collectives
    ) -> Tensor:
        x = self._attention_norm(x, residual)
        x = await collectives.all_reduce(self._attention(x, batch))
        x = self._mlp_norm(x, residual)
        adapters = batch.adapters
        if self._is_last and batch.wanted is not None:  # No later layer reads the other rows.
            adapters = None if adapters is None else adapters[batch.wanted]
            wanted = await self._feed_forward(x[batch.wanted], adapters, batch, collectives)
            return x.index_copy_(0, batch.wanted, wanted)
        return await self._feed_forward(x, adapters, batch, collectives)

    async def _feed_forward(
        self, x: Tensor, adapters: Tensor | None, batch: Batch, collectives: Collectives
    ) -> Tensor:
        if isinstance(self._mlp, Experts):
            return await collectives.all_reduce(await self._mlp(x, adapters, batch, collectives))
        return await collectives.all_reduce(self._mlp(x, adapters))


class Decoder:
    capturable = True

    def __init__(
        self,
        weights: Weights,
        spec: ModelSpec,
        part: Partition,
        max_len: int,
        sparsity: DoubleSparsity,
    ) -> None:
        self.sparsity = sparsity
        cos_sin = cos_sin_table(spec, max_len).to(weights.ops.device)
        is_first = 0 in part.layers
        is_last = spec.num_hidden_layers - 1 in part.layers
        tied = spec.tie_word_embeddings
        sizes = spec.vocab_size, spec.hidden_size
        first = weights.only_if(is_first or (is_last and tied))
        last = weights.only_if(is_last)
        vocabulary = Vocabulary(first, _EMBEDDING, part, *sizes)
        self._vocab_size = spec.vocab_size
        self._embedding = Embedding(first, _EMBEDDING, vocabulary)
        self._layers = [
            Layer(weights.only_if(index in part.layers), index, spec, part, cos_sin, sparsity)
            for index in range(spec.num_hidden_layers)
        ]
        self._norm = AddNorm(last, "model.norm", spec.hidden_size, spec.rms_norm_eps)
        self._head = Head(
            last, _HEAD, vocabulary if tied else Vocabulary(last, _HEAD, part, *sizes)
        )

    def fit_kv_scales(self, layers: range) -> None:
        """For an fp8 pool, whenever the weights have changed. What the pool held is then void."""
        for index in layers:
            self._layers[index].fit_kv_scales()

    async def embed(self, batch: Batch, collectives: Collectives) -> Tensor:
        return await collectives.all_reduce(self._embedding(batch.ids, batch.adapters))

    async def logits(
        self, hidden: Tensor, collectives: Collectives, adapters: Tensor | None = None
    ) -> Tensor:
        logits = await collectives.all_gather(self._head(hidden, adapters))
        return logits[:, : self._vocab_size].float()

    async def forward(self, batch: Batch, collectives: Collectives) -> Tensor:
        """The hidden states after `batch.layers`, [rows, hidden]: normed if those are the last."""
        x = await self.embed(batch, collectives) if batch.hidden is None else batch.hidden
        residual = torch.zeros_like(x)
        for index in batch.layers:
            x = await self._layers[index].forward(x, residual, batch, collectives)
        if len(self._layers) - 1 in batch.layers:
            return self._norm(x, residual)
        return residual.add_(x)
