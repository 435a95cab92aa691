"""Windows, Kimi and multimodal checkpoints on the native decoder, against transformers."""

import json
from pathlib import Path

import pytest
import transformers

from hocket.models.native.families import read_spec
from hocket.models.native.families.multimodal import WRAPPERS
from tests.support import tiny_models
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running
from tests.support.reference import assert_greedy

WINDOW = {"sliding_window": 20, "num_hidden_layers": 2}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
ALTERNATING = ("sliding_attention", "full_attention")
USUAL_WRAPPERS = ("kimi_k25", "llava", "mistral3")


async def reply(folder):
    """Long enough to pass any window here, in chunks that end inside pages."""
    settings = {"tensor_parallel_size": 2, "max_num_batched_tokens": 27, "micro_batching": "off"}
    async with running(folder, model_impl="native", **settings) as engine:
        (result,) = await engine.complete([prompt(70)], greedy(4, logprobs=2, prompt_logprobs=0))
    return result


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", WINDOW),
        ("mistral", WINDOW | {"layer_types": ALTERNATING}),
        ("mixtral", WINDOW),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 1, "layer_types": None}),
        ("qwen3", QWEN_WINDOW | {"layer_types": ALTERNATING}),
        ("qwen3_moe", QWEN_WINDOW),
    ],
)
async def test_windows_slide_in_the_layers_where_transformers_has_them(tmp_path, family, changes):
    folder = edited(tiny_models.checkpoint(family, num_hidden_layers=2), tmp_path, **changes)
    assert read_spec(json.loads(Path(folder, "config.json").read_text())).windows
    assert_greedy(folder, await reply(folder))


async def test_kimi_k2_runs_as_deepseek_without_its_own_code(tiny, tmp_path):
    shape = {"n_group": 1, "topk_group": 1}
    deepseek = edited(tiny("deepseek"), tmp_path / "deepseek", **shape)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kimi = edited(deepseek, tmp_path / "kimi", model_type="kimi_k2", auto_map=auto_map)
    Path(kimi, "own.py").write_text("raise SystemExit('this must not run')")
    assert_greedy(deepseek, await reply(kimi))


@pytest.mark.parametrize(
    "wrapper",
    [
        pytest.param(name, marks=[] if name in USUAL_WRAPPERS else [pytest.mark.exhaustive])
        for name in WRAPPERS
    ],
)
async def test_a_multimodal_checkpoint_serves_its_text_model(wrapper):
    folder = tiny_models.checkpoint(wrapper)
    assert_greedy(folder, await reply(folder))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_ties_its_head_and_names_its_text_model_as_in_transformers(wrapper):
    for top in {}, {"tie_word_embeddings": False}, {"tie_word_embeddings": True}:
        for text in {}, {"tie_word_embeddings": True}:
            spec = read_spec({"model_type": wrapper, "text_config": text, **top})
            theirs = transformers.AutoConfig.for_model(wrapper, text_config=dict(text), **top)
            assert spec.tie_word_embeddings == theirs.tie_word_embeddings
            assert spec.model_type == theirs.text_config.model_type


def test_a_wrappers_dtype_comes_before_its_text_models():
    config = {"model_type": "llava", "text_config": {"dtype": "float16"}}
    assert read_spec(config).dtype == "float16"
    assert read_spec(config | {"torch_dtype": "bfloat16"}).dtype == "bfloat16"
