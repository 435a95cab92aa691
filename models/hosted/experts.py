"""The experts hook. Every shard routes its tokens, and computes the experts that it holds."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from hocket.models.experts import Dispatch, StackedLinear, combine
from hocket.models.hosted.calls import running
from hocket.models.hosted.fused import is_silu
from hocket.models.hosted.linear import in_dtype
from hocket.models.partition import Partition
from hocket.models.weights.bindings import Weights
from hocket.models.weights.matrices import Source

NAME = "hocket"


def _mix(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return running().experts(module, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(NAME, _mix)


def hook_llama4(model: nn.Module) -> None:
    """Its own code passes the interface by, and multiplies every token by every expert."""
    for block in model.modules():
        if type(block).__name__ == "Llama4TextMoe":
            experts: Any = block.experts
            experts.has_gate = True
            experts.has_bias = False
            experts.is_transposed_unknown_to_peft = not getattr(experts, "is_transposed", False)
            experts.is_transposed = True
            experts._apply_gate = MethodType(_default_apply_gate, experts)
            block.forward = partial(_mix_llama4, block)


def _mix_llama4(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """A share scales what enters an expert, so each pair of token and expert is a row."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    chosen = logits.topk(block.top_k).indices
    pairs = (x.unsqueeze(1) * scores.gather(1, chosen).unsqueeze(2)).flatten(0, 1)
    chosen = chosen.view(-1, 1)
    results = _mix(block.experts, pairs, chosen, torch.ones_like(chosen, dtype=x.dtype))
    return block.shared_expert(x) + results.view(len(x), block.top_k, -1).sum(1), logits


def stacked_names(module: Any) -> tuple[str, str]:
    """The two parameters that hold a matrix for each expert."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _is_silu_gated(module: Any) -> bool:
    plain = module.has_gate and module._apply_gate.__func__ is _default_apply_gate
    return plain and is_silu(module.act_fn)


class Experts:
    """Biases and activations stay the module's own."""

    def __init__(self, weights: Weights, name: str, module: Any, part: Partition) -> None:
        self._ops = weights.ops
        self._module = module
        self.attention_ranks = part.attention_ranks
        up, down = stacked_names(module)
        count = len(getattr(module, down))
        self._dispatch = Dispatch(count, part, self._ops.device)
        self._held = self._dispatch.held
        self._up_bias = f"{up}_bias"
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        if _is_silu_gated(module):
            self._activate = self._ops.gate
        self._up = self._bind(weights, name, up)
        self._down = self._bind(weights, name, down)

    def __call__(
        self, x: Tensor, chosen: Tensor, shares: Tensor, adapters: Tensor | None
    ) -> Tensor:
        """[rows, hidden], [rows, chosen] twice and [rows] -> partial [rows, hidden]"""
        module = self._module
        experts = chosen.flatten()
        pairs = self._dispatch(chosen, adapters)
        inner = self._up(in_dtype(x, self._ops.dtype), pairs)
        if module.has_bias:
            inner = inner + getattr(module, self._up_bias)[experts]
        results = self._down(self._activate(inner), pairs)
        if module.has_bias:
            results = results + module.down_proj_bias[experts]
            shares = shares * ((chosen >= self._held.start) & (chosen < self._held.stop))
        if getattr(module, "has_post_expert_norm", False):
            results = module._apply_post_expert_norm(results, experts)
        return combine(results, shares)

    def _bind(self, weights: Weights, name: str, attribute: str) -> StackedLinear:
        transposed = self._module.is_transposed
        stack = getattr(self._module, attribute)
        shape = tuple((stack.mT if transposed else stack).shape)
        source = Source(f"{name}.{attribute}", shape, (self._held,), transposed=transposed)
        turned = getattr(self._module, "is_transposed_unknown_to_peft", False)
        held = len(self._held), shape[1], shape[2]
        return StackedLinear(weights, [source], held, attribute == "gate_up_proj", turned)
