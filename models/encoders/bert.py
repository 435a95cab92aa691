"""A `Model` that only encodes: BERT, RoBERTa and XLM-R, with or without a head that ranks pairs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.caches import Paged
from hocket.models.encoders import attention
from hocket.models.encoders.placement import Placement
from hocket.models.hosted.forward import hosted
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights


class Encoder:
    capturable = False

    def __init__(
        self, module: Any, info: ModelInfo, weights: Weights, part: Partition, max_len: int
    ) -> None:
        """`module` is from `build_encoder`, and is changed."""
        (cache,) = info.caches
        assert isinstance(cache, Paged)
        self.sparsity = DoubleSparsity(weights.ops, info, part)
        self._ops = weights.ops
        self._module = module
        self._trunk = module.base_model
        self._config = module.config
        if not info.ranks_pairs:
            self._trunk.pooler = None
        placement = Placement(weights, module, part, cache)
        placement.place_vocabulary(module.get_input_embeddings().weight)
        placement.place()
        # It reads the first row of what it is given, so it must not see a packed step.
        self._pooler = self._trunk.pooler
        self._trunk.pooler = None
        attend = partial(attention.attend_both_ways, self._ops, attention.no_bias)
        for each in attention.attention_modules(module):
            attention.answer(each, attend)

    async def embed(self, batch: Batch, collectives: Collectives) -> Tensor:
        raise NotImplementedError("an encoder takes no embeddings")

    async def forward(self, batch: Batch, collectives: Collectives) -> Tensor:
        assert batch.marks is not None
        segments = batch.marks.segments.clamp(max=self._config.type_vocab_size - 1)

        def work() -> Tensor:
            result = self._trunk(
                input_ids=batch.ids.unsqueeze(0),
                token_type_ids=segments.unsqueeze(0),
                position_ids=self._positions(batch).unsqueeze(0),
            )
            return result.last_hidden_state[0]

        return await hosted(self._ops, batch, collectives, work)

    async def logits(
        self, hidden: Tensor, collectives: Collectives, adapters: Tensor | None = None
    ) -> Tensor:
        """Prompts' first rows -> their scores, [rows, 1]"""

        def work() -> Tensor:
            prompts = hidden.unsqueeze(1)
            return self._module.classifier(self._pooler(prompts) if self._pooler else prompts)

        return (await hosted(self._ops, None, collectives, work, adapters)).float()

    def fit_kv_scales(self, layers: range) -> None:
        raise NotImplementedError("an encoder's pool is never in fp8")

    def _positions(self, batch: Batch) -> Tensor:
        """RoBERTa counts from its padding token's id on, and does not count that token."""
        if self._config.model_type == "bert":
            return batch.positions
        padding = self._config.pad_token_id
        counted = (batch.ids != padding).long()
        so_far = counted.cumsum(0)
        first_rows = (torch.arange(len(batch), device=counted.device) - batch.positions).clamp(
            min=0
        )
        return (so_far - (so_far - counted)[first_rows]) * counted + padding
