"""An fp8 pool is as exact for any model that computes the same function from other weights."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket.runtime.messages import Admission, Sampling, Step
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running, whole
from tests.support.runners import run, runner_for

FP8 = {"kv_cache_dtype": "fp8_e4m3"}


def factors(*shape):
    """Powers of two change no rounding. These are far outside an fp8's range."""
    return 2.0 ** torch.randint(-14, 15, shape)


def scale_rows(weights, name, by):
    for kind in "weight", "bias":
        if (tensor := weights.get(f"{name}.{kind}")) is not None:
            tensor.view(len(tensor), -1).mul_(by.reshape(-1, 1))


def rescale_heads(weights, at, config):
    kv_heads = config.num_key_value_heads
    group = config.num_attention_heads // kv_heads
    dim = len(weights[f"{at}.k_proj.weight"]) // kv_heads
    if f"{at}.k_norm.weight" in weights:
        keys = factors(dim // 2).repeat(2)
        scale_rows(weights, f"{at}.k_norm", keys)
        scale_rows(weights, f"{at}.q_norm", 1 / keys)
    else:
        keys = factors(kv_heads, dim // 2).repeat(1, 2)
        scale_rows(weights, f"{at}.k_proj", keys)
        scale_rows(weights, f"{at}.q_proj", 1 / keys.repeat_interleave(group, 0))
    values = factors(kv_heads, dim)
    scale_rows(weights, f"{at}.v_proj", values)
    weights[f"{at}.o_proj.weight"] /= values.repeat_interleave(group, 0).flatten()


def rescale_latents(weights, at, config):
    latents = factors(config.kv_lora_rank)
    scale_rows(weights, f"{at}.kv_a_layernorm", latents)
    weights[f"{at}.kv_b_proj.weight"] /= latents
    pairs = factors(config.qk_rope_head_dim // 2)
    keys = pairs.repeat_interleave(2) if config.rope_interleave else pairs.repeat(2)
    scale_rows(weights, f"{at}.kv_a_proj_with_mqa", torch.cat([torch.ones_like(latents), keys]))
    queries = torch.cat([torch.ones(config.qk_nope_head_dim), 1 / keys])
    name = "q_b_proj" if config.q_lora_rank else "q_proj"
    scale_rows(weights, f"{at}.{name}", queries.repeat(config.num_attention_heads))


def rewritten(model, folder, change):
    copy = edited(model, folder)
    files = {path: load_file(path) for path in Path(copy).glob("*.safetensors")}
    weights = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    config = reference.model(model).config
    torch.manual_seed(0)
    for layer in range(config.num_hidden_layers):
        change(weights, f"model.layers.{layer}.self_attn", config)
    for path, tensors in files.items():
        save_file({name: t.clone() for name, t in tensors.items()}, path, {"format": "pt"})
    return copy


def rescaled(model, folder):
    """The same function, with every channel of its keys and values at another size."""
    latent = reference.model(model).config.model_type == "deepseek_v3"
    return rewritten(model, folder, rescale_latents if latent else rescale_heads)


async def logprobs(engine):
    result = await whole(engine.generate(prompt(60), greedy(12, logprobs=0, prompt_logprobs=0)))
    return [entry.logprob for entry in [*result.prompt_logprobs[1:], *result.logprobs]]


@pytest.mark.parametrize("name", ["llama3", "qwen3", "deepseek", "deepseek_plain"])
async def test_rescaled_channels_change_nothing_at_the_start_or_after_an_update(
    tiny, tmp_path, device, name
):
    model = tiny(name)
    other = rescaled(model, tmp_path)
    async with running(model, device=device, **FP8) as engine:
        expected = await logprobs(engine)
        await engine.update_weights(other)
        assert await logprobs(engine) == pytest.approx(expected, abs=1e-4)
    async with running(other, device=device, **FP8) as engine:
        assert await logprobs(engine) == pytest.approx(expected, abs=1e-4)


async def test_unlike_shardings_agree_on_the_scales_of_a_hand_off(llama, tmp_path):
    pools = {"prefill_replicas": 1, "decode_replicas": 1, "micro_batching": "off"}
    sizes = {"prefill_tensor_parallel_size": 2, "tensor_parallel_size": 1}
    async with running(rescaled(llama, tmp_path), **FP8, **pools, **sizes) as engine:
        result = await whole(engine.generate(prompt(60), greedy(12, logprobs=0)))
        assert (await engine.stats()).handoffs == 1
    exact = reference.logits(llama, prompt(60) + result.token_ids).log_softmax(1)[59:]
    gaps = [abs(e.logprob - exact[i, e.token_id]) for i, e in enumerate(result.logprobs)]
    assert sum(gaps) / len(gaps) < 0.2


async def test_a_draft_model_has_scales_of_its_own(llama, tmp_path, random_drafts):
    async with running(llama, speculative_model=rescaled(llama, tmp_path), **FP8) as engine:
        await whole(engine.generate(prompt(20), greedy(40)))
        stats = await engine.stats()
    assert stats.accepted_tokens > 0.8 * stats.draft_tokens > 0


async def test_a_large_bias_is_not_clipped_and_a_dead_channel_stays_zero(tiny, tmp_path, device):
    def change(weights, at, config):
        weights[f"{at}.k_proj.bias"][0] = 3e4
        weights[f"{at}.v_proj.bias"][:2] = torch.tensor([-3e4, 0])
        weights[f"{at}.v_proj.weight"][1] = 0

    runner = runner_for(rewritten(tiny("qwen2"), tmp_path, change), 2, device, **FP8)
    with runner._device.scope():
        runner.store.pools[0].tensor.view(torch.uint8).zero_()
    admission = Admission(0, prompt(16), 0, 16, Sampling())
    await run(runner, Step(0, [admission], [(0, 0, 0, 1)], [0], [16], [0]))
    scales = runner.model.implementation._layers[0]._attention._scales.cpu()
    pool = runner.store.pools[0].tensor.cpu().float()
    assert pool.isfinite().all()
    values = pool[0, 1, 1, 0, :, :2] * scales[1, 0, :2]
    assert values.tolist() == [[pytest.approx(-3e4, rel=0.07), 0]] * 16
