"""An fp8 KV cache takes a checkpoint's scales. These ones clip, so no others give their results."""

import shutil

import pytest
import torch
import transformers
from transformers.masking_utils import sdpa_mask

from hocket import CheckpointError, InvalidRequestError
from hocket.models.weights.kv_scales import KvScales
from tests.support import reference
from tests.support.engines import cases, greedy, prompt, running, whole
from tests.support.rewrites import with_tensors

AT = "model.layers.0.self_attn"
HOSTED = {"model_impl": "transformers"}
PER_HEAD = {
    f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(scales).view(3, 1, 1) * (layer + 1)
    for layer in range(2)
    for part, scales in {"k": [0.002, 0.02, 0.004], "v": [0.01, 0.001, 0.003]}.items()
}


def with_scales(model, folder, scales):
    return str(with_tensors(shutil.copytree(model, folder), lambda stored: stored.update(scales)))


def expected(model, scales):
    """transformers' logprobs of the prompt, with keys and values that went through an fp8."""

    def attend(module, query, key, value, *args, **kwargs):
        def rounded(x, part):
            scale = scales[f"model.layers.{module.layer_idx}.self_attn.{part}_scale"]
            return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

        sdpa = transformers.AttentionInterface()["sdpa"]
        return sdpa(module, query, rounded(key, "k"), rounded(value, "v"), *args, **kwargs)

    transformers.AttentionInterface.register("scaled", attend)
    transformers.AttentionMaskInterface.register("scaled", sdpa_mask)
    module = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="scaled"
    )
    ids = torch.tensor(prompt(30))
    with torch.no_grad():
        return module(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


async def logprobs(engine):
    result = await whole(engine.generate(prompt(30), greedy(1, prompt_logprobs=0)))
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])


def gap(found, wanted):
    return (found - wanted).abs().median()


LAYOUTS = [
    ("native", 2, 1),
    ("native", 4, 2),
    ("transformers", 2, 1),
    ("transformers", 1, 2),
]


@pytest.mark.parametrize(("impl", "ranks", "stages"), cases(LAYOUTS, quick=LAYOUTS[::2]))
async def test_scales_are_taken_at_the_start_and_from_updates(llama, tmp_path, impl, ranks, stages):
    halved = {name: scale.min() / 2 for name, scale in PER_HEAD.items()}
    first = expected(llama, PER_HEAD)
    second = expected(llama, halved)
    assert gap(first, second) > 0.1
    model = with_scales(llama, tmp_path / "model", PER_HEAD)
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    async with running(
        model, kv_cache_dtype="fp8", model_impl=impl, micro_batching="off", **layout
    ) as engine:
        assert gap(await logprobs(engine), first) < 1e-3
        await engine.update_weights(halved)
        assert gap(await logprobs(engine), second) < 1e-3
        await engine.update_weights(reference.model(llama).state_dict())
        assert gap(await logprobs(engine), second) < 1e-3
        await engine.update_weights(model)
        with pytest.raises(InvalidRequestError, match=f"{AT}.v_scale must be finite"):
            await engine.update_weights({f"{AT}.v_scale": torch.tensor(0.0)})
        assert gap(await logprobs(engine), first) < 1e-3


async def test_a_latent_takes_the_keys_scale_until_a_checkpoint_without_one(tiny, tmp_path):
    plain = tiny("deepseek")
    scales = {f"model.layers.{i}.self_attn.k_proj.k_scale": torch.tensor(1e-3) for i in range(3)}
    async with running(plain, kv_cache_dtype="fp8") as engine:
        fitted = await logprobs(engine)
        await engine.update_weights(with_scales(plain, tmp_path / "model", scales))
        assert gap(await logprobs(engine), fitted) > 0.1
        await engine.update_weights({name: torch.tensor(0.02) for name in scales})
        assert 0 < gap(await logprobs(engine), fitted) < 0.1
        await engine.update_weights(plain)
        assert gap(await logprobs(engine), fitted) == 0


async def test_without_an_fp8_cache_even_bad_scales_are_spares(llama, tmp_path):
    names = ["k_scale", "k_zero_point", "q_scale", "k_proj.output_scale", "attn.prob_scale"]
    scales = {f"{AT}.{name}": torch.tensor(-1.0) for name in names}
    async with running(with_scales(llama, tmp_path / "model", scales)) as engine:
        reference.assert_greedy(llama, await whole(engine.generate(prompt(9), greedy(3))))


async def test_a_hosted_model_needs_every_layers_scales(llama, tmp_path):
    some = with_scales(llama, tmp_path / "model", {f"{AT}.kv_scale": torch.tensor(1.0)})
    for model, message in (llama, "without k_scale"), (some, "lacks model.layers.1.self_attn.k_"):
        with pytest.raises(CheckpointError, match=message):
            async with running(model, kv_cache_dtype="fp8", **HOSTED):
                pass


def read(stored):
    scales = KvScales(wanted=True)
    scales.claim(AT, 2)
    scales.write({name: torch.tensor(value) for name, value in stored.items()})
    return scales.of(AT, range(1, 2)).flatten().tolist()


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({"kv_scale": 2.0}, [2, 2]),
        ({"k_scale": [2.0]}, [2, 2]),
        ({"attn.k_scale": [1.0, 2.0], "attn.v_scale": 3.0, "k_zero_point": [0, 0]}, [2, 3]),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0, "kv_scale": 9.0}, [2, 3]),
        ({"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0, "q_scale": 0.0}, [2, 3]),
    ],
)
def test_each_tools_names_are_read(stored, scales):
    prefixed = {f"language_model.{AT}.{name}": value for name, value in stored.items()}
    assert read(prefixed | {"vision_tower.layers.0.self_attn.k_scale": 7.0}) == scales


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("k_scale", 0.0, "k_scale must be finite and above zero"),
        ("k_scale", [1.0, -1.0], "k_scale must be"),
        ("kv_scale", float("nan"), "kv_scale must be"),
        ("k_scale", float("inf"), "k_scale must be"),
        ("k_scale", [1.0] * 3, r"k_scale has shape \(3,\)"),
        ("v_zero_point", 1, "v_zero_point is not zero"),
        ("v_scale", 1.0, "lacks .*k_scale"),
    ],
)
def test_a_bad_scale_is_refused_by_name(name, value, message):
    with pytest.raises(CheckpointError, match=message):
        read({f"{AT}.{name}": value})
