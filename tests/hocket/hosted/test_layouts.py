"""Hosted models are exact when sharded, split and in stages, and each shard holds only its part."""

import itertools
from collections import Counter

import pytest

from hocket.models.weights.bindings import Weights
from hocket.runtime.devices.device import CpuDevice
from tests.support.comparison import SETTINGS, faults
from tests.support.engines import cases, greedy, prompt, running
from tests.support.tiny_models import MAIN_TYPES, checkpoint

# Ranks and stages. The models have two KV heads: three ranks are uneven, and four share each.
LAYOUTS = [(2, 2), (3, 1), (4, 1)]
QUICK = [("gemma4_text", 2, 2), ("nemotron_h", 3, 1)]


@pytest.mark.parametrize(
    ("model_type", "ranks", "stages"),
    cases(
        [(name, *layout) for name, layout in itertools.product(MAIN_TYPES, LAYOUTS)], quick=QUICK
    ),
)
async def test_sharded_split_and_staged_models_agree_with_transformers(
    device, monkeypatch, model_type, ranks, stages
):
    monkeypatch.setattr(CpuDevice, "graphs_pay", ranks == 2)
    model = checkpoint(model_type)
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "device": device}
    async with running(model, micro_batching="on", **layout, **SETTINGS) as engine:
        assert await faults(engine, model) == []
        assert (await engine.stats()).split_steps > 0


@pytest.fixture
def weights_written(monkeypatch):
    """How many values each shard has loaded."""
    written = Counter()
    bind = Weights.bind

    def counting(weights, name, shape, write, *part, **options):
        def counted(tensor):
            written[weights] += tensor.numel()
            return write(tensor)

        bind(weights, name, shape, counted, *part, **options)

    monkeypatch.setattr(Weights, "bind", counting)
    return written


@pytest.mark.parametrize("model_type", cases(MAIN_TYPES, quick=["qwen3_5_moe_text"]))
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
