"""Configs as trainers and publishers save them, and checkpoints with code of their own."""

import inspect
import json
from pathlib import Path

import pytest
from transformers.models.llama import modeling_llama

from hocket import CheckpointError
from hocket.models.describe import describe
from hocket.models.weights.checkpoint import Checkpoint
from tests.support import own_code, reference, tiny_models
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running
from tests.support.tiny_configs import tiny_config


def described(folder, **settings):
    return describe(Checkpoint.open(str(folder)), model_impl="transformers", **settings)


def config_of(model_type):
    return json.loads(tiny_config(model_type).to_json_string())


def only_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


async def assert_answers_as(original, folder, **settings):
    async with running(folder, **settings) as engine:
        (result,) = await engine.complete([prompt(9)], greedy(4))
    reference.assert_greedy(original, result)


async def test_what_a_trainer_asked_a_forward_to_return_is_ignored(tmp_path):
    original = tiny_models.checkpoint("olmoe")
    asked = ["output_attentions", "output_hidden_states", "output_router_logits"]
    folder = edited(original, tmp_path, return_dict=False, **dict.fromkeys(asked, True))
    await assert_answers_as(original, folder)


def test_a_multimodal_config_without_its_text_model_is_not_given_the_default_one(tmp_path):
    flat = config_of("gemma3_text") | {"model_type": "gemma3"}
    with pytest.raises(CheckpointError, match="lacks 'text_config'"):
        described(only_config(tmp_path, flat))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": "wide"}, "transformers rejects its config.json .*hidden_size"),
        ({"hidden_act": "unheard_of"}, "cannot build a model from its config.json .*unheard_of"),
        ({"num_experts_per_tok": 99}, "fails in a dry run"),
    ],
)
def test_an_error_in_transformers_is_given_with_where_it_came_from(tmp_path, changes, reason):
    with pytest.raises(CheckpointError, match=reason):
        described(only_config(tmp_path, config_of("olmoe") | changes))


def test_nobody_is_asked_whether_to_run_a_towers_code(llama, tmp_path, monkeypatch):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "y")
    folder = Path(own_code.checkpoint(llama, tmp_path))
    tower = {
        "model_type": "blip_text_model",
        "_name_or_path": str(folder),
        "auto_map": {"AutoModel": "own.OwnForCausalLM"},
    }
    with pytest.raises(CheckpointError):
        described(only_config(folder, config_of("llava") | {"vision_config": tower}))
    assert not questions and not own_code.has_run(tmp_path)


def test_a_copy_of_a_class_that_transformers_has_gives_way_to_it(tmp_path):
    auto_map = {"AutoConfig": "old.Phi3Config", "AutoModelForCausalLM": "old.Phi3ForCausalLM"}
    folder = only_config(tmp_path, config_of("phi3") | {"auto_map": auto_map})
    assert described(folder, trust_remote_code=True).spec.code is None


def with_older_llama(llama, folder, addition=""):
    """The whole of Llama's code, which looks its attention up as before transformers 5."""
    code = inspect.getsource(modeling_llama)
    code = code.replace("from ...", "from transformers.")
    code = code.replace("from .configuration_llama", "from transformers")
    code = code.replace("ALL_ATTENTION_FUNCTIONS.get_interface(", "ALL_ATTENTION_FUNCTIONS.get(")
    code += f"\n\nclass OlderForCausalLM(LlamaForCausalLM):\n    pass\n\n\n{addition}\n"
    edited(llama, folder, auto_map={"AutoModelForCausalLM": "older.OlderForCausalLM"})
    (folder / "older.py").write_text(code)
    return str(folder)


async def test_code_for_the_older_attention_interface_runs(llama, tmp_path):
    await assert_answers_as(llama, with_older_llama(llama, tmp_path), trust_remote_code=True)


def test_a_rope_that_only_a_constructor_computes_is_not_left_at_zero(llama, tmp_path):
    own_init = "LlamaPreTrainedModel._init_weights = lambda self, module: None"
    with pytest.raises(CheckpointError, match="inv_freq unset"):
        described(with_older_llama(llama, tmp_path, own_init), trust_remote_code=True)
