"""On CUDA a hosted layer takes at most twice the launches of a native one."""

import json
from collections import Counter

import pytest

from tests.support.tiny_configs import FULL, LINEAR, SLIDING, tiny_config

step_counts = pytest.importorskip("scripts.step_counts")

SLOW = pytest.mark.exhaustive
SEQUENCES = [1, 8, 32]  # Experts take few rows in fewer launches.
GEMMA4 = {"layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
# A name's type, the native type that it is held to, and the config of a few layers that repeat.
LAYERS = {
    "gemma3": ("gemma3_text", "qwen3", {"layer_types": [SLIDING]}),
    "gemma4": ("gemma4_text", "qwen3", GEMMA4),
    "gemma4 experts": ("gemma4_text", "qwen3_moe", GEMMA4 | GEMMA4_MOE),
    "gpt-oss": ("gpt_oss", "qwen3_moe", {"layer_types": [SLIDING]}),
    "qwen3.5 attention": ("qwen3_5_text", "qwen3", {"layer_types": [FULL]}),
    "qwen3.5 delta": ("qwen3_5_text", "qwen3", {"layer_types": [LINEAR]}),
    "qwen3.5 attention experts": ("qwen3_5_moe_text", "qwen3_moe", {"layer_types": [FULL]}),
    "qwen3.5 delta experts": ("qwen3_5_moe_text", "qwen3_moe", {"layer_types": [LINEAR]}),
    "glm4": ("glm4", "qwen3", {}),
    "glm4.5": ("glm4_moe", "qwen3_moe", {"first_k_dense_replace": 0}),
    "nemotron": ("nemotron", "qwen3", {}),
    # Two of Nemotron-H's layers, a mixer and an MLP, count as one.
    "nemotron-h": ("nemotron_h", "qwen3", {"layer_types": [LINEAR, "mlp"]}),
    "nemotron-h experts": ("nemotron_h", "qwen3_moe", {"layer_types": [LINEAR, "moe"]}),
}
QUICK = {"qwen3.5 delta experts"}
counted = {}


async def launches(folder, model_type, changes, repeats):
    """By name, inside the graph of each count of sequences."""
    changes = {"num_hidden_layers": repeats} | changes
    if kinds := changes.get("layer_types", []) * repeats:
        changes |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        if model_type == "nemotron_h":
            changes["layers_block_type"] = kinds
    config = tiny_config(model_type, **changes)
    (folder / "config.json").write_text(config.to_json_string(use_diff=False))
    cases = [step_counts.Case(sequences=count) for count in SEQUENCES]
    settings = {"max_model_len": 128, "max_num_batched_tokens": 128}
    return [each.inside for each in await step_counts.count_steps(str(folder), cases, **settings)]


async def a_layer(folders, model_type, changes):
    """What one more repeat adds, so that the embedding, the angles and the head do not count."""
    key = model_type, json.dumps(changes)
    if key not in counted:
        fewer, more = [await launches(folders.mktemp("m"), model_type, changes, n) for n in (1, 2)]
        layers = sum("attention" in kind for kind in changes.get("layer_types", [FULL]))
        added = [after - before for before, after in zip(fewer, more, strict=True)]
        counted[key] = [Counter({k: v / layers for k, v in each.items()}) for each in added]
    return counted[key]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else SLOW) for name in LAYERS]
)
async def test_a_layer_takes_at_most_twice_the_native_launches(name, tmp_path_factory):
    model_type, native_type, changes = LAYERS[name]
    hosted = await a_layer(tmp_path_factory, model_type, changes)
    native = await a_layer(tmp_path_factory, native_type, {})
    print(name, [each.total() for each in hosted], "native", [each.total() for each in native])
    if "layer_types" in changes:
        assert ("triton.scan_runs" in hosted[0]) == (LINEAR in changes["layer_types"])
    limits = [2 * each.total() for each in native]
    for ours, limit in zip(hosted, limits, strict=True):
        assert 0 < ours.total() <= limit, ours
