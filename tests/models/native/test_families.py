import json

import pytest
import transformers
from msgspec.structs import asdict

from hocket.models.describe import describe
from hocket.models.native.families import FAMILIES, read_spec
from hocket.models.partition import partition
from hocket.models.weights.checkpoint import Checkpoint

SIZES = {
    "vocab_size": 1003,
    "hidden_size": 1024,
    "intermediate_size": 1001,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
}


def spec_of(folder, **config):
    (folder / "config.json").write_text(json.dumps(SIZES | config))
    return describe(Checkpoint.open(str(folder)), model_impl="native").spec


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]
)
def test_experts_and_latents_have_transformers_defaults(tmp_path, family):
    spec = spec_of(tmp_path, model_type=family, num_hidden_layers=4)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    ours = {"rms_norm_eps": spec.rms_norm_eps}
    for part in filter(None, [spec.mixture, spec.latent, spec.index]):
        ours |= asdict(part)
    shared = {name: getattr(theirs, name) for name in ours if hasattr(theirs, name)}
    assert len(shared) >= 2 and shared.items() <= ours.items()
    assert spec.max_position_embeddings == theirs.max_position_embeddings


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_what_a_config_leaves_out_is_as_transformers_assumes(tmp_path, family):
    spec = spec_of(tmp_path, model_type=family)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    for name in [
        "num_key_value_heads",
        "max_position_embeddings",
        "rms_norm_eps",
        "tie_word_embeddings",
    ]:
        assert getattr(spec, name) == getattr(theirs, name), name
    assert spec.head_dim == (getattr(theirs, "head_dim", None) or 16)
    assert spec.windows.get(0) == getattr(theirs, "sliding_window", None)
    assert spec.rope.rope_theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_a_config_that_gives_no_sizes_has_transformers_own(family):
    spec = read_spec({"model_type": family})
    theirs = transformers.AutoConfig.for_model(family)
    assert {name: getattr(spec, name) for name in SIZES} == {
        name: getattr(theirs, name) for name in SIZES
    }


ALTERNATING = ["full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("family", "config", "windows"),
    [
        ("llama", {}, [0, 0]),
        ("mistral", {}, [20, 20]),
        ("mistral", {"layer_types": ALTERNATING}, [0, 20]),
        ("mixtral", {"layer_types": ALTERNATING}, [20, 20]),
        ("qwen2", {"max_window_layers": 0}, [0, 0]),
        ("qwen2", {"use_sliding_window": True}, [0, 0]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [0, 20]),
        ("qwen3", {"use_sliding_window": True, "layer_types": ALTERNATING[::-1]}, [20, 0]),
        ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 1}, [20, 20]),
        ("qwen3_moe", {"sliding_window": 0}, [0, 0]),
    ],
)
def test_each_layer_declares_its_window(tmp_path, family, config, windows):
    spec = spec_of(tmp_path, model_type=family, **{"sliding_window": 20} | config)
    assert [cache.window for cache in spec.info().caches] == windows


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (14, 2), (6, 1), (5, 5)])
def test_ranks_hold_every_head_and_row_once(tmp_path, heads, kv_heads):
    spec = spec_of(
        tmp_path,
        model_type="llama",
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=8,
    )
    for size in range(1, heads + 1):
        parts = [partition(spec.info(), rank, size) for rank in range(size)]
        queries = [spec.cache(0).queries(rank, size) for rank in range(size)]
        assert [head for ours in queries for head in ours] == list(range(heads))
        assert [row for part in parts for row in part.columns(1001)] == list(range(1001))
        assert [row for part in parts for row in part.vocab] == list(range(1003))
        for rank, ours in enumerate(queries):
            held = spec.cache(0).held(rank, size)
            group = len(ours) // len(held)
            served = [held[index // group] for index in range(len(ours))]
            assert served == [head // (heads // kv_heads) for head in ours]


@pytest.mark.parametrize("vocab", [8, 60_000, 10**7])
def test_stages_hold_every_layer_once_and_the_last_makes_room_for_the_head(tmp_path, vocab):
    spec = spec_of(tmp_path, model_type="llama", num_hidden_layers=12, vocab_size=vocab)
    for stages in range(1, 13):
        held = [partition(spec.info(), 0, 1, stage, stages).layers for stage in range(stages)]
        assert all(held) and [layer for layers in held for layer in layers] == list(range(12))
    assert len(partition(spec.info(), 0, 1, 1, 2).layers) == {8: 6, 60_000: 4, 10**7: 1}[vocab]
