"""New weights for a model that was loaded from a quantised checkpoint."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from hocket import InvalidRequestError
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.comparison import SETTINGS, assert_exact, mean_distance, scored, scored_replies
from tests.support.engines import across_a_kill, cases, prompt, running
from tests.support.quantised import USUALLY_LEFT_OUT, original, quantised
from tests.support.rewrites import FILE, with_tensors

DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("model_type", "format"),
    cases(
        [
            ("llama", "gptq_desc_act"),
            ("llama", "compressed_mixed"),
            ("llama", "fp8_tensor"),
            ("qwen3_moe", "gptq_desc_act"),
            ("deepseek_v3", "fp8_block"),
            ("gpt_oss", "mxfp4"),
            ("phi3", "awq"),
            ("glm4_moe", "modelopt_nvfp4_own_file"),
        ],
        quick=[("llama", "gptq_desc_act")],
    ),
)
async def test_a_checkpoint_of_the_same_format_is_exact(device, model_type, format):
    old = quantised(model_type, format)
    new = quantised(model_type, format, seed=1)
    async with running(old.folder, tensor_parallel_size=2, device=device, **SETTINGS) as engine:
        await scored_replies(engine)
        assert await engine.update_weights(new.folder) == 1
        assert_exact(new.twin, *await scored_replies(engine))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"),
    [("llama", "compressed_mixed"), ("qwen3_moe", "gptq_desc_act"), ("gpt_oss", "mxfp4")],
)
async def test_quantised_tensors_may_come_by_name(model_type, format):
    old = quantised(model_type, format)
    new = quantised(model_type, format, seed=1)
    async with running(old.folder, tensor_parallel_size=3, **SETTINGS) as engine:
        await engine.update_weights(load_file(Path(new.folder, FILE)))
        assert_exact(new.twin, *await scored_replies(engine))


@pytest.mark.exhaustive
@pytest.mark.parametrize("by_name", [False, True])
async def test_a_replica_that_starts_again_gets_the_new_weights(by_name):
    new = quantised("llama", "awq", seed=1)
    async with running(quantised("llama", "awq").folder) as engine:
        await engine.update_weights(load_file(Path(new.folder, FILE)) if by_name else new.folder)
        result = await across_a_kill(engine, engine.generate(prompt(9), scored(60)))
    assert_exact(new.twin, result)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8_block", "gptq_int8_asymmetric", "compressed_int8_channel"])
async def test_plain_weights_are_quantised_to_the_models_format_alike_on_any_shards(format):
    new = original("llama", seed=1)
    distances = []
    for ranks, source in (1, new), (3, reference.model(new).state_dict()):
        folder = quantised("llama", format).folder
        async with running(folder, tensor_parallel_size=ranks, **SETTINGS) as engine:
            await engine.update_weights(source)
            distances.append(mean_distance(new, await scored_replies(engine)))
    assert 1e-3 < distances[0] < 0.2
    assert distances[1] == pytest.approx(distances[0], abs=1e-4)


@pytest.mark.exhaustive
async def test_naming_the_checkpoints_method_does_not_bar_plain_weights():
    async with running(quantised("llama", "awq").folder, quantization="awq") as engine:
        assert await engine.update_weights(original("llama", seed=1)) == 1


@pytest.mark.exhaustive
async def test_a_plain_tensor_leaves_the_quantised_ones_alone(tmp_path):
    folder, twin = quantised("llama", "awq")
    change = {"model.norm.weight": -reference.model(twin).model.norm.weight.detach()}
    changed = with_tensors(edited(twin, tmp_path), lambda tensors: tensors.update(change))
    async with running(folder, **SETTINGS) as engine:
        await engine.update_weights(change)
        assert_exact(changed, *await scored_replies(engine))


async def test_a_refused_update_leaves_the_old_weights(tmp_path):
    def damaged(name, change):
        new = quantised("llama", "gptq", seed=1).folder
        return with_tensors(edited(new, tmp_path / name), change)

    folder, twin = quantised("llama", "gptq")
    refused = [
        (quantised("llama", "awq").folder, "awq"),
        (quantised("llama", "gptq_int8").folder, "uint8"),
        (quantised("llama", "gptq_desc_act").folder, "act-order|zero points"),
        (damaged("lacking", lambda tensors: tensors.pop(f"{DOWN}.qzeros")), "qzeros"),
        (damaged("nan", lambda tensors: tensors[f"{DOWN}.scales"][-1].div_(0)), "infinite"),
        ({f"{DOWN}.qweight": load_file(Path(folder, FILE))[f"{DOWN}.qweight"]}, "qweight"),
    ]
    async with running(folder, tensor_parallel_size=2, **SETTINGS) as engine:
        for source, message in refused:
            with pytest.raises(InvalidRequestError, match=message):
                await engine.update_weights(source)
        assert_exact(twin, *await scored_replies(engine))


@pytest.mark.exhaustive
async def test_a_layer_that_was_left_out_takes_its_dequantised_values():
    old = quantised("llama", "awq", f"{USUALLY_LEFT_OUT}|k_proj|down_proj")
    new = quantised("llama", "awq", seed=1)
    async with running(old.folder, tensor_parallel_size=2, **SETTINGS) as engine:
        await engine.update_weights(new.folder)
        assert_exact(new.twin, *await scored_replies(engine))
