"""`hf_overrides`, as transformers then reads the config."""

import pytest
import transformers

from hocket.models.native.families import read_spec
from hocket.models.overrides import added_keys, overridden

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SPELLINGS = {
    "old": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "new": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
}


def as_transformers_reads(config):
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 7.0}, LLAMA3 | {"rope_theta": 7.0}),
        ({"rope_parameters": {"rope_theta": 7.0}}, LLAMA3 | {"rope_theta": 7.0}),
        ({"rope_scaling": {"factor": 2.0}}, LLAMA3 | {"rope_theta": 500.0, "factor": 2.0}),
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 500.0}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, LINEAR | {"rope_theta": 500.0}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 500.0}),
        ({"rope_parameters": LINEAR, "rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
    ids=str,
)
def test_rope_changes_in_either_spelling(spelling, overrides, expected):
    config = overridden({"model_type": "llama"} | SPELLINGS[spelling], overrides)
    rope = read_spec(config).rope
    assert {key: getattr(rope, key) for key in expected} == expected
    theirs = as_transformers_reads(config).rope_parameters
    assert {key: theirs[key] for key in theirs.keys() - {"type"}} == expected


@pytest.mark.parametrize("saved_anew", [False, True])
@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({"rope_theta": 7.0}, (7.0, 8.0), (50.0, None)),
        ({"rope_scaling": LINEAR}, (500.0, 2.0), (50.0, None)),
        ({"rope_parameters": {"sliding_attention": LINEAR}}, (500.0, 8.0), (50.0, 2.0)),
        ({"rope_parameters": {"full_attention": LINEAR}}, (500.0, 2.0), (50.0, None)),
    ],
    ids=str,
)
def test_rope_that_differs_by_layer_type_changes_where_it_is_aimed(
    saved_anew, overrides, full, sliding
):
    stored = {
        "model_type": "gemma3_text",
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": LINEAR | {"factor": 8.0},
    }
    if saved_anew:
        stored = as_transformers_reads(stored).to_dict()
    rope = as_transformers_reads(overridden(stored, overrides)).rope_parameters
    found = {kind: (each["rope_theta"], each.get("factor")) for kind, each in rope.items()}
    assert found == {"full_attention": full, "sliding_attention": sliding}


def test_a_dict_merges_into_a_sub_config_and_replaces_anything_else():
    stored = {"vision_config": {"a": 1, "b": 2}, "id2label": {"0": "x", "1": "y"}}
    changed = overridden(stored, {"vision_config": {"b": 3}, "id2label": {"0": "z"}})
    assert changed == {"vision_config": {"a": 1, "b": 3}, "id2label": {"0": "z"}}
    assert stored["vision_config"] == {"a": 1, "b": 2}


def test_keys_of_the_text_model_reach_it_from_the_top():
    text = {"model_type": "llama", "max_position_embeddings": 64, "num_hidden_layers": 2}
    overrides = {
        "max_position_embeddings": 128,
        "rope_theta": 7.0,
        "text_config": {"num_hidden_layers": 1},
    }
    spec = read_spec(overridden({"model_type": "llava", "text_config": text}, overrides))
    assert spec.max_position_embeddings == 128
    assert spec.rope.rope_theta == 7.0
    assert spec.num_hidden_layers == 1


def test_dtype_changes_in_either_spelling():
    for stored in "dtype", "torch_dtype":
        for given in "dtype", "torch_dtype":
            config = overridden({"model_type": "llama", stored: "bfloat16"}, {given: "float16"})
            assert read_spec(config).dtype == "float16"


@pytest.mark.parametrize(
    "overrides", [{"rope_theta": 7.0}, {"rope_parameters": {"rope_theta": 7.0}}]
)
def test_theta_reaches_a_type_that_has_its_own_name_for_it(overrides):
    stored = {"model_type": "gpt_neox", "rotary_emb_base": 10000, "rotary_pct": 0.5}
    rope = as_transformers_reads(overridden(stored, overrides)).rope_parameters
    assert (rope["rope_theta"], rope["partial_rotary_factor"]) == (7.0, 0.5)


def test_a_key_that_the_config_lacks_is_noticed():
    stored = {"eos_token_id": 1, "text_config": {"sliding_window": 8}}
    overrides = {"eos_token_id": 2, "sliding_window": 4, "rope_theta": 7.0, "sliding_widow": 4}
    assert added_keys(stored, overrides) == ["sliding_widow"]
