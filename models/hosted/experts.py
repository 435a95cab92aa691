"""The experts hook. Every shard routes its tokens, and computes the experts that it holds."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from hocket.models.experts import StackedLinear
from hocket.models.hosted.calls import running
from hocket.models.hosted.linear import in_dtype
from hocket.models.kernels.experts import SQUARED_RELU, SWIGLU, ExpertActivation
from hocket.models.kernels.ops import GELU_TANH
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


def _own_activation(module: Any, x: Tensor) -> Tensor:
    activated: Tensor = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    return activated


def _likely_activations(module: Any) -> list[ExpertActivation]:
    if not module.has_gate:
        return [SQUARED_RELU]
    likely = [SWIGLU, ExpertActivation(GELU_TANH.linear, GELU_TANH.cubic)]
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", None))
    if isinstance(limit, int | float):
        likely.append(ExpertActivation(limit=float(limit)))
        if isinstance(alpha, int | float):
            clamped = partial(ExpertActivation, float(alpha), limit=float(limit), offset=1.0)
            likely += [clamped(interleaved=True), clamped()]  # gpt-oss's, and MiniMax's
    return likely


def fused_activation(module: Any, outputs: int) -> ExpertActivation | None:
    """One that computes what the module's own does of so many `outputs`, if there is any."""
    elsewhere = (*stacked_names(module), "post_expert_norm")
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if not all(name.startswith(elsewhere) for name in tensors):  # The activation may read it.
        return None
    scales = torch.logspace(-1, 4, 32, dtype=torch.float64)  # Large values show any limit.
    noise = torch.randn(len(scales), outputs, generator=torch.Generator().manual_seed(0))
    sample = noise * scales.unsqueeze(1)
    expected = _own_activation(module, sample.clone()).double()
    for activation in _likely_activations(module):
        found = activation(sample)
        if found.shape == expected.shape and torch.allclose(found, expected):
            return activation
    return None


class Experts:
    """Biases stay the module's own, and so does an activation that no kernel has."""

    def __init__(self, weights: Weights, name: str, module: Any, part: Partition) -> None:
        self._ops = weights.ops
        self._module = module
        self.attention_ranks = part.attention_ranks
        up, down = stacked_names(module)
        self._count = len(getattr(module, down))
        self._held = part.experts(self._count)
        self._up_bias = f"{up}_bias"
        self._fused = fused_activation(module, self._shape(up)[1])
        self._up = self._bind(weights, name, up)
        self._down = self._bind(weights, name, down)

    def __call__(
        self, x: Tensor, chosen: Tensor, shares: Tensor, adapters: Tensor | None
    ) -> Tensor:
        """[rows, hidden], [rows, top_k] twice and [rows] -> partial [rows, hidden]"""
        module = self._module
        ops = self._ops.experts
        up_bias = getattr(module, self._up_bias) if module.has_bias else None
        down_bias = module.down_proj_bias if module.has_bias else None
        pairs = ops.dispatch(in_dtype(chosen, torch.int64), self._held, self._count, adapters)
        inner = self._up(in_dtype(x, self._ops.dtype), pairs, up_bias, self._fused)
        if self._fused is None:
            inner = in_dtype(_own_activation(module, inner), self._ops.dtype)
        if not getattr(module, "has_post_expert_norm", False):
            return self._down(inner, pairs, down_bias, shares=shares)
        results = self._down(inner, pairs, down_bias)
        return ops.combine(module._apply_post_expert_norm(results, chosen.flatten()), pairs, shares)

    def _shape(self, attribute: str) -> tuple[int, ...]:
        """[experts, outputs, inputs]"""
        stack = getattr(self._module, attribute)
        return tuple((stack.mT if self._module.is_transposed else stack).shape)

    def _bind(self, weights: Weights, name: str, attribute: str) -> StackedLinear:
        transposed = self._module.is_transposed
        shape = self._shape(attribute)
        source = Source(f"{name}.{attribute}", shape, (self._held,), transposed=transposed)
        turned = getattr(self._module, "is_transposed_unknown_to_peft", False)
        held = len(self._held), shape[1], shape[2]
        return StackedLinear(weights, [source], held, attribute == "gate_up_proj", turned)
