"""A kernel takes an activation's place only if it computes the same."""

import pytest
import torch
from torch import nn
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from hocket.models.hosted.experts import fused_activation
from hocket.models.kernels.experts import SQUARED_RELU, SWIGLU, ExpertActivation
from hocket.models.kernels.ops import GELU_TANH


def experts(act_fn=None, apply_gate=_default_apply_gate, **attributes):
    module = nn.Module()
    module.gate_up_proj = nn.Parameter(torch.empty(2, 16, 4, device="meta"))
    module.act_fn = act_fn
    module.has_gate = apply_gate is not None
    module._apply_gate = apply_gate and apply_gate.__get__(module)
    vars(module).update(attributes)
    return module


def clamped_after_silu(module, x):
    gate, up = x.chunk(2, 1)
    return nn.functional.silu(gate).clamp(max=module.limit) * up.clamp(-module.limit, module.limit)


def test_the_usual_activations_are_fused():
    assert fused_activation(experts(nn.SiLU()), 16) == SWIGLU
    gelu = ExpertActivation(GELU_TANH.linear, GELU_TANH.cubic)
    assert fused_activation(experts(nn.GELU("tanh")), 16) == gelu
    gpt_oss = experts(apply_gate=GptOssExperts._apply_gate, alpha=1.702, limit=7.0)
    assert fused_activation(gpt_oss, 16) == ExpertActivation(1.702, 0, 7, 1, interleaved=True)
    ungated = experts(lambda x: x.relu().square(), apply_gate=None)
    del ungated.gate_up_proj
    assert fused_activation(ungated, 16) == SQUARED_RELU


@pytest.mark.parametrize(
    "module",
    [
        experts(nn.GELU()),
        experts(nn.PReLU(device="meta")),
        experts(lambda x: nn.functional.silu(x.clamp(max=500))),
        experts(apply_gate=clamped_after_silu, limit=7.0),
    ],
    ids=["exact gelu", "learned", "a high limit", "a later limit"],
)
def test_a_likeness_is_not(module):
    assert fused_activation(module, 16) is None
