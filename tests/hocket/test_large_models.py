"""Pipelines, splits over some of the layers, and fp8 pools."""

import pytest
from safetensors.torch import save_file

from hocket.models.native.decoder import Layer
from hocket.runtime.execution import calibration
from tests.support import reference
from tests.support.checkpoints import ARCHITECTURES, edited
from tests.support.engines import across_a_kill, cases, greedy, prompt, runners, running, whole


@pytest.mark.parametrize(
    ("name", "stages", "shards"),
    cases(
        [("deep", 4, 1), ("deepseek", 3, 1), *((name, 2, 2) for name in ARCHITECTURES)],
        quick=[("deep", 4, 1), ("deepseek", 2, 2), ("qwen3_moe", 2, 2)],
    ),
)
async def test_a_pipeline_agrees_with_transformers(tiny, device, name, stages, shards):
    model, prompts = tiny(name), [prompt(5 + 9 * i) for i in range(6)]
    settings = {"micro_batching": "on", "max_num_batched_tokens": 24, "kv_cache_tokens": 160}
    sizes = {"pipeline_parallel_size": stages, "tensor_parallel_size": shards}
    async with running(model, device=device, **sizes, **settings) as engine:
        for result in await engine.complete(prompts, greedy(20, logprobs=1, prompt_logprobs=1)):
            reference.assert_greedy(model, result)
        assert await engine.embed([prompt(30)]) == [reference.embedding(model, prompt(30))]
        held = sum(len(runner.store.pools[0].tensor) for runner in runners(engine))
    assert held == shards * reference.model(model).config.num_hidden_layers


@pytest.mark.parametrize("stage", [0, 1])
async def test_a_stream_survives_any_stage(llama, stage):
    async with running(llama, pipeline_parallel_size=2) as engine:
        result = await across_a_kill(engine, engine.generate(prompt(9), greedy(60)), stage)
    assert len(result.token_ids) == 60
    reference.assert_greedy(llama, result)


async def rows_by_layer(engine, model, monkeypatch):
    seen, forward = {}, Layer.forward

    def watched(layer, x, *others):
        seen.setdefault(layer, set()).add(len(x))
        return forward(layer, x, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Layer, "forward", watched)
        result = await whole(engine.generate(prompt(100), greedy(1, prompt_logprobs=0)))
    reference.assert_greedy(model, result)
    layers = runners(engine)[0].model.implementation._layers
    return ["whole" if seen[layer] == {100} else "split" for layer in layers]


@pytest.mark.parametrize("layers", [(0, 1), (1, 3), (2, 4), (0, 4)])
async def test_a_batch_is_split_before_any_layer_and_merged_after_any(tiny, monkeypatch, layers):
    settings = {"micro_batching": "on", "micro_batching_layers": layers, "tensor_parallel_size": 2}
    async with running(tiny("deep"), **settings) as engine:
        seen = await rows_by_layer(engine, tiny("deep"), monkeypatch)
    assert seen == ["split" if layer in range(*layers) else "whole" for layer in range(4)]


async def test_auto_splits_only_the_kind_of_layer_that_gains(tiny, monkeypatch):
    async def gain(runner, settings, step, layers):
        return 0.8 if layers == range(1) else 1.4

    monkeypatch.setattr(calibration, "_gain", gain)
    async with running(tiny("deepseek"), tensor_parallel_size=2) as engine:
        seen = await rows_by_layer(engine, tiny("deepseek"), monkeypatch)
    assert seen == ["whole", "split", "split"]


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel_size": 3},
        *({"micro_batching_layers": layers} for layers in [(1, 1), (0, 3), (-1, 2)]),
    ],
)
async def test_more_layers_than_there_are_cannot_be_named(llama, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        async with running(llama, **settings):
            pass


@pytest.mark.parametrize("name", ["qwen3", "deepseek"])
@pytest.mark.parametrize(("dtype", "error"), [("fp8_e4m3", 0.2), ("fp8_e5m2", 0.4)])
async def test_an_fp8_pool_has_a_byte_a_value_and_moves_between_replicas(
    tiny, device, name, dtype, error
):
    model, params = tiny(name), greedy(12, prompt_logprobs=0)
    async with running(model, device=device, kv_cache_dtype=dtype) as engine:
        result = await whole(engine.generate(prompt(60), params))
        assert runners(engine)[0].store.pools[0].tensor.itemsize == 1
    exact = reference.logits(model, prompt(60)).log_softmax(1)
    gaps = [abs(e.logprob - exact[i, e.token_id]) for i, e in enumerate(result.prompt_logprobs[1:])]
    assert 1e-4 < sum(gaps) / len(gaps) < error
    pools = {"prefill_replicas": 1, "decode_replicas": 1}
    async with running(model, device=device, kv_cache_dtype=dtype, **pools) as engine:
        assert (await whole(engine.generate(prompt(60), params))).token_ids == result.token_ids
        assert (await engine.stats()).handoffs == 1


async def test_auto_follows_the_stage_that_has_the_split_layers(tiny, monkeypatch):
    async def gain(runner, settings, step, layers):
        return 2 if runner.model.splits(layers) else 1

    monkeypatch.setattr(calibration, "_gain", gain)
    settings = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    async with running(tiny("deep"), micro_batching_layers=(0, 2), **settings) as engine:
        reference.assert_greedy(tiny("deep"), await whole(engine.generate(prompt(99), greedy(1))))
        assert (await engine.stats()).split_steps == 1


async def test_files_may_hold_experts_in_stacks(tiny, tmp_path):
    model = tiny("qwen3_moe")
    save_file(reference.model(model).state_dict(), edited(model, tmp_path) + "/model.safetensors")
    async with running(tmp_path, tensor_parallel_size=2) as engine:
        reference.assert_greedy(
            model, await whole(engine.generate(prompt(9), greedy(5, logprobs=0)))
        )


async def test_yarn_stretches_the_context_past_the_configs_length(tiny, tmp_path):
    async with running(edited(tiny("qwen3_moe"), tmp_path, max_position_embeddings=80)) as engine:
        assert engine.info.max_model_len == 512
        reference.assert_greedy(
            str(tmp_path), await whole(engine.generate(prompt(200), greedy(5, logprobs=0)))
        )
