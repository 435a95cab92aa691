"""One output holds the results of one input, one model and one set of settings."""

import shutil
from pathlib import Path

import pytest

from hocket.batch import identity
from hocket.runtime.config import EngineConfig
from tests.support import adapters, reference
from tests.support.batches import fixed_checkpoint, row, rows
from tests.support.checkpoints import edited

# These decide speed, room, placement or rounding, and no result.
FREE = {
    *(
        "model",
        "revision",
        "device",
        "executor",
        "data_parallel_size",
        "prefill_data_parallel_size",
        "tensor_parallel_size",
        "pipeline_parallel_size",
    ),
    *("replicas", "prefill_replicas", "decode_replicas", "prefill_tensor_parallel_size"),
    *("prefill_overrides", "stuck_timeout", "accelerator_type", "startup_timeout", "trace"),
    *("micro_batching", "micro_batching_layers", "overlap_scheduling", "enable_prefix_caching"),
    *("enforce_eager", "max_num_seqs", "max_waiting_seqs", "max_num_batched_tokens"),
    *("gpu_memory_utilization", "kv_cache_tokens", "speculative_model", "num_speculative_tokens"),
    *("model_impl", "allowed_media_domains", "limit_mm_per_prompt", "served_model_aliases"),
    *("enable_lora", "max_loras", "max_lora_rank", "placement_group", "gpus_per_shard"),
    "placement_group_bundles",
}
# These count by the files that they bring in.
BY_FILES = {"tokenizer", "tokenizer_revision", "trust_remote_code", "lora_modules"}
CHANGES = {
    "served_model_name": "other",
    "chat_template": "{{ 1 }}",
    "logprobs_mode": "processed_logprobs",
    "dtype": "float16",
    "kv_cache_dtype": "fp8_e4m3",
    "load_format": "dummy",
    "engine": "vllm",
    "max_model_len": "64",
    "hf_overrides": '{"rope_theta": 5}',
    "quantization": "int4",
    "double_sparsity": '{"tokens": 9}',
    "mm_processor_kwargs": '{"do_resize": false}',
    "seed": "0",
    "tool_call_parser": "hermes",
    "reasoning_parser": "qwen3",
    "default_chat_template_kwargs": '{"enable_thinking": false}',
    "generation_config": "vllm",
    "override_generation_config": '{"temperature": 0.5}',
    "vllm_args": '{"block_size": 32}',
    "batch_invariant": "true",
}


def half_done(job):
    assert job.run(rows(3)) == 0
    kept = job.output.read_bytes().splitlines(keepends=True)[0]
    job.output.write_bytes(kept)
    return kept


def flip_a_bit(weights):
    """In one embedding row, between two of the blocks that format 1 sampled."""
    content = bytearray(weights.read_bytes())
    content[4500] ^= 1
    weights.write_bytes(content)


def test_every_setting_is_known_to_change_results_or_not():
    assert set(EngineConfig.__struct_fields__) - FREE - BY_FILES == set(CHANGES)


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_setting_is_refused_by_name(job, echo, name):
    kept = half_done(job)
    engine = ["--engine", "vllm"] if name == "vllm_args" else []
    assert job.run(flags=["--" + name.replace("_", "-"), CHANGES[name], *engine]) == 1
    assert f"{name}) since" in job.err and job.output.read_bytes() == kept


def test_results_made_with_overrides_resume_only_with_the_same(job, echo):
    flags = ["--hf-overrides", '{"rope_theta": 5, "rms_norm_eps": 0.1}']
    assert job.run(rows(3), flags=flags) == 0
    assert job.run() == 1 and "(hf_overrides)" in job.err
    assert job.run(flags=["--hf-overrides", '{"rope_theta": 6}']) == 1
    assert job.run(flags=["--hf-overrides", '{"rms_norm_eps": 0.1, "rope_theta": 5}']) == 0


def test_results_made_with_quantised_weights_resume_only_with_the_same(job, echo):
    assert job.run(rows(3), flags=["--quantization", "int8"]) == 0
    assert job.run() == 1 and "(quantization)" in job.err
    assert job.run(flags=["--quantization", "fp8"]) == 1 and "(quantization)" in job.err
    assert job.run(flags=["--quantization", "int8"]) == 0


def test_rows_name_adapters_and_resume_only_with_the_same_content(job, llama, tmp_path):
    def flags(folder):
        return ["--enable-lora", "--lora-modules", f"poet={folder}"]

    made = adapters.make(llama)
    asked = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    content = "\n".join([row("a", model="poet", **asked), row("b", **asked)])
    assert job.run(content, flags(made.folder)) == 0
    tuned, plain = (result["response"]["body"] for result in job.results())
    assert (tuned["model"], plain["model"]) == ("poet", llama)
    ids = [5, 6, 7, *tuned["choices"][0]["token_ids"]]
    assert reference.logits(made.merged, ids)[2:-1].argmax(-1).tolist() == ids[3:]
    assert plain["choices"][0]["token_ids"] != ids[3:]
    lines = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(next(line for line in lines if b'"poet"' in line))
    for others in [], flags(adapters.make(llama, seed=1).folder):
        assert job.run(flags=others) == 1 and "(lora_modules)" in job.err
    assert job.run(flags=flags(shutil.copytree(made.folder, tmp_path / "moved"))) == 0
    assert "(1 were done" in job.out and job.results()[1]["response"]["body"]["model"] == llama


def test_trust_counts_only_where_there_is_code_to_run(job, echo, tmp_path):
    job.model = str(fixed_checkpoint(tmp_path / "model"))
    half_done(job)
    assert job.run(flags=["--trust-remote-code", "--hf-overrides", "{}"]) == 0
    Path(job.model, "modeling.py").write_text("")
    assert job.run(flags=["--trust-remote-code"]) == 1 and "trust_remote_code)" in job.err
    assert job.run() == 0


def test_a_default_may_be_named(job, echo, tmp_path):
    original = str(fixed_checkpoint(tmp_path / "model"))
    job.model = edited(original, tmp_path / "half", dtype="bfloat16", max_position_embeddings=64)
    half_done(job)
    assert job.run(flags=["--dtype", "float32"]) == 1 and "(dtype)" in job.err
    assert job.run(flags=["--dtype", "bfloat16", "--max-model-len", "64"]) == 0
    assert job.run() == 0 and "(3 were done" in job.out


def test_a_changed_file_is_refused_by_name_and_a_moved_one_is_not(job, echo, tmp_path):
    job.model = original = str(fixed_checkpoint(tmp_path / "model"))
    kept = half_done(job)
    job.model = edited(original, tmp_path / "rope", rope_theta=5)
    assert job.run() == 1 and "(config.json)" in job.err
    Path(job.model, "generation_config.json").write_text('{"top_k": 2}')
    assert job.run() == 1 and "(config.json, generation_config.json)" in job.err
    job.model = str(fixed_checkpoint(tmp_path / "row"))
    flip_a_bit(Path(job.model, "model.safetensors"))
    assert job.run() == 1 and "(its weights)" in job.err
    assert job.output.read_bytes() == kept
    job.model = str(fixed_checkpoint(tmp_path / "moved"))
    assert job.run(flags=["--kv-cache-tokens", "999"]) == 0 and "(1 were done" in job.out


def test_files_that_change_between_the_check_and_the_load_are_refused(job, echo, monkeypatch):
    job.model = str(fixed_checkpoint(job.input.with_name("model")))
    kept = half_done(job)
    read_version = identity.read_version

    def then_change(config):
        version = read_version(config)
        flip_a_bit(Path(job.model, "model.safetensors"))
        return version

    monkeypatch.setattr(identity, "read_version", then_change)
    assert job.run() == 1 and "while it was loading" in job.err
    assert job.output.read_bytes() == kept


@pytest.mark.parametrize(
    ("overrides", "stored"),
    [
        (None, "0_dcf82504b3e650ae_560261718718443737a4081c81c81ce57737"),
        ({"rope_theta": 5}, "0_bc78eed4acf584fe_560261718718443737a4081c81c81ce57737ddd737"),
    ],
)
def test_ids_of_format_2_from_before_quantization_still_match(tmp_path, overrides, stored):
    model = str(fixed_checkpoint(tmp_path / "model"))
    settings = {"served_model_name": "fixed", "hf_overrides": overrides}
    identity.Identity(EngineConfig(model, **settings), "0").check(2, stored)
    quantised = EngineConfig(model, quantization="int8", **settings)
    with pytest.raises(identity.ChangedError, match=r"\(quantization\)"):
        identity.Identity(quantised, "0").check(2, stored)


def test_a_result_file_of_format_1_resumes_and_goes_on_in_format_2(job, tmp_path):
    """Release 0.1.0 wrote the stored rows, with this checkpoint and these flags."""
    flags = ["--served-model-name", "fixed", "--chat-template", "{{ messages }}"]
    stored = Path(__file__).with_name("format_1")
    kept = (stored / "with_weights.jsonl").read_bytes()
    job.model = str(fixed_checkpoint(tmp_path / "model"))
    job.input = stored / "requests.jsonl"
    job.output = tmp_path / "results.jsonl"
    job.output.write_bytes(kept)
    assert job.run(flags=flags[:2]) == 1 and "the model has changed" in job.err
    assert job.run(flags=flags) == 0
    assert "3 rows: 2 succeeded, 1 refused, 0 left to retry (2 were" in job.out
    assert job.output.read_bytes().startswith(kept + b'{"id":"batch_req_2_')
    assert job.run(flags=flags) == 0 and "(3 were done" in job.out
    flip_a_bit(tmp_path / "model" / "model.safetensors")
    assert job.run(flags=flags) == 1 and "(its weights)" in job.err


def test_a_result_file_of_format_1_with_dummy_weights_resumes(job, tmp_path):
    stored = Path(__file__).with_name("format_1")
    kept = (stored / "results.jsonl").read_bytes()
    job.model = str(stored)
    job.input = stored / "requests.jsonl"
    job.output = tmp_path / "results.jsonl"
    job.output.write_bytes(kept)
    assert job.run(flags=["--load-format", "dummy"]) == 0 and "(2 were done" in job.out
    assert job.output.read_bytes().startswith(kept)
