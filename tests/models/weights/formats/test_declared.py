import json

import pytest

from hocket import CheckpointError
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.likeness import difference
from tests.support.checkpoints import edited

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}


def compressed(weights=INT4, **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


@pytest.fixture
def described(tmp_path):
    def described(declared, **settings):
        config = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": declared}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return describe(Checkpoint.open(str(tmp_path)), **settings)

    return described


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        (GPTQ | {"bits": 3}, "gptq with 3 bits"),
        (GPTQ | {"bits": "4"}, "gptq with '4' bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        (GPTQ | {"dynamic": {"+:.*q_proj": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"group_size": 12}, "groups of 12"),
        (GPTQ | {"group_size": 0}, "0 is no size"),
        ({"quant_method": "gptq"}, "lacks 'bits'"),
        (AWQ | {"version": "gemv"}, "awq with version=gemv"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(ignore=["re:("]), "is broken"),
        ("awq", "not a dict"),
    ],
)
def test_what_is_not_read_is_refused_by_name(described, declared, cause):
    with pytest.raises(CheckpointError, match=cause):
        described(declared)


@pytest.mark.parametrize(
    ("declared", "bits"),
    [(None, 16), (FP8, 8.25), (GPTQ, 4.125), (AWQ, 4.1875), (compressed(), 4.5)],
)
def test_the_size_follows_from_the_config(described, declared, bits):
    info = described(declared)
    assert info.layer_bits == bits
    assert info.vocabulary_bits == 16


def test_the_setting_may_name_a_checkpoints_own_quantisation_but_no_other(described):
    for declared, name in (FP8, "fp8"), (AWQ, "awq"), (AWQ, "int4"):
        assert described(declared, quantization=name) == described(declared)
    with pytest.raises(CheckpointError, match=r"'int8' conflicts with .*\(awq\)"):
        described(AWQ, quantization="int8")
    with pytest.raises(CheckpointError, match="'awq': it is not quantised"):
        described(None, quantization="awq")


def test_a_declaration_that_plain_weights_have_outlived_quantises_nothing(llama, tmp_path):
    folder = edited(llama, tmp_path, quantization_config=FP8)
    assert describe(Checkpoint.open(folder)).quantisation is None


def test_the_config_says_which_random_weights_are_quantised(described):
    left_out = ["language_model.model.layers.1.self_attn*", "model.layers.2.mlp", "o_proj"]
    quantisation = described({"quant_algo": "NVFP4", "ignore": left_out}).quantisation
    layers = ["1.self_attn.q_proj", "2.mlp.up_proj", "3.self_attn.o_proj", "3.mlp.gate"]
    assert not any(quantisation.format_of(f"model.layers.{each}", 64) for each in layers)
    assert quantisation.format_of("model.layers.21.mlp.up_proj", 64).code == "e2m1"


def test_a_config_may_leave_out_a_kind_of_block_in_every_layer(described):
    left_out = {"modules_to_not_convert": ["self_attn", "mlp.shared_expert"]}
    quantisation = described(AWQ | left_out).quantisation
    assert not quantisation.format_of("model.layers.1.self_attn.q_proj", 64)
    assert not quantisation.format_of("model.layers.1.mlp.shared_expert.up_proj", 64)
    assert quantisation.format_of("model.layers.1.mlp.experts.0.up_proj", 64)


def test_an_update_is_plain_or_in_the_same_format(described):
    ours = described(GPTQ)
    assert difference(ours, described(None)) is None
    assert difference(ours, described(GPTQ | {"damp_percent": 0.1})) is None
    assert "groups of 64" in difference(ours, described(GPTQ | {"group_size": 64}))
    assert "gptq_v2" in difference(ours, described(GPTQ | {"checkpoint_format": "gptq_v2"}))
    assert "not plain weights" in difference(described(None), ours)
