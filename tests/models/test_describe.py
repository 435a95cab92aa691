"""Which implementation runs a checkpoint, and what neither does."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from hocket import CheckpointError, Engine, EngineConfig, InvalidRequestError
from hocket.models import inquiry
from hocket.models.describe import describe
from hocket.models.hosted.spec import HostedSpec
from hocket.models.native.spec import ModelSpec
from hocket.models.weights.checkpoint import Checkpoint
from tests.support import own_code, reference, tiny_models
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running
from tests.support.rewrites import with_tensors

BEYOND_NATIVE = [
    ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2"),
    ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"hidden_act": "gelu"}, "gelu"),
]
BEYOND_BOTH = [
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"architectures": ["LlamaForRewardModel"]}, "LlamaForRewardModel"),
    ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ({"text_config": {"quantization_config": {"quant_method": "aqlm"}}}, "aqlm"),
    ({"is_causal": False}, "bidirectional"),
]
BROKEN = [
    ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
    ({"hidden_size": "wide"}, "hidden_size"),
    ({"num_key_value_heads": 2}, "num_key_value_heads"),
    ({"model_type": None}, "model_type"),
]


@pytest.mark.parametrize(
    ("model_impl", "changes", "named"),
    [("native", *case) for case in BEYOND_NATIVE + BEYOND_BOTH]
    + [("transformers", *case) for case in BEYOND_BOTH]
    + [("auto", *case) for case in BROKEN],
)
async def test_what_cannot_run_is_refused_by_name_before_any_actor(
    llama, tmp_path, monkeypatch, model_impl, changes, named
):
    monkeypatch.delattr("hocket.engine.lifecycle.start_sharded")
    folder = edited(llama, tmp_path, **changes)
    with pytest.raises(CheckpointError, match=named):
        async with Engine(EngineConfig(model=folder, model_impl=model_impl, executor="local")):
            pass


def described(folder, **settings):
    return describe(Checkpoint.open(str(folder)), **settings)


async def reply(folder, **settings):
    async with running(folder, **settings) as engine:
        (result,) = await engine.complete([prompt(20)], greedy(3, logprobs=2))
    return result


def test_auto_prefers_native_and_transformers_is_always_hosted(llama):
    assert isinstance(described(llama).spec, ModelSpec)
    assert isinstance(described(llama, model_impl="transformers").spec, HostedSpec)


async def test_auto_hosts_what_native_does_not_implement(llama, tmp_path):
    folder = edited(llama, tmp_path, hidden_act="gelu")
    assert isinstance(described(folder).spec, HostedSpec)
    reference.assert_greedy(folder, await reply(folder))


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
async def test_overrides_give_the_results_of_an_edited_config(llama, tmp_path, model_impl):
    rope = {"rope_type": "linear", "factor": 4.0}
    overrides = {"rope_scaling": rope, "rope_theta": 50.0, "rms_norm_eps": 0.01}
    result = await reply(llama, model_impl=model_impl, hf_overrides=overrides)
    stored = {"rope_parameters": rope | {"rope_theta": 50.0}, "rms_norm_eps": 0.01}
    reference.assert_greedy(edited(llama, tmp_path, **stored), result)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_a_format_declared_only_beside_the_config_is_refused(llama, tmp_path, model_impl):
    beside = Path(edited(llama, tmp_path), "hf_quant_config.json")
    beside.write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(CheckpointError, match=r"quantisation \(.*W4A8_AWQ\)"):
        described(tmp_path, model_impl=model_impl)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["OurChatModel"]},
        {"architectures": None},
        {"hidden_act": "swish"},
        {"hidden_size": 72.0, "num_hidden_layers": "2", "rms_norm_eps": "1e-6"},
        {"rope_parameters": {"rope_type": "default", "rope_theta": "10000"}},
        {"attention_bias": None, "quantization_config": None, "rope_theta": None},
    ],
    ids=str,
)
def test_other_spellings_of_a_config_describe_the_same_model(llama, tmp_path, changes):
    assert described(edited(llama, tmp_path, **changes)) == described(llama)


def test_a_config_may_have_a_byte_order_mark_and_crlf(llama, tmp_path):
    file = Path(edited(llama, tmp_path), "config.json")
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b",", b",\r\n"))
    assert described(tmp_path) == described(llama)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
async def test_an_untied_checkpoint_without_a_head_only_embeds(tiny, tmp_path, model_impl):
    folder = with_tensors(edited(tiny("qwen2"), tmp_path), lambda t: t.pop("lm_head.weight"))
    async with running(folder, model_impl=model_impl) as engine:
        (vector,) = await engine.embed([prompt(9)])
        assert list(vector) == reference.embedding(tiny("qwen2"), prompt(9))
        with pytest.raises(InvalidRequestError, match="no output head"):
            await engine.complete([prompt(9)])


def test_a_head_under_another_name_is_a_head():
    info = described(tiny_models.checkpoint("gpt_neox"))
    assert not info.tied and not info.headless


@pytest.mark.parametrize("model_impl", ["auto", "native", "transformers"])
def test_a_checkpoints_code_runs_only_with_trust(llama, tmp_path, model_impl):
    folder = own_code.checkpoint(llama, tmp_path)
    named = "own_llama" if model_impl == "native" else "trust_remote_code"
    with pytest.raises(CheckpointError, match=named):
        described(folder, model_impl=model_impl)
    known_type = edited(folder, tmp_path / "known", model_type="llama")
    described(known_type, model_impl=model_impl)
    assert not own_code.has_run(tmp_path)


async def test_trusted_code_is_the_code_that_runs(llama, tmp_path):
    result = await reply(own_code.checkpoint(llama, tmp_path), trust_remote_code=True)
    assert own_code.has_run(tmp_path)
    reference.assert_greedy(edited(llama, tmp_path / "same", hidden_act="gelu"), result)


def test_trust_hosts_a_class_of_another_name_but_not_a_copy_of_a_native_one(llama, tmp_path):
    folder = edited(own_code.checkpoint(llama, tmp_path), tmp_path / "known", model_type="llama")
    assert isinstance(described(folder, trust_remote_code=True).spec, HostedSpec)
    auto_map = {"AutoModelForCausalLM": "absent.LlamaForCausalLM"}
    copy = edited(llama, tmp_path / "copy", auto_map=auto_map)
    assert described(copy, trust_remote_code=True) == described(llama)


def test_a_type_that_nobody_has_is_named(llama, tmp_path):
    with pytest.raises(CheckpointError, match="no model type 'unheard_of'"):
        described(edited(llama, tmp_path, model_type="unheard_of"))


def test_a_hosted_model_is_described_once_until_its_config_changes(llama, tmp_path, monkeypatch):
    questions = []
    answer = inquiry._answer
    monkeypatch.setattr(inquiry, "_answer", lambda asked: questions.append(asked) or answer(asked))
    folder = edited(llama, tmp_path, hidden_act="gelu")
    assert described(folder).dtype == "float32"
    assert described(folder, dtype="float16").dtype == "float16"
    assert len(questions) == 1
    assert described(edited(llama, tmp_path, hidden_act="gelu", vocab_size=99)).vocab_size == 99


DRIVER = """
import json, sys
from hocket import CheckpointError
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint

if sys.argv[2] == "no children":
    sys.executable = "absent"
try:
    found = repr(describe(Checkpoint.open(sys.argv[1])))
except CheckpointError as error:
    found = str(error)
print(json.dumps([found, "torch" in sys.modules]))
"""


@pytest.mark.exhaustive
def test_a_driver_learns_of_a_hosted_model_without_torch(llama, tmp_path, monkeypatch):
    def in_a_driver(folder, mode=""):
        command = [sys.executable, "-c", DRIVER, folder, mode]
        found, has_torch = json.loads(subprocess.check_output(command))
        assert not has_torch
        return found

    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    folder = tiny_models.checkpoint("qwen3_next")
    assert in_a_driver(folder) == repr(described(folder))
    assert in_a_driver(folder, "no children") == repr(described(folder))
    assert "trust_remote_code" in in_a_driver(own_code.checkpoint(llama, tmp_path))
