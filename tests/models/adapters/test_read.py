"""An adapter is the same however it comes, and nothing in it is ignored."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from hocket.models.adapters.read import read_adapter
from hocket.models.adapters.store import AdapterStore
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.loader import load_model
from hocket.models.partition import partition
from hocket.models.weights.bindings import AdapterRoom, Weights
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from tests.support import adapters
from tests.support.runners import settings_for

_Q = "base_model.model.model.layers.0.self_attn.q_proj"
_A = f"{_Q}.lora_A.weight"
_B = f"{_Q}.lora_B.weight"
_EMBEDDING = "base_model.model.model.embed_tokens"


@pytest.fixture(scope="module")
def info(llama):
    return settings_for(llama).model


@pytest.fixture(scope="module")
def load(llama, info):
    """Reads an adapter, and gives it to a shard."""
    weights = Weights(CpuOps(torch.float32))
    weights.adapter_room = AdapterRoom(1, 16)
    base = Checkpoint.open(llama)
    load_model(weights, info, partition(info, 0, 1), 16, base)

    def load(source, config=None):
        adapter = read_adapter(source, info, 16, config, base=base)
        AdapterStore(weights).load(1, adapter)
        return adapter

    return load


@pytest.fixture
def folder(llama, tmp_path):
    return Path(shutil.copytree(adapters.make(llama).folder, tmp_path / "adapter"))


@pytest.fixture
def tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.fixture
def config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_files_and_tensors_give_one_adapter(llama, load, folder, tensors, config):
    expected = load(folder)
    trained = adapters.wrapped(llama)
    own = [(name, each) for name, each in trained.named_parameters() if each.requires_grad]
    bare = {name.removeprefix("base_model.model."): each.numpy() for name, each in tensors.items()}
    assert load(iter(own), trained.peft_config["default"]) == expected
    assert load(bare, {"r": 4, "lora_alpha": 8}) == expected
    assert pickle.loads(pickle.dumps(expected)) == expected

    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (folder / "adapter_config.json").write_bytes(text.encode("utf-8-sig"))
    (folder / "adapter_model.safetensors").rename(folder / "elsewhere")
    torch.save(tensors, folder / "adapter_model.bin")
    assert load(str(folder)) == expected


def test_the_digest_covers_the_tensors_and_the_scale(load, tensors, config):
    variants = [
        (tensors, config),
        (tensors, config | {"lora_alpha": 9}),
        (tensors | {_A: tensors[_A].bfloat16()}, config),
    ]
    assert len({load(*each).digest for each in variants}) == 3


def test_all_of_pefts_defaults_are_accepted(load, tensors):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", lora_dropout=0.1)
    assert load(tensors, dataclasses.asdict(config)) == load(tensors, config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2]]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("peft_type", "ADALORA"),
        ("a_later_feature", 1),
        ("target_modules", ["q_proj"]),
        ("target_modules", ".*_attn.*"),
        ("exclude_modules", ["v_proj"]),
        ("lora_alpha", float("nan")),
        ("lora_alpha", None),
        ("lora_alpha", 1e40),
        ("rank_pattern", {"q_proj": 0}),
    ],
)
def test_a_setting_is_refused_by_its_name(load, tensors, config, key, value):
    with pytest.raises(CheckpointError, match=key):
        load(tensors, config | {key: value})


@pytest.mark.parametrize("init", ["corda", "astra", "lora_ga"])
def test_an_init_that_changed_the_base_is_accepted_once_converted(load, tensors, config, init):
    converted = config | {f"{init}_config": {"verbose": False}, "init_lora_weights": True}
    assert load(tensors, converted) == load(tensors, config)
    with pytest.raises(CheckpointError, match="init_lora_weights"):
        load(tensors, converted | {"init_lora_weights": init})


def test_another_method_is_refused_by_its_type_before_its_settings(load, tensors):
    with pytest.raises(CheckpointError, match="peft_type is 'IA3'"):
        load(tensors, dict(sorted(peft.IA3Config().to_dict().items())))


def test_tensors_of_layers_that_are_not_transformed_are_refused(load, tensors):
    config = {"r": 4, "target_modules": ["q_proj"], "layers_to_transform": 1}
    with pytest.raises(CheckpointError, match="layers_to_transform"):
        load({name: tensors[name] for name in (_A, _B)}, config)


def pair(module, outputs, inputs):
    factors = {"A": torch.ones(4, inputs), "B": torch.ones(outputs, 4)}
    return {f"{module}.lora_{side}.weight": each for side, each in factors.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({_B: None}, "lacks lora_B of model.layers.0.self_attn.q_proj"),
        ({_A: torch.ones(5, 72)}, r"shapes \(5, 72\) and \(72, 4\), but .* rank 4"),
        ({_A: torch.ones(4, 71)}, r"q_proj.weight make a weight of shape \(72, 71\)"),
        ({_A: torch.ones(4, 72, 1)}, "not that of a matrix"),
        ({_A: torch.ones(4, 72, dtype=torch.int8)}, "lora_A.weight is int8"),
        ({_A: [1.0]}, "lora_A.weight is not a tensor"),
        ({_B: torch.full([72, 4], torch.nan)}, "lora_B of .*q_proj.weight holds NaN"),
        ({f"{_Q}.lora_A.other.weight": torch.ones(4, 72)}, "there twice"),
        ({f"{_Q}.lora_B.bias": torch.ones(72)}, "lora_B.bias, which plain LoRA does not"),
        ({f"{_Q}.lora_magnitude_vector": torch.ones(72)}, "lora_magnitude_vector"),
        ({"model.norm.weight": torch.ones(72)}, "model.norm.weight, .* cannot replace"),
        (
            {f"{_EMBEDDING}.base_layer.weight": torch.ones(258, 72)},
            "embed_tokens.weight, .* cannot",
        ),
        (pair("model.layers.2.mlp.up_proj", 100, 72), "layers.2.* does not have"),
        (pair("model.norm", 72, 72), "model.norm.weight, which takes none"),
        (pair("model.layers.0.mlp.experts", 72, 72), "target_parameters"),
    ],
)
def test_a_tensor_is_refused_by_its_name(load, tensors, changes, message):
    changed = {name: each for name, each in (tensors | changes).items() if each is not None}
    with pytest.raises(CheckpointError, match=message):
        load(changed, {"r": 4})


def test_a_rank_beyond_the_limit_is_refused(info, folder):
    with pytest.raises(CheckpointError, match="needs max_lora_rank 4, not 3"):
        read_adapter(folder, info, 3)


def test_broken_sources_are_refused(llama, load, folder, tensors):
    def refused(source, message, config=None):
        with pytest.raises(CheckpointError, match=message):
            load(source, config)

    refused(tensors, "need its config")
    refused({}, "no lora_A", {"r": 4})
    refused(tensors, r"pass peft_config\['default'\]", {"default": peft.LoraConfig()})
    refused(7, "not int", {"r": 4})
    refused([tensors[_A]], "pairs of a name and a tensor", {"r": 4})
    refused(llama, "has no adapter_config.json")
    refused(folder / "nowhere", "does not exist")
    weights = folder / "adapter_model.safetensors"
    refused(weights, "holds it and its adapter_config.json")
    cut = weights.read_bytes()[:-9]
    weights.unlink()
    weights.write_bytes(cut)
    refused(folder, "adapter_model.safetensors of .* cut short")
    weights.unlink()
    refused(folder, "has no adapter_model.safetensors or adapter_model.bin")
    torch.save({"code": Path("x")}, folder / "adapter_model.bin")
    refused(folder, "holds more than tensors")
