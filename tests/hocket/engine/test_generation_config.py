"""Each key of a checkpoint's generation settings gives `generate`'s tokens, or is named."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from hocket import EngineConfig, InvalidRequestError, SamplingParams
from hocket.engine import generation
from hocket.engine.request_settings import RequestSettings
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from tests.support import checkpoints, reference
from tests.support.checkpoints import EOS, edited
from tests.support.engines import prompt, running, whole

FILE = "generation_config.json"
PROMPT = prompt(6)
EAGER = [[[EOS], 50.0]]  # to end at once
# These change how `generate` works or what else it returns, or act only with a refused key.
IDLE = """
_from_model_config assistant_confidence_threshold assistant_early_exit assistant_lookbehind
bos_token_id cache_config cache_implementation compile_config continuous_batching_config
decoder_start_token_id disable_compile diversity_penalty early_stopping is_assistant length_penalty
low_memory max_cache_len max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
num_beam_groups output_attentions output_hidden_states output_logits output_scores pad_token_id
prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits
return_dict_in_generate speculation_type target_lookbehind transformers_version use_cache use_mtp
"""


def generated(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = reference.model(folder).generate(torch.tensor([PROMPT]), tokenizer=tokenizer)
    return ids[0, len(PROMPT) :].tolist()


def token(text):
    return checkpoints.byte_level().token_to_id(text)


def test_every_key_of_transformers_is_accounted_for():
    known = {
        *IDLE.split(),
        *generation.AS_PARAMS,
        *generation.HonouredKeys.__struct_fields__,
        *generation.REFUSED | generation.REFUSED_IF_SAMPLING | generation.REFUSED_IF_GREEDY,
    }
    assert set(transformers.GenerationConfig().to_dict()) - known == set()


CASES = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [*usual[:3], 99999]},
    "begin_suppress_tokens": lambda _: {"begin_suppress_tokens": [EOS], "sequence_bias": EAGER},
    "bad_words_ids": lambda usual: {"bad_words_ids": [[usual[1]], [EOS]]},
    "a bad word": lambda usual: {"bad_words_ids": [usual[2:5], [5, 6]]},
    "a bad word from the prompt on": lambda usual: {"bad_words_ids": [PROMPT[-2:] + usual[:1]]},
    "sequence_bias": lambda usual: {"sequence_bias": [[[9], 4.0]], "repetition_penalty": 3.0},
    "min_length": lambda _: {"min_length": 10, "sequence_bias": EAGER},
    "min_new_tokens": lambda _: {"min_length": 10, "min_new_tokens": 2, "sequence_bias": EAGER},
    "max_length": lambda _: {"max_length": 30, "max_new_tokens": None},
    "stop_strings": lambda _: {"stop_strings": ["aaa"], "sequence_bias": [[[token("a")], 50.0]]},
    "a special stop": lambda _: {
        "stop_strings": "</s>",
        "sequence_bias": EAGER,
        "eos_token_id": 7,
    },
}


@pytest.mark.parametrize("case", CASES)
async def test_the_tokens_are_those_of_generate(llama, tmp_path, case):
    usual = generated(llama)
    stored = {"do_sample": False, "max_new_tokens": 20} | CASES[case](usual)
    folder = edited(llama, tmp_path, FILE, **stored)
    async with running(folder) as engine:
        (result,) = await engine.complete([PROMPT])
    assert result.token_ids == generated(folder) != usual


@pytest.mark.parametrize("separate", [False, True])
async def test_config_json_counts_only_where_it_is_the_only_file(llama, tmp_path, separate):
    folder = edited(llama, tmp_path, suppress_tokens=generated(llama)[:1])
    if not separate:
        Path(folder, FILE).unlink()
    async with running(folder) as engine:
        (result,) = await engine.complete([PROMPT], SamplingParams(temperature=0, max_tokens=20))
    assert result.token_ids == generated(folder)
    assert (result.token_ids == generated(llama)) == separate


@pytest.mark.parametrize("draft", [None, "ngram", "model"])
async def test_suppressed_tokens_stay_out_under_bias_grammars_and_drafts(llama, tmp_path, draft):
    stored = {"suppress_tokens": [token("a"), EOS], "begin_suppress_tokens": [token("b")]}
    bias = {token("a"): 100, token("b"): 70, token("c"): 40, EOS: 100}
    settings = {"speculative_model": llama if draft == "model" else draft}
    async with running(edited(llama, tmp_path, FILE, **stored), **settings) as engine:

        async def text(**asked):
            params = SamplingParams(logit_bias=bias, max_tokens=8, temperature=0, **asked)
            return (await whole(engine.generate("acacbac", params))).text

        assert await text() == "cbbbbbbb"
        assert await text(regex="[abc]{1,4}") == "cbbb"
        with pytest.raises(InvalidRequestError, match="cannot be followed"):
            await text(regex="ca")


async def test_stop_strings_give_way_to_a_requests_own_and_to_a_grammar(llama, tmp_path):
    stored = {"stop_strings": ["aa"], "sequence_bias": [[[token("a")], 50.0]], "max_length": 3}
    asked = [SamplingParams(stop="b", max_tokens=4), SamplingParams(regex="aaa")]
    async with running(edited(llama, tmp_path, FILE, **stored)) as engine:
        assert [r.text for r in await engine.complete([PROMPT] * 2, asked)] == ["aaaa", "aaa"]


async def test_an_embedder_starts_with_a_key_that_only_its_generation_minds(llama, tmp_path):
    Path(edited(llama, tmp_path, FILE, num_beams=4), "modules.json").write_text("[]")
    async with running(str(tmp_path)) as engine:
        with pytest.raises(InvalidRequestError, match="num_beams"):
            await engine.complete([PROMPT])


@pytest.mark.parametrize(
    "stored",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"forced_eos_token_id": 0},
        {"typical_p": 0.5, "do_sample": True},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"sequence_bias": [[[5, 6], 1.0]]},
        {"suppress_tokens": "all"},
    ],
    ids=str,
)
def test_what_is_not_honoured_is_named(llama, tmp_path, stored):
    with pytest.raises(CheckpointError, match=f"{FILE}.*{next(iter(stored))}"):
        settings_of(edited(llama, tmp_path, FILE, **stored))


def test_numbers_may_be_whole_floats_or_strings(llama, tmp_path):
    stored = {"top_k": "50", "max_new_tokens": 8.0, "temperature": "0.5", "eos_token_id": [7.0]}
    stored |= {"num_beams": "1", "no_repeat_ngram_size": 0.0, "token_healing": "false"}
    settings = settings_of(edited(llama, tmp_path, FILE, **stored))
    assert settings.defaults(5) == {"temperature": 0.5, "top_k": 50, "max_tokens": 8}
    assert 7 in settings.eos


def test_keys_that_do_nothing_are_no_reason_to_refuse(llama, tmp_path):
    stored = {"num_beams": 1, "typical_p": 0.5, "length_penalty": 2, "chat_format": "chatml"}
    stored |= {"no_repeat_ngram_size": 0, "bad_words_ids": None, "top_k": 50.0}
    Path(edited(llama, tmp_path), FILE).write_text(json.dumps(stored))
    settings = settings_of(str(tmp_path))
    assert settings.defaults(5) == {"temperature": 1, "top_k": 50}


def settings_of(folder, **settings):
    return RequestSettings(EngineConfig(folder, **settings), Checkpoint.open(folder)).generation


def test_a_multimodal_checkpoints_settings_may_lie_in_its_text_config(llama, tmp_path):
    text_config = {"eos_token_id": [7, 8], "top_k": 5, "temperature": 0.1}
    model = edited(llama, tmp_path, eos_token_id=None, temperature=0.5, text_config=text_config)
    Path(model, FILE).write_text("{}")
    assert settings_of(model).eos >= {7, 8}
    Path(model, FILE).unlink()
    assert settings_of(model).defaults(1) == {"temperature": 0.5, "top_k": 5}


@pytest.mark.parametrize("override", [{"eos_token_id": 9}, {"text_config": {"eos_token_id": 9}}])
def test_an_overridden_eos_replaces_the_one_in_either_file(llama, tmp_path, override):
    model = edited(llama, tmp_path, FILE, eos_token_id=7)
    assert settings_of(model).eos & {7, 9} == {7}
    assert settings_of(model, hf_overrides=override).eos & {7, 9} == {9}


def test_an_override_replaces_keys_and_can_null_a_refused_one(llama, tmp_path):
    model = edited(llama, tmp_path, FILE, num_beams=4, top_k=5, top_p=0.5, do_sample=False)
    override = {"num_beams": None, "top_p": None, "temperature": 0.5, "presence_penalty": 1}
    settings = settings_of(model, override_generation_config=override)
    assert settings.defaults(5) == {"temperature": 0.5, "top_k": 5, "presence_penalty": 1}


@pytest.mark.parametrize("override", [{"temperature": -1}, {"num_beams": 2}, {"top_k": "many"}])
def test_a_bad_override_is_named(llama, override):
    with pytest.raises(CheckpointError, match=f"override_generation.*{next(iter(override))}"):
        settings_of(llama, override_generation_config=override)


def test_vllms_defaults_keep_only_the_checkpoints_eos(llama, tmp_path):
    stored = {"top_k": 5, "do_sample": False, "num_beams": 4, "suppress_tokens": [9]}
    model = edited(llama, tmp_path, FILE, eos_token_id=7, **stored)
    settings = settings_of(model, generation_config="vllm", override_generation_config={"top_p": 0})
    assert (settings.defaults(5), settings.bias) == ({"temperature": 1, "top_p": 0}, {})
    assert 7 in settings.eos


async def test_overridden_max_new_tokens_bind_every_request(llama):
    asked = [SamplingParams(ignore_eos=True, max_tokens=count) for count in (None, 2, 9)]
    async with running(llama, override_generation_config={"max_new_tokens": 3}) as engine:
        results = await engine.complete([PROMPT] * 3, asked)
    assert [len(result.token_ids) for result in results] == [3, 2, 3]
