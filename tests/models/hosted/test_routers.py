"""A router gives way to the fused one only if that computes the same, and nothing else is used."""

import pytest
import torch
from transformers.models.glm4_moe import modeling_glm4_moe as glm

from hocket.models.hosted.routers import routers
from hocket.models.hosted.spec import HostedSpec
from hocket.models.hosted.survey import Survey
from hocket.models.kernels.cpu.ops import CpuOps
from tests.support.tiny_configs import FULL, SLIDING, tiny_config


def forms(model_type, **changes):
    config = tiny_config(model_type, num_hidden_layers=2, **changes)
    survey = Survey(HostedSpec(config=config.to_json_string(use_diff=False)))
    return list(routers(survey, CpuOps(torch.float32)).values())


def glm_forms(**changes):
    sizes = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2}
    return forms("glm4_moe", first_k_dense_replace=1, **sizes | changes)


@pytest.mark.parametrize("normalise", [True, False])
def test_a_grouped_router_is_found_with_its_settings(normalise):
    (form,) = glm_forms(norm_topk_prob=normalise, routed_scaling_factor=2.5)
    routing = form.routing
    assert (routing.sigmoid, routing.normalise, routing.scale) == (True, normalise, 2.5)
    assert (routing.groups, routing.top_groups, form.in_fp32) == (4, 2, True)


def test_logits_in_16_bits_stay_so():
    assert [form.in_fp32 for form in forms("gpt_oss")] == [False, False]


def test_a_router_that_computes_otherwise_keeps_its_code(monkeypatch):
    own = glm.Glm4MoeTopkRouter.forward
    monkeypatch.setattr(glm.Glm4MoeTopkRouter, "forward", lambda self, x: own(self, x * 1.01))
    assert not glm_forms()


def test_a_router_whose_logits_are_used_keeps_its_code(monkeypatch):
    def forward(self, x):
        logits, shares, chosen = self.gate(x)
        return self.experts(x[0], chosen, shares)[None] * logits[:, :1]

    monkeypatch.setattr(glm.Glm4MoeMoE, "forward", forward)
    assert not glm_forms()


def test_a_router_with_a_layer_keeps_its_code_up_to_the_logits():
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    layers = {"layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
    found = forms("gemma4_text", moe_intermediate_size=32, **experts, **layers)
    assert [(form.layer, form.routing.top_k) for form in found] == [("proj", 2)] * 2


def test_a_router_may_read_its_layers_attributes():
    assert [form.layer for form in forms("hunyuan_v1_moe")] == ["wg", "wg"]
