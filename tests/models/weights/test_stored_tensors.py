"""Which stored tensors a load refuses."""

import pytest
import torch

from hocket import CheckpointError
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.update import Update
from tests.support.checkpoints import edited
from tests.support.loading import load
from tests.support.rewrites import with_tensors


def adding(model, folder, *names, **config):
    extra = {name: torch.ones(4) for name in names}
    return with_tensors(edited(model, folder, **config), lambda stored: stored.update(extra))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.k_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.61.input_layernorm.weight",
        "lm_head.bias",
        "projector.0.weight",
    ],
)
def test_a_tensor_that_no_layer_uses_is_named(llama, tmp_path, name):
    with pytest.raises(CheckpointError, match=f"no layer.*{name}"):
        load(adding(llama, tmp_path, name))


def test_a_config_with_too_few_layers_is_refused(llama, tmp_path):
    with pytest.raises(CheckpointError, match=r"model\.layers\.1\..* more"):
        load(edited(llama, tmp_path, num_hidden_layers=1))


def test_known_spares_and_other_shards_tensors_are_passed_over(tiny, tmp_path):
    model = tiny("deepseek")
    layers = describe(Checkpoint.open(model)).num_layers
    spares = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        f"model.layers.{layers}.eh_proj.weight",
        "mtp.fc.weight",
        "value_head.weight",
        "model.vision_tower.encoder.weight",
        "multi_modal_projector.linear_1.bias",
    ]
    folder = adding(model, tmp_path, *spares, num_nextn_predict_layers=1)
    assert load(folder, 1, 2, 1, 2).shapes == load(model).shapes
    with pytest.raises(CheckpointError, match="eh_proj"):
        load(adding(model, tmp_path, *spares, num_nextn_predict_layers=0))


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.nan, "NaN"), (-torch.inf, "infinite"), (1e5, r"1e\+05, which float16")],
)
def test_a_value_that_is_not_finite_in_the_dtype_is_named(llama, tmp_path, value, message):
    name = "model.layers.1.mlp.down_proj.weight"
    folder = edited(llama, tmp_path, dtype="float16")
    with_tensors(folder, lambda stored: stored[name][-1, -1:].fill_(value))
    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        load(folder, 1, 2)


def test_a_tensor_is_named_as_its_file_names_it(tiny, tmp_path):
    name = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    folder = edited(tiny("mixtral"), tmp_path)
    with pytest.raises(CheckpointError, match=f"{name} holds NaN"):
        load(with_tensors(folder, lambda stored: stored[name].fill_(torch.nan)))
    with pytest.raises(CheckpointError, match=f"as both .*{name}"):
        load(adding(tiny("mixtral"), tmp_path, "model.layers.0.mlp.experts.1.up_proj.weight"))


def renamed(model, folder, rename):
    def change(stored):
        for name in list(stored):
            stored[rename(name)] = stored.pop(name)

    return with_tensors(edited(model, folder), change)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "language_model.{}".format,
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: name.replace("model.", "model.text_model."),
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_a_model_is_found_under_the_prefixes_of_trainers_and_multimodal_models(
    tiny, tmp_path, rename
):
    model = tiny("mistral")
    assert load(renamed(model, tmp_path, rename)).shapes == load(model).shapes


def test_a_tied_tensor_may_be_stored_under_the_name_of_the_head(llama, tmp_path):
    folder = renamed(llama, tmp_path, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert load(folder).shapes == load(llama).shapes


def test_a_head_that_differs_in_one_row_is_untied_on_every_rank(llama, tmp_path):
    def add_head(stored):
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
        stored["lm_head.weight"][-1] += 1

    folder = with_tensors(edited(llama, tmp_path), add_head)
    for rank in range(2):
        assert "lm_head.weight" in load(folder, rank, 2).bindings
    for stage in range(2):
        Update(load(folder, 0, 1, stage, 2)).add(Checkpoint.open(folder))
    with pytest.raises(CheckpointError, match="tied"):
        Update(load(llama, 0, 1, 1, 2)).add(Checkpoint.open(folder))
