"""The sweep of all model types passes, and would not if a part of a model were lost."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hocket.runtime.cache.manager import CacheManager
from tests.support import comparison, reference
from tests.support.checkpoints import edited
from tests.support.engines import cases, prompt, running
from tests.support.tiny_configs import CHUNK, WINDOW
from tests.support.tiny_models import checkpoint

SCRIPT = Path(__file__).parents[3] / "scripts/sweep_models.py"


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_every_causal_type_is_exact_or_refused():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, re.findall(r".* (?:wrong|crashed) .*", done.stdout) or done.stderr
    assert int(re.search(r"(\d+) exact,", done.stdout)[1]) >= 110


async def faults_of(served, model):
    async with running(served, **comparison.SETTINGS) as engine:
        return await comparison.faults(engine, model)


def cases_of(faults):
    return [fault.partition(":")[0] for fault in faults]


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    cases(
        [
            ("gemma2", "attn_logit_softcapping", None),
            ("gemma2", "final_logit_softcapping", None),
            ("gemma3_text", "sliding_window", WINDOW + 1),
            ("llama4_text", "attention_chunk_size", CHUNK + 1),
            ("gpt_oss", "swiglu_limit", 7.0),
        ],
        quick=[("gemma3_text", "sliding_window", WINDOW + 1)],
    ),
)
async def test_an_ignored_cap_or_a_window_one_too_long_shows(tmp_path, model_type, key, value):
    model = checkpoint(model_type)
    faults = await faults_of(edited(model, tmp_path, **{key: value}), model)
    assert cases_of(faults) == ["chunked", "packed", "shared prefix"]


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("gpt_oss", "sinks", -1e4),
        ("gpt_oss", "o_proj.bias", 0),
        ("gemma3_text", "k_norm.weight", 0),
        ("gemma4_text", "layer_scalar", 1),
        ("glm4_moe", "e_score_correction_bias", 0),
    ],
)
def test_a_lost_sink_bias_norm_or_buffer_shows(tmp_path, model_type, name, value):
    model = checkpoint(model_type)
    without = edited(model, tmp_path)
    tensors = load_file(f"{model}/model.safetensors")
    for stored, tensor in tensors.items():
        if stored.endswith(name):
            tensor.fill_(value)
    save_file(tensors, f"{without}/model.safetensors")
    expected = reference.logits(model, prompt(70)).log_softmax(1)
    found = reference.logits(without, prompt(70)).log_softmax(1)
    assert (found - expected).abs().max() > 100 * comparison.TOLERANCE


@pytest.mark.parametrize("model_type", cases(["qwen3_next", "nemotron_h"], quick=["nemotron_h"]))
async def test_a_state_that_a_prefix_hit_loses_shows(monkeypatch, model_type):
    restore = CacheManager.restore

    def losing(manager, lease, hit):
        if copy := restore(manager, lease, hit):
            manager.copied(copy)

    monkeypatch.setattr(CacheManager, "restore", losing)
    model = checkpoint(model_type)
    assert cases_of(await faults_of(model, model)) == ["shared prefix"]
