"""An `EncoderDecoder`: T5, BART or Whisper.

A sequence's first pages hold its source. In each decoder layer's cache they have the keys and
values of cross-attention, and the later pages those of self-attention.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.caches import Paged
from hocket.models.encoders import attention
from hocket.models.encoders.mel import LogMel
from hocket.models.encoders.placement import Placement
from hocket.models.hosted.calls import running
from hocket.models.hosted.forward import hosted
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights

_HEAD_BIAS = "final_logits_bias"  # BART's


class Seq2Seq:
    capturable = True

    def __init__(
        self, module: Any, info: ModelInfo, weights: Weights, part: Partition, max_len: int
    ) -> None:
        """`module` is from `build_encoder`, and is changed."""
        cache = info.caches[0]
        assert isinstance(cache, Paged)
        self.sparsity = DoubleSparsity(weights.ops, info, part)
        self._ops = weights.ops
        self._module = module
        self._encoder = module.get_encoder()
        self._decoder = module.get_decoder()
        self._heads = cache.held(part.rank, part.size)
        self._head_dim = cache.head_dim
        self._mel = LogMel(module.config, weights.ops.device) if info.source == "audio" else None
        placement = Placement(weights, module, part, cache)
        embedding = module.get_input_embeddings().weight
        head = module.get_output_embeddings().weight
        for weight in [embedding] if head is embedding else [embedding, head]:
            placement.place_vocabulary(weight)
        placement.place()
        weights.zero_if_absent.add(_HEAD_BIAS)
        # The decoder's code is given a source of one row, and cross-attention ignores it.
        self._no_source = weights.zeros(1, 1, info.hidden_size)
        self._no_keys = weights.zeros(1, 1, len(self._heads) * cache.head_dim)
        self._cross_projections: list[tuple[Any, Any]] = []
        for each in attention.attention_modules(module):
            each.num_heads = len(self._heads)  # Whisper's takes its keys' shape from this.
        self._hook_encoder()
        self._hook_decoder()

    async def embed(self, batch: Batch, collectives: Collectives) -> Tensor:
        raise NotImplementedError("an encoder-decoder takes no embeddings")

    async def encode(self, batch: Batch, collectives: Collectives) -> Tensor:
        def work() -> Tensor:
            if self._mel:
                assert batch.audio is not None
                result = self._encoder(self._mel(batch.audio).to(self._ops.dtype))
            else:
                result = self._encoder(input_ids=batch.ids.unsqueeze(0))
            hidden = result.last_hidden_state.flatten(0, 1)
            for cache, projections in enumerate(self._cross_projections):
                keys, values = (
                    each(hidden).view(len(batch), -1, self._head_dim) for each in projections
                )
                self._ops.store(keys, values, batch, cache)
            return hidden

        return await hosted(self._ops, batch, collectives, work)

    async def forward(self, batch: Batch, collectives: Collectives) -> Tensor:
        def work() -> Tensor:
            result = self._decoder(
                input_ids=batch.ids.unsqueeze(0),
                encoder_hidden_states=self._no_source,
                use_cache=False,
            )
            return result.last_hidden_state[0]

        return await hosted(self._ops, batch, collectives, work)

    async def logits(
        self, hidden: Tensor, collectives: Collectives, adapters: Tensor | None = None
    ) -> Tensor:
        module = self._module
        if getattr(module.config, "scale_decoder_outputs", False):
            hidden = hidden * module.config.d_model**-0.5
        head = partial(module.get_output_embeddings(), hidden)
        logits = (await hosted(self._ops, None, collectives, head, adapters)).float()
        return logits.add_(module.final_logits_bias) if hasattr(module, _HEAD_BIAS) else logits

    def fit_kv_scales(self, layers: range) -> None:
        raise NotImplementedError("an encoder-decoder's pool is never in fp8")

    def _hook_encoder(self) -> None:
        modules = attention.attention_modules(self._encoder)
        attend = partial(attention.attend_both_ways, self._ops, self._bias_of(modules[0]))
        for each in modules:
            attention.answer(each, attend)
        if not self._mel:  # Each window of audio has all the positions, in their order.
            _hook_positions(self._encoder, is_decoder=False)

    def _hook_decoder(self) -> None:
        modules = attention.attention_modules(self._decoder)
        bias = self._bias_of(modules[0])
        for cache, (own, cross) in enumerate(zip(modules[::2], modules[1::2], strict=True)):
            attention.answer(own, partial(attention.attend_to_reply, self._ops, cache, bias))
            attention.answer(cross, partial(attention.attend_to_source, self._ops, cache))
            names = ("k", "v") if hasattr(cross, "k") else ("k_proj", "v_proj")
            keys, values = map(cross.get_submodule, names)
            self._cross_projections.append((keys.forward, values.forward))
            for projection in keys, values:
                projection.forward = lambda _: self._no_keys
        _hook_positions(self._decoder, is_decoder=True)

    def _bias_of(self, first: Any) -> attention.Bias:
        """In T5, a stack's first layer has the bias of all its layers."""
        if not hasattr(first, "relative_attention_bias"):
            return attention.no_bias
        far = first.relative_attention_max_distance
        buckets = first._relative_position_bucket(
            torch.arange(-far, far + 1),
            bidirectional=not first.is_decoder,
            num_buckets=first.relative_attention_num_buckets,
            max_distance=far,
        ).to(self._ops.device)
        first.compute_bias = lambda *_, **__: buckets  # It is only passed on to the hook.
        table = first.relative_attention_bias.weight[:, self._heads.start : self._heads.stop]

        def bias(batch: Batch) -> Tensor:
            if first not in batch.memo:
                batch.memo[first] = table[buckets].T.float().contiguous()
            return batch.memo[first]

        return bias


def _hook_positions(stack: Any, is_decoder: bool) -> None:
    """The stack's own code would count a packed step's rows."""
    if table := getattr(stack, "embed_positions", None):
        table.forward = partial(_embed_positions, table, is_decoder)


def _embed_positions(table: Any, is_decoder: bool, *_: Any, **__: Any) -> Tensor:
    batch = running().batch
    positions = batch.positions - batch.marks.decoder_starts if is_decoder else batch.positions
    # The steps that a shard times and warms up with have no source, and may run past the table.
    rows = (positions + getattr(table, "offset", 0)).clamp(max=len(table.weight) - 1)
    return table.weight[rows].unsqueeze(0)
