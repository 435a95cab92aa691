"""Adapters give the logprobs of PEFT's merged model, beside each other and the base model."""

import asyncio

import pytest
import torch

from hocket import Client, InvalidRequestError, TranscriptionParams
from tests.support import adapters, encoders, quantised, tiny_models, vision
from tests.support.checkpoints import VARIANTS
from tests.support.comparison import (
    SETTINGS,
    assert_exact,
    distance,
    mean_distance,
    scored,
    scored_replies,
)
from tests.support.engines import cases, prompt, running
from tests.support.sites import listening

_VOCABULARY = {"target_modules": ["embed_tokens", "lm_head"]}
_LAYOUTS = {
    "one": {},
    "tensor": {"tensor_parallel_size": 2, "micro_batching": "on"},
    "pipeline": {"pipeline_parallel_size": 2},
    "data": {"data_parallel_size": 2, "micro_batching": "on"},
    "hosted": {"model_impl": "transformers"},
    "hosted tensor": {"model_impl": "transformers", "tensor_parallel_size": 2},
    "hosted data": {"model_impl": "transformers", "data_parallel_size": 2},
}


@pytest.fixture
def base(tiny, name):
    return tiny(name) if name in VARIANTS else tiny_models.checkpoint(name)


async def assert_all_exact(model, made, **settings):
    """Prompts of each adapter and of none share their steps, and then their decoding."""
    modules = {f"a{number}": each.folder for number, each in enumerate(made)}
    expected = {None: model} | {f"a{number}": each.merged for number, each in enumerate(made)}
    settings = SETTINGS | {"enable_lora": True, "lora_modules": modules} | settings
    async with running(model, **settings) as engine:
        replies = [
            engine.complete([prompt(50), prompt(3)], scored(4, lora=lora, prompt_logprobs=scores))
            for scores in (5, None)
            for lora in expected
        ]
        found = await asyncio.gather(*replies)
    for lora, results in zip([*expected] * 2, found, strict=True):
        assert_exact(expected[lora], *results)
        assert lora is None or distance(model, results[0]) > 0.01


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(
        [
            *((name, "one") for name in ("llama", "qwen3", "glm5", "deepseek_plain")),
            *((name, "one") for name in ("gemma4_text", "ernie4_5_moe", "nemotron_h")),
            *((name, each) for name in ("llama3", "deepseek") for each in ("tensor", "pipeline")),
            *((name, "tensor") for name in ("qwen3_next", "gpt2")),
            ("qwen3_moe", "data"),
            ("qwen3_moe", "hosted data"),
            ("mixtral", "hosted tensor"),
        ],
        quick=[("llama", "one"), ("deepseek", "tensor"), ("mixtral", "hosted tensor")],
    ),
)
async def test_all_linear(name, base, layout):
    allowed = {"exclude_modules": ["out_proj"]} if name == "nemotron_h" else {}  # by PEFT
    other = {"seed": 1, "r": 3, "use_rslora": True}
    made = [adapters.make(base, **allowed), adapters.make(base, **allowed | other)]
    await assert_all_exact(base, made, **_LAYOUTS[layout])


@pytest.mark.parametrize("layout", cases(["tensor", "hosted tensor"], quick=["tensor"]))
async def test_the_embedding_and_the_head(tiny, layout):
    model = tiny("qwen2")
    made = [adapters.make(model, size=0.2, **_VOCABULARY), adapters.make(model)]
    await assert_all_exact(model, made, **_LAYOUTS[layout])


@pytest.mark.parametrize(
    ("tied", "layout"), cases([(False, "pipeline"), (True, "hosted")], quick=[(False, "pipeline")])
)
async def test_a_tied_head_has_an_adapter_of_its_own(llama, tmp_path, tied, layout):
    """Merging would change both with either, so PEFT's own forward is the reference."""
    targets = ["embed_tokens", "q_proj" if tied else "lm_head"]
    trained = adapters.wrapped(llama, size=0.2, ensure_weight_tying=tied, target_modules=targets)
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    async with running(llama, enable_lora=True, **_LAYOUTS[layout]) as engine:
        await engine.load_lora("a", tmp_path)
        (result,) = await engine.complete([prompt(9)], scored(4, lora="a"))
    ids = torch.tensor([prompt(9) + result.token_ids])
    best = trained(ids).logits[0, 8:-1].log_softmax(1).amax(1)
    assert [each.logprob for each in result.logprobs] == pytest.approx(best.tolist(), abs=1e-3)


async def test_layers_have_their_own_ranks_and_scales(llama):
    patterns = {
        "rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 16},
        "alpha_pattern": {"v_proj": 40},
    }
    some = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "size": 0.2}
    made = [adapters.make(llama, **patterns), adapters.make(llama, **some)]
    await assert_all_exact(llama, made, max_loras=1)


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(
        [("mixtral", "tensor"), ("mixtral", "hosted tensor"), ("deepseek", "one")],
        quick=[("mixtral", "tensor")],
    ),
)
async def test_an_adapter_with_a_module_for_each_expert(base, layout):
    tensors, config, merged = adapters.by_hand(base, r"experts\.[1-9]\.|\.gate\.weight", rank=16)
    async with running(base, enable_lora=True, **_LAYOUTS[layout]) as engine:
        await engine.load_lora("a", tensors, config=config)
        assert_exact(merged, *await engine.complete([prompt(30)], scored(4, lora="a")))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "nemotron_h"])
async def test_stacks_that_are_targeted_as_parameters(name, base):
    stacks = ["up_proj" if name == "nemotron_h" else "gate_up_proj", "down_proj"]
    stacks = [f"experts.{each}" for each in stacks]
    both = adapters.make(base, target_modules=[], target_parameters=stacks, size=0.1)
    one = adapters.make(base, target_modules=[], target_parameters=stacks[:1], size=0.1)
    await assert_all_exact(base, [both, one], **_LAYOUTS["tensor"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"), [("llama", "gptq_desc_act"), ("qwen3_moe", "awq")]
)
async def test_over_quantised_weights(model_type, format):
    model, twin = quantised.quantised(model_type, format)
    made = adapters.make(twin)
    settings = {"enable_lora": True, "lora_modules": {"a": made.folder}, "tensor_parallel_size": 2}
    async with running(model, **settings) as engine:
        results = await engine.complete([prompt(30)], scored(4, lora="a", prompt_logprobs=5))
    assert_exact(made.merged, *results)


async def test_drafts_are_checked_under_the_adapter(llama, random_drafts):
    await assert_all_exact(llama, [adapters.make(llama)], speculative_model=llama)


@pytest.mark.exhaustive
async def test_an_fp8_pool_has_room_for_an_adapters_values(llama):
    larger = adapters.make(llama, target_modules=["v_proj"], size=0.25)
    far_larger = adapters.make(llama, target_modules=["v_proj"], size=2.0)
    async with running(llama, enable_lora=True, kv_cache_dtype="fp8") as engine:
        await engine.load_lora("a", larger.folder)
        results = await engine.complete([prompt(60)], scored(1, lora="a", prompt_logprobs=0))
        plain = await scored_replies(engine)
        with pytest.raises(InvalidRequestError, match=r"self_attn could make .* kv_cache_dtype"):
            await engine.load_lora("b", far_larger.folder)
    assert mean_distance(larger.merged, results) < 2 * mean_distance(llama, plain) < 0.3


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["flan", "bart"])
async def test_an_encoder_decoder(kind):
    model = encoders.checkpoint(kind)
    made = adapters.make(model, size=0.1)
    settings = {"enable_lora": True, "lora_modules": {"a": made.folder}, "tensor_parallel_size": 2}
    async with running(model, **settings) as engine:
        asked = [scored(6, lora=lora, ignore_eos=False) for lora in ("a", None)]
        (ours,), (plain,) = await asyncio.gather(*(engine.complete(["Hello"], p) for p in asked))
    encoders.assert_generated(made.merged, ours)
    encoders.assert_generated(model, plain)


async def test_whisper_hears_one_file_with_and_without_an_adapter():
    model = encoders.checkpoint("whisper")
    made = adapters.make(model, size=0.3, target_modules=["q_proj", "v_proj", "fc1"])
    samples = encoders.sound(0.8)
    expected = {None: model, "a": made.merged}
    expected = {lora: encoders.transcribed(each, samples)[:16] for lora, each in expected.items()}
    assert expected["a"] != expected[None]
    async with (
        running(model, enable_lora=True, lora_modules={"a": made.folder}) as engine,
        listening(engine) as site,
        Client(site.url) as client,
    ):
        for caller, lora in (engine, None), (engine, "a"), (client, None), (client, "a"):
            params = TranscriptionParams(lora=lora)
            (heard,) = (await caller.transcribe(encoders.audio_file(samples), params)).segments
            assert heard.token_ids[:16] == expected[lora]


@pytest.mark.exhaustive
async def test_an_encoder():
    model = encoders.checkpoint("bert")
    made = adapters.make(model, size=0.1, target_modules=["query", "value", "output.dense"])
    async with running(model, enable_lora=True, lora_modules={"a": made.folder}) as engine:
        (found,) = await engine.embed([prompt(9)], lora="a")
    assert found == pytest.approx(encoders.mean_vector(made.merged, prompt(9)), abs=1e-4)


@pytest.mark.exhaustive
async def test_a_tower_takes_only_an_adapter_that_leaves_it_as_it_is():
    model = vision.checkpoint("gemma3")
    trained = adapters.wrapped(model, target_modules=["q_proj"])
    tensors = {name: each for name, each in trained.state_dict().items() if ".lora_" in name}
    config = trained.peft_config["default"]
    async with running(model, enable_lora=True) as engine:
        with pytest.raises(InvalidRequestError, match=r"vision_tower.*q_proj.weight, which takes"):
            await engine.load_lora("a", tensors, config=config)
        for name, tensor in tensors.items():
            if "vision" in name and "lora_B" in name:
                tensor.zero_()
        await engine.load_lora("a", tensors, config=config)
        (result,) = await engine.complete([prompt(9)], scored(1, lora="a"))
    best = trained(torch.tensor([prompt(9)])).logits[0, -1].log_softmax(0).max()
    assert result.logprobs[0].logprob == pytest.approx(best.item(), abs=1e-3)
