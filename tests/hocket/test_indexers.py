"""DeepSeek-V3.2 and GLM-5, whose learned indexers choose 12 of a tiny model's tokens."""

import random

import pytest
import transformers

from hocket import CheckpointError
from hocket.models.native.families import read_spec
from tests.support import reference
from tests.support.checkpoints import INDEXED, edited
from tests.support.comparison import (
    SETTINGS,
    assert_exact,
    distance,
    faults,
    mean_distance,
    scored_replies,
)
from tests.support.engines import cases, running
from tests.support.random_features import compare_at_random, random_settings


@pytest.mark.parametrize(
    ("name", "shards", "stages"),
    cases(
        [(name, *layout) for name in INDEXED for layout in [(1, 1), (2, 1), (3, 3)]],
        quick=[("deepseek_v32", 2, 1), ("glm5", 1, 1)],
    ),
)
async def test_an_indexer_model_agrees_with_transformers(tiny, device, name, shards, stages):
    layout = {"tensor_parallel_size": shards, "pipeline_parallel_size": stages, "device": device}
    async with running(tiny(name), model_impl="native", **layout, **SETTINGS) as engine:
        assert await faults(engine, tiny(name)) == []


async def test_the_choice_matters_and_with_room_for_all_there_is_none(tiny, tmp_path):
    roomy = edited(tiny("deepseek_v32"), tmp_path, index_topk=128)
    async with running(roomy, hf_overrides={"index_topk": 10**9}, **SETTINGS) as engine:
        results = await scored_replies(engine)
    assert_exact(roomy, *results)
    assert distance(tiny("deepseek_v32"), results[0]) > 0.1


@pytest.mark.parametrize("seed", cases(range(8), quick=[1]))
async def test_labels_follow_their_pages_under_random_features(tiny, device, random_drafts, seed):
    draw = random.Random(f"indexer {seed}")
    name = INDEXED[seed % 2]
    settings = random_settings(draw, tiny(name, 0.005)) | {"device": device}
    settings |= dict.fromkeys(["prefill_replicas", "decode_replicas"], int(seed < 4))
    await compare_at_random(tiny(name), draw, settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounded", [{"kv_cache_dtype": "fp8"}, {"quantization": "int8"}])
async def test_rounded_latents_and_weights_stay_close(tiny, tmp_path, device, rounded):
    roomy = edited(tiny("glm5"), tmp_path, index_topk=45)
    async with running(roomy, device=device, **rounded, **SETTINGS) as engine:
        assert 1e-4 < mean_distance(roomy, await scored_replies(engine)) < 0.25


@pytest.mark.exhaustive
async def test_an_update_reaches_the_indexers(tiny):
    async with running(tiny("glm5"), **SETTINGS) as engine:
        await engine.update_weights(reference.model(tiny("glm5", 0.05)).state_dict())
        assert_exact(tiny("glm5", 0.05), *await scored_replies(engine))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 4},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_pattern": "FSSFSFFSS", "index_topk_freq": 2},
    ],
)
def test_layers_share_indexers_as_in_transformers_and_are_never_cut_apart(keys):
    spec = read_spec({"model_type": "glm_moe_dsa", "num_hidden_layers": 9} | keys)
    theirs = transformers.AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=9, **keys)
    full = [layer for layer, kind in enumerate(theirs.indexer_types) if kind == "full"]
    assert [labels.layer for labels in spec.labels().values()] == full
    assert list(spec.info().cuts) == full[1:]


async def test_transformers_code_is_refused_with_the_setting_to_change(tiny):
    with pytest.raises(CheckpointError, match=r'indexer.*model_impl="auto"'):
        async with running(tiny("deepseek_v32"), model_impl="transformers"):
            pass


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"indexer_types": ["shared"] * 4}, "first layer has no indexer"),
        ({"indexer_types": ["full"]}, "indexer_types must have"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
async def test_a_config_that_would_run_wrongly_is_refused(tiny, tmp_path, changes, reason):
    with pytest.raises(CheckpointError, match=reason):
        async with running(edited(tiny("glm5"), tmp_path, **changes)):
            pass
