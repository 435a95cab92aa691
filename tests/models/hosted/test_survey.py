"""What a dry run finds out about a model, and how it is divided among ranks."""

import json

import pytest
import torch
from transformers.masking_utils import sliding_window_causal_mask_function
from transformers.models.llama import modeling_llama

from hocket.models.caches import Paged, State
from hocket.models.hosted.describe import describe_hosted
from hocket.models.hosted.linear import Share
from hocket.models.hosted.masks import make_mask
from hocket.models.hosted.mlps import gated_mlps
from hocket.models.hosted.sharding import shard
from hocket.models.hosted.structure import Structure
from hocket.models.hosted.survey import Survey
from hocket.models.kernels.ops import GELU_TANH
from hocket.models.layers import MlpForm
from hocket.models.partition import partition
from hocket.models.weights.checkpoint import Checkpoint
from tests.support.tiny_configs import tiny_config


def info_of(model_type, **changes):
    config = json.loads(tiny_config(model_type, **changes).to_json_string())
    return describe_hosted(Checkpoint("tiny", None, frozenset()), config, False)


def structure_of(model_type, **changes):
    return Structure(Survey(info_of(model_type, **changes).spec))


def sharding_of(model_type, rank=1, size=2):
    info = info_of(model_type)
    return shard(Structure(Survey(info.spec)), partition(info, rank, size))


def test_windows_and_chunks_are_read_from_the_masks():
    sliding = info_of("gpt_oss", sliding_window=5000).caches
    assert {(cache.window, cache.chunked) for cache in sliding} == {(5000, False), (0, False)}
    chunked = info_of("llama4_text", attention_chunk_size=8192).caches
    assert {(cache.window, cache.chunked) for cache in chunked} == {(8192, True), (0, False)}


def test_a_delta_net_keeps_its_convolution_and_its_state_by_key_head():
    convolution, scan = info_of("qwen3_next").caches[:2]
    config = tiny_config("qwen3_next")
    assert isinstance(convolution, State) and isinstance(scan, State)
    assert convolution.heads == scan.heads == config.linear_num_key_heads
    head = config.linear_key_head_dim * config.linear_value_head_dim
    assert scan.heads * scan.values == config.linear_num_value_heads * head


def test_layers_that_share_keys_share_a_cache_and_a_stage():
    config = tiny_config("gemma4_text")
    info = info_of("gemma4_text")
    assert all(isinstance(cache, Paged) for cache in info.caches)
    assert len(info.caches) == config.num_hidden_layers - config.num_kv_shared_layers
    assert info.cuts == (1, 2)
    assert "prompt_embeds" in info.limits


def test_a_fused_projection_computes_only_a_ranks_heads():
    config = tiny_config("phi3")
    dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    shares = sharding_of("phi3").shares
    heads = [(2, 4), (5, 6), (7, 8)]  # the second half of 4 queries, 2 keys and 2 values
    outputs = tuple(range(start * dim, stop * dim) for start, stop in heads)
    assert shares["model.layers.0.self_attn.qkv_proj"] == Share(outputs=outputs)
    assert shares["model.layers.0.self_attn.o_proj"] == Share(inputs=outputs[0])


def test_what_a_norm_across_heads_needs_stays_whole():
    shares = sharding_of("olmo2").shares
    assert "model.layers.0.self_attn.q_proj" not in shares
    assert shares["model.layers.0.self_attn.v_proj"].outputs
    bitnet = sharding_of("bitnet")  # It norms what leaves the attention.
    assert bitnet.summed and "model.layers.0.self_attn.o_proj" not in bitnet.shares


@pytest.mark.parametrize("model_type", ["phimoe", "llama4_text", "hunyuan_v1_moe"])
def test_a_router_stays_whole(model_type):
    assert not [name for name in sharding_of(model_type).shares if name.endswith(("router", "wg"))]


def test_a_relu_hides_no_dependency(monkeypatch):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(self.up_proj(x) + torch.relu(-gate.flip(-1)) + gate)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert "model.layers.0.mlp.gate_proj" not in sharding_of("llama").shares


def mlp_forms(model_type, **changes):
    return set(gated_mlps(Survey(info_of(model_type, **changes).spec)).values())


def test_only_a_gate_that_a_kernel_computes_is_fused(monkeypatch):
    assert mlp_forms("llama") == {MlpForm()}
    assert mlp_forms("gemma3_text") == {MlpForm(activation=GELU_TANH)}
    assert mlp_forms("lfm2") == {MlpForm("w1", "w3", "w2")}
    for activation in "gelu", "quick_gelu", "relu":
        assert not mlp_forms("llama", hidden_act=activation)

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    assert not mlp_forms("llama")


def test_a_read_of_values_is_seen():
    assert structure_of("jetmoe").survey.unmasked.reads_values
    assert not structure_of("granitemoe").survey.unmasked.reads_values


def test_angles_that_each_forward_computes_on_the_host_rule_out_graphs():
    assert not structure_of("phimoe").survey.capturable
    assert structure_of("llama4_text").survey.capturable


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("bloom", "does not go through"),
        ("deepseek_v32", "sparse attention"),
        ("deepseek_v4", "compressed attention"),
        ("doge", "mask or bias of its own"),
        ("roberta", "numbers its positions"),
        ("zaya", "mixes tokens"),
    ],
)
def test_what_the_hooks_cannot_run_is_named(model_type, reason):
    with pytest.raises(NotImplementedError, match=reason):
        info_of(model_type)


def test_attention_that_does_more_than_it_tells_the_hook_is_refused(monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def sharper(module, query, *args, **kwargs):
        return eager(module, query * 1.01, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    with pytest.raises(NotImplementedError, match="more than a softmax"):
        info_of("llama")


def test_rows_taken_for_positions_are_refused_though_only_far_ones_matter(monkeypatch):
    forward = modeling_llama.LlamaModel.forward

    def sharper_from_500(self, input_ids, inputs_embeds=None, **kwargs):
        far = torch.arange(input_ids.shape[1]).unsqueeze(1) >= 500
        return forward(self, inputs_embeds=self.embed_tokens(input_ids) * (1 + far), **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", sharper_from_500)
    with pytest.raises(NotImplementedError, match="counts its input's rows"):
        info_of("llama")


def test_a_window_that_the_mask_is_not_told_of_is_not_taken_for_full_attention():
    mask = make_mask(sliding_window_causal_mask_function(100_000))
    with pytest.raises(NotImplementedError, match="neither causal"):
        mask.fit(Paged(layer=0, heads=1, head_dim=8, query_heads=1))


def test_a_table_of_positions_ends_the_context():
    info = info_of("whisper", is_encoder_decoder=False, max_target_positions=448)
    assert info.max_positions == 448


def test_a_matrix_with_a_second_name_stays_whole(monkeypatch):
    init = modeling_llama.LlamaAttention.__init__

    def aliased(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.out = self.o_proj

    monkeypatch.setattr(modeling_llama.LlamaAttention, "__init__", aliased)
    sharding = sharding_of("llama")
    assert sharding.summed and "model.layers.0.self_attn.o_proj" not in sharding.shares


def test_a_maximum_hides_no_dependency(monkeypatch):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(self.up_proj(x) * gate / gate.max())

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    monkeypatch.setattr("hocket.models.hosted.structure.mixes_rows", lambda *_: False)
    assert "model.layers.0.mlp.gate_proj" not in sharding_of("llama").shares


def test_longrope_has_the_positions_in_which_its_angles_do_not_change():
    config = tiny_config("phi3")
    pairs = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads) // 2

    def limit(short):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [2.0] * pairs}
        return info_of(
            "phi3",
            max_position_embeddings=256,
            original_max_position_embeddings=64,
            rope_parameters=rope | {"short_factor": [short] * pairs},
        )

    assert limit(1.0).max_positions == 64
    assert "LongRoPE" in limit(1.0).limits["max_model_len"]
    assert limit(2.0).max_positions == 256
