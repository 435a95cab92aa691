"""A `Model` made of transformers' module, with its hooks answered by one rank."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hocket.models.batch import Batch, Collectives
from hocket.models.caches import Paged
from hocket.models.hosted import stages
from hocket.models.hosted.attention import PagedAttention
from hocket.models.hosted.forward import Hook, HostedForward
from hocket.models.hosted.placement import Placement
from hocket.models.hosted.redirect import redirect
from hocket.models.hosted.sharding import heads_held, shard
from hocket.models.hosted.spec import HostedSpec
from hocket.models.hosted.structure import HookCall, Structure
from hocket.models.hosted.survey import Survey
from hocket.models.model import ModelInfo
from hocket.models.partition import Partition
from hocket.models.sparsity import DoubleSparsity
from hocket.models.weights.bindings import Weights

if TYPE_CHECKING:  # It needs Triton.
    from hocket.models.hosted.fusion import Fusion


class HostedModel:
    def __init__(
        self,
        module: Any,
        info: ModelInfo,
        weights: Weights,
        part: Partition,
        max_len: int,
        eager: bool = False,
    ) -> None:
        """`module` is from `build_module`, and is changed. If `eager`, no kernel is generated."""
        assert isinstance(info.spec, HostedSpec)
        self._ops = weights.ops
        self._module = module
        self._has_spans = bool(info.vision and info.vision.span)
        self._has_grids = bool(info.vision and info.vision.unit == "patches")
        self.sparsity = DoubleSparsity(weights.ops, info, part)
        # A draft model is given the target's whole context, and may have a table of positions.
        self._last_position = info.max_positions - 1 if max_len > info.max_positions else None
        structure = Structure(Survey(info.spec))
        sharding = shard(structure, part)
        self.capturable = structure.survey.capturable
        # Fused sums have no fixed order, and a checkpoint's own code may pass torch's modes by.
        is_plain = eager or weights.ops.batch_invariant or info.spec.code is not None
        # Without graphs a step waits for the host, which fusion gives more to do.
        self.fuses = weights.ops.device.type != "cpu" and self.capturable and not is_plain
        self._trunk_result = type(structure.trunk_result)
        placement = Placement(weights, module, structure, sharding.shares, part, info.headless)
        self._experts = placement.experts
        self._hooks = [
            self._hook(weights, structure, call, part, call.node in sharding.summed)
            for call in structure.hook_calls
        ]
        for name in {node.name for node in structure.trace.attentions}:
            redirect(module.get_submodule(name), self._ops, name in structure.given_positions)
        stages.gate(module, structure, placement.mlps, part.size)

    async def embed(self, batch: Batch, collectives: Collectives) -> Tensor:
        work = partial(self._module.get_input_embeddings(), batch.ids)
        return await self._forward(batch, collectives).run(work)

    async def forward(self, batch: Batch, collectives: Collectives) -> Tensor:
        inputs = {"input_ids": batch.ids.unsqueeze(0)}
        if batch.hidden is not None and not batch.layers.start:
            inputs = {"inputs_embeds": batch.hidden.unsqueeze(0)}
        positions = batch.rope_positions.unsqueeze(0)
        if batch.marks and self._has_grids:
            positions = (positions + batch.marks.rope_shifts).unsqueeze(1)
        if self._last_position is not None:
            positions = positions.clamp(max=self._last_position)

        def work() -> Tensor:
            try:
                self._module.forward(**inputs, position_ids=positions, use_cache=False)
            except stages.Finished as finished:
                return finished.hidden[0].to(self._ops.dtype).contiguous()
            raise AssertionError("the forward passed its trunk by")

        return await self._forward(batch, collectives, self._fusion()).run(work)

    async def logits(
        self, hidden: Tensor, collectives: Collectives, adapters: Tensor | None = None
    ) -> Tensor:
        forward = self._forward(None, collectives)
        forward.adapters = adapters
        forward.trunk_result = self._trunk_result(last_hidden_state=hidden.unsqueeze(0))
        ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)

        def work() -> Tensor:
            return self._module.forward(input_ids=ids, use_cache=False).logits[0].float()

        return await forward.run(work)

    def fit_kv_scales(self, layers: range) -> None:
        for hook in self._hooks:
            if hook.attention and hook.layer in layers:
                hook.attention.fit_kv_scales()

    def _fusion(self) -> "Fusion | None":
        if not self.fuses:
            return None
        from hocket.models.hosted.fusion import Fusion

        return Fusion(self._ops.device)

    def _forward(
        self, batch: Batch | None, collectives: Collectives, fusion: "Fusion | None" = None
    ) -> HostedForward:
        first = batch.layers.start if batch else 0
        hooks = (hook for hook in self._hooks if hook.layer >= first)
        return HostedForward(self._ops, hooks, self._experts, batch, collectives, fusion)

    def _hook(
        self, weights: Weights, structure: Structure, call: HookCall, part: Partition, summed: bool
    ) -> Hook:
        cache = structure.caches[call.index]
        groups = cache.held(part.rank, part.size)
        attention = None
        channels = None
        if isinstance(cache, Paged):
            storing = next(each for each in structure.hook_calls if each.index == call.index)
            weights = weights.only_if(call.layer in part.layers)
            name = storing.node.name
            attention = PagedAttention(
                weights, name, call.index, cache, call.stores, part, self.sparsity, self._has_spans
            )
        elif call.channels is not None and cache.heads > 1:
            # Even a lone rank keeps them in the order of the heads, which is how they move.
            channels = torch.as_tensor(heads_held(structure, call, part), device=self._ops.device)
        return Hook(call.node.kind, call.layer, call.index, summed, groups, attention, channels)
