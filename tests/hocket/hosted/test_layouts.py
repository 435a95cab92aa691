"""Hosted models are exact when sharded, split and in stages, and each shard holds only its part."""

import itertools
import math
from collections import Counter

import pytest

from hocket.models.weights.reader import Reader
from tests.support.comparison import SETTINGS, faults
from tests.support.engines import cases, greedy, prompt, running
from tests.support.tiny_models import MAIN_TYPES, build, checkpoint

# Ranks and stages. The models have two KV heads: three ranks are uneven, and four share each.
LAYOUTS = [(2, 2), (3, 1), (4, 1)]
QUICK = [("gpt_oss", 2, 2)]


@pytest.mark.parametrize(
    ("model_type", "ranks", "stages"),
    cases(
        [(name, *layout) for name, layout in itertools.product(MAIN_TYPES, LAYOUTS)], quick=QUICK
    ),
)
async def test_sharded_split_and_staged_models_agree_with_transformers(
    device, model_type, ranks, stages
):
    model = checkpoint(model_type)
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "device": device}
    async with running(model, micro_batching="on", **layout, **SETTINGS) as engine:
        assert await faults(engine, model) == []
        assert (await engine.stats()).split_steps > 0


# What published checkpoints set, and their types' default configs do not.
PUBLISHED = {
    "gemma4": {
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "moe_intermediate_size": 24,
        "num_experts": 8,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "top_k_experts": 2,
        "use_bidirectional_attention": "vision",
    },
    "nemotron_h": {"moe_latent_size": 32},
    "phi3": {
        "original_max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [4.0] * 6,
        },
    },
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", PUBLISHED)
async def test_the_options_of_published_checkpoints_are_exact_on_uneven_shards(
    tmp_path, model_type
):
    model = build(model_type, str(tmp_path), **PUBLISHED[model_type])
    async with running(model, tensor_parallel_size=3, **SETTINGS) as engine:
        assert await faults(engine, model) == []


@pytest.fixture
def weights_written(monkeypatch):
    """How many values each shard has loaded."""
    written = Counter()
    write = Reader.write

    def counting(reader, weights, **options):
        for binding in weights.bindings.values():
            written[weights] += math.prod(binding.held.shape)
        write(reader, weights, **options)

    monkeypatch.setattr(Reader, "write", counting)
    return written


@pytest.mark.parametrize("model_type", cases(MAIN_TYPES, quick=["nemotron_h"]))
async def test_weights_kv_and_state_are_divided(pools, weights_written, model_type):
    async def shares(**layout):
        """Each shard's weights, and the bytes of each of its pools."""
        pools.clear()
        weights_written.clear()
        settings = SETTINGS | layout | {"kv_cache_tokens": 256}
        async with running(checkpoint(model_type), **settings) as engine:
            await engine.complete([prompt(5)], greedy(2))
        sizes = [{index: pool.nbytes for index, pool in held.items()} for held in pools.values()]
        return list(weights_written.values()), sizes

    (all_weights,), (all_pools,) = await shares()

    weights, sizes = await shares(tensor_parallel_size=2)
    assert sizes == [{index: nbytes // 2 for index, nbytes in all_pools.items()}] * 2
    assert len(weights) == 2
    assert max(weights) < 0.6 * all_weights

    weights, (first, second) = await shares(pipeline_parallel_size=2)
    assert sorted([*first, *second]) == sorted(all_pools)
    assert len(weights) == 2
    assert max(weights) < 0.8 * all_weights
