"""Stored tensors reach a hosted model's own names as `from_pretrained` brings them there."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hocket import CheckpointError
from hocket.models.hosted.build import build_module
from hocket.models.hosted.spec import HostedSpec
from hocket.models.hosted.stored import HostedNaming
from hocket.models.weights import buckets
from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.reader import Reader, open_tensors
from hocket.models.weights.update import Update
from tests.support import tiny_models
from tests.support.checkpoints import edited
from tests.support.rewrites import FILE, with_tensors

# Between them these rename, stack, join and split.
CONVERTED = ["nemotron_h", "glm4_moe", "olmo_hybrid", "hrm_text"]
OTHERS = [
    "gemma3",
    "ergo",
    "inkling2_text",
    "inkling2_loop_text",
    "lara_mini",
    "qwen4_exp_text",
    "zamba2",
]
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def module_of(folder):
    return build_module(HostedSpec(config=Path(folder, "config.json").read_text()))


def outer_thirds(size):
    return range(size - size // 3, size), range(size // 3 + 1)


def bound(module):
    """Weights that hold some of each tensor's first two dimensions, and what is written there."""
    weights = Weights(None)
    weights.naming = HostedNaming(module)
    weights.dtype = torch.float32
    weights.holds_head = True
    written = {}
    for name, tensor in module.state_dict().items():
        if name not in weights.naming.ties:
            part = map(outer_thirds, tensor.shape[:2])
            weights.bind(
                name, tensor.shape, lambda t, n=name: written.update({n: t.clone()}), *part
            )
    return weights, written


def read(folder):
    weights, written = bound(module_of(folder))
    with open_tensors(Checkpoint.open(folder)) as stored:
        reader = Reader(stored, weights.naming)
        reader.check_names(weights)
        reader.write(weights, check_values=True)
    return written


def sent(folder, named):
    weights, written = bound(module_of(folder))
    update = Update(weights)
    for bucket in buckets.buckets(named, weights.naming):
        update.add(bucket)
    update.check()
    update.write()
    update.close()
    return written


def assert_slices_of(state, written):
    assert written
    for name, tensor in written.items():
        expected = state[name]
        for dim, size in enumerate(expected.shape[:2]):
            index = torch.tensor([i for span in outer_thirds(size) for i in span])
            expected = expected.index_select(dim, index)
        assert torch.equal(tensor, expected), name


@pytest.mark.parametrize(
    "model_type",
    [*CONVERTED, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in OTHERS)],
)
def test_slices_are_transformers_own_from_files_and_from_tensors(model_type, tmp_path, monkeypatch):
    if model_type not in tiny_models.CAUSAL_TYPES:
        pytest.skip("this version of transformers lacks it")
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    folder = tiny_models.checkpoint(model_type)
    model = type(module_of(folder)).from_pretrained(folder)
    state = model.state_dict()
    model.save_pretrained(tmp_path, save_original_format=False)
    written = read(folder)
    assert_slices_of(state, written)
    for other in (
        read(str(tmp_path)),
        sent(folder, state.items()),
        sent(folder, iter(load_file(Path(folder, FILE)).items())),
    ):
        assert other.keys() == written.keys()
        assert_slices_of(state, other)


def test_gpt2_is_stored_without_its_prefix_and_with_its_masks(tmp_path):
    def as_published(stored):
        for name in list(stored):
            stored[name.removeprefix("transformer.")] = stored.pop(name)
        stored["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
        stored["h.0.attn.masked_bias"] = torch.tensor(-1e4)

    model = tiny_models.checkpoint("gpt2")
    published = read(with_tensors(edited(model, tmp_path), as_published))
    torch.testing.assert_close(published, read(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "old", "new"),
    [
        ("gemma3", "language_model.", ""),
        ("gemma3_text", "model.", "language_model.model."),
        ("llama4", "language_model.", ""),
        ("qwen3_5_moe", "model.language_model.", "model."),
    ],
)
def test_a_text_model_is_found_with_or_without_a_wrappers_prefix(tmp_path, model_type, old, new):
    def move(stored):
        moved = [name for name in stored if name.startswith(old)]
        assert moved
        for name in moved:
            stored[new + name.removeprefix(old)] = stored.pop(name)

    model = tiny_models.checkpoint(model_type)
    found = read(with_tensors(edited(model, tmp_path), move))
    torch.testing.assert_close(found, read(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(EXPERT.format(2)), f"lacks the tensor {EXPERT.format(2)}"),
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t[EXPERT.format(0)].fill_(torch.nan), f"{EXPERT.format(0)} holds NaN"),
        (lambda t: t.update({EXPERT.format(0): torch.ones(3, 3)}), f"{EXPERT.format(0)} has shape"),
        (lambda t: t.update({EXPERT.format(99): torch.ones(3)}), f"no layer.*{EXPERT.format(99)}"),
        (lambda t: t.update({"model.norm.bias": torch.ones(3)}), "no layer.*model.norm.bias"),
        (lambda t: t.update({"model.layers.1.mlp.experts.gate_up_proj": torch.ones(3)}), "as both"),
    ],
)
def test_a_faulty_tensor_is_named_as_it_is_stored(tmp_path, change, message):
    folder = with_tensors(edited(tiny_models.checkpoint("glm4_moe"), tmp_path), change)
    with pytest.raises(CheckpointError, match=message):
        read(folder)


def test_a_draft_layer_after_the_last_is_a_spare(tmp_path):
    model = tiny_models.checkpoint("glm4_moe")
    layers = module_of(model).config.num_hidden_layers
    draft = {f"model.layers.{layers}.eh_proj.weight": torch.ones(3)}
    folder = edited(model, tmp_path, num_nextn_predict_layers=1)
    assert (
        read(with_tensors(folder, lambda stored: stored.update(draft))).keys() == read(model).keys()
    )


def test_an_update_of_one_expert_names_what_its_stack_lacks():
    model = tiny_models.checkpoint("glm4_moe")
    one = load_file(Path(model, FILE))[EXPERT.format(0)]
    with pytest.raises(CheckpointError, match=f"the update lacks the tensor {EXPERT.format(1)}"):
        sent(model, [(EXPERT.format(0), one)])
