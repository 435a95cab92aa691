"""`tokenizer`, `hf_overrides` and their kin, from the flags and Serve's arguments to a reply."""

import json

import msgspec
import numpy as np
import pytest
import transformers

from hocket import CheckpointError, EngineConfig, InvalidRequestError, SamplingParams
from hocket.api.errors import describe
from hocket.api.service import Service
from hocket.cli.flags import engine_config
from hocket.cli.main import build_parser
from hocket.engine import resolve
from tests.support import checkpoints
from tests.support.batches import Job, rows
from tests.support.checkpoints import edited
from tests.support.engines import greedy, running, whole

MESSAGES = [{"role": "user", "content": "a word"}]
NEW_SETTINGS = {
    "model_impl": "transformers",
    "trust_remote_code": True,
    "hf_overrides": {"eos_token_id": 3},
    "tokenizer": "other",
}


@pytest.fixture
def other_tokenizer(tmp_path):
    """A folder with no model in it."""
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    checkpoints.sentencepiece().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text("say {{ messages[0].content }}")
    return folder


def test_new_settings_come_after_the_released_ones():
    config = EngineConfig("m", None, None, None, "raw_logprobs", "cpu", "auto", "dummy", "vllm")
    assert config.engine == "vllm"
    assert EngineConfig.__struct_fields__.index("trace") == 34


def test_flags_take_them():
    flags = ["--model-impl", "transformers", "--trust-remote-code", "--tokenizer", "other"]
    arguments = ["serve", "m", *flags, "--hf-overrides", '{"eos_token_id": 3}']
    assert engine_config(build_parser().parse_args(arguments)) == EngineConfig("m", **NEW_SETTINGS)


@pytest.mark.exhaustive
def test_serves_arguments_take_them_even_as_strings():

    expected = EngineConfig("m", **NEW_SETTINGS)
    assert EngineConfig.read(NEW_SETTINGS | {"model": "m"}) == expected
    as_strings = {"trust_remote_code": "true", "hf_overrides": '{"eos_token_id": 3}'}
    assert EngineConfig.read(NEW_SETTINGS | {"model": "m"} | as_strings) == expected


@pytest.mark.parametrize("overrides", [[1], "{}", {"dtype": object()}, len])
def test_overrides_that_are_no_json_object_are_refused(overrides):
    with pytest.raises(ValueError, match="hf_overrides"):
        EngineConfig("m", hf_overrides=overrides)


async def test_another_tokenizer_gives_the_ids_the_template_and_the_grammars(tiny, other_tokenizer):
    oracle = transformers.AutoTokenizer.from_pretrained(other_tokenizer)
    model = tiny("spare_rows")
    async with running(model, tokenizer=other_tokenizer, speculative_model=model) as engine:
        completion = await whole(engine.generate("a word", greedy(1)))
        reply = await whole(engine.chat(MESSAGES, SamplingParams(regex="[a-z]{5}", seed=0)))
    assert completion.prompt_token_ids == oracle.encode("a word")
    assert reply.prompt_token_ids == oracle.apply_chat_template(MESSAGES)["input_ids"]
    assert oracle.decode(reply.token_ids, skip_special_tokens=True) == reply.text
    assert len(reply.text) == 5


def test_a_named_tokenizer_that_does_not_load_fails_the_start(llama, tmp_path):
    with pytest.raises(CheckpointError, match="no tokenizer files"):
        resolve.resolve_config(EngineConfig(llama, tokenizer=tmp_path))


def test_a_batch_job_does_not_resume_under_a_changed_tokenizer(
    tiny, other_tokenizer, tmp_path, capsys
):
    job = Job(tiny("spare_rows"), tmp_path, capsys)
    flags = ["--tokenizer", str(other_tokenizer)]
    assert job.run(rows(2), flags) == 0
    assert job.run(flags=flags) == 0
    assert job.run() == 1
    assert "tokenizer" in job.err
    (other_tokenizer / "chat_template.jinja").write_text("{{ messages }}")
    assert job.run(flags=flags) == 1
    assert "tokenizer" in job.err


def test_overrides_reach_the_model_and_not_its_draft(llama):
    config = EngineConfig(
        llama, speculative_model=llama, hf_overrides={"max_position_embeddings": 48}
    )
    settings = resolve.resolve_config(config).settings["both"]
    assert settings.max_model_len == 48
    assert settings.draft.model.max_positions > 48


async def test_a_model_without_a_template_completes_and_refuses_chats(llama, tmp_path):
    model = edited(llama, tmp_path, "tokenizer_config.json", drop=["chat_template"])
    async with running(model) as engine:
        service = Service(engine)
        reply = await service.answer("/v1/completions", {"prompt": "hi", "max_tokens": 1})
        with pytest.raises(InvalidRequestError, match="no chat template") as refusal:
            await service.answer("/v1/chat/completions", {"messages": MESSAGES})
    assert reply["usage"]["completion_tokens"] == 1
    assert describe(refusal.value)[0] == 400


async def test_a_models_limits_refuse_requests_with_their_reasons(llama, monkeypatch):
    describe_model = resolve.describe_model
    limits = {"prompt_embeds": "it needs ids", "max_model_len": "its rope changes there"}
    monkeypatch.setattr(
        resolve,
        "describe_model",
        lambda *args: msgspec.structs.replace(describe_model(*args), limits=limits),
    )
    async with running(llama) as engine:
        with pytest.raises(InvalidRequestError, match="it needs ids"):
            await whole(engine.generate(np.zeros((2, engine.info.hidden_size))))
        with pytest.raises(InvalidRequestError, match="its rope changes there"):
            await whole(engine.generate([5], greedy(engine.info.max_model_len)))
