"""What follows `vllm serve` may follow `hocket serve`."""

import json
import shlex
from importlib.metadata import version

import pytest

from hocket import EngineConfig
from hocket.actors.vllm import check_settings
from hocket.cli.main import main
from hocket.cli.serve import api_keys, model_configs
from hocket.cli.vllm_flags import VLLM_FLAGS
from tests.support.commands import parsed, refusal, served

NGRAM = {"speculative_model": "ngram", "num_speculative_tokens": 4}
LORAS = {"enable_lora": True, "lora_modules": {"a": "/x=1,2", "b": "org/y"}}
HONOURED = {
    "-tp 2 -pp 3 -dp 4": {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 3,
        "data_parallel_size": 4,
    },
    "-tp=2": {"tensor_parallel_size": 2},
    "-tp 2 --tensor_parallel_size 4": {"tensor_parallel_size": 4},
    "--tensor-parallel 2": {"tensor_parallel_size": 2},
    "-q fp8": {"quantization": "fp8"},
    "--quantization None": {},
    "--quantization auto_awq": {"quantization": "awq"},
    "--reasoning-parser ''": {},
    "--max-model-len 32k": {"max_model_len": 32_000},
    "--max_model_len=32K": {"max_model_len": 32_768},
    "--max-model-len 25.6k": {"max_model_len": 25_600},
    "--max-model-len -1": {},
    "--max-model-len auto": {},
    "--max-num-batched-tokens 8K": {"max_num_batched_tokens": 8192},
    "--dtype half": {"dtype": "float16"},
    "--dtype float": {"dtype": "float32"},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8_e4m3"},
    "--model-impl vllm": {"model_impl": "native"},
    "--seed 0": {"seed": 0},
    "--seed -3": {"seed": -3},
    "--gpu-memory-utilization .8": {"gpu_memory_utilization": 0.8},
    "--served-model-name a b_c": {"served_model_name": "a", "served_model_aliases": ("b_c",)},
    "--served-model a": {"served_model_name": "a"},
    "--no_enable_prefix_caching": {"enable_prefix_caching": False},
    "--enforce-eager --no-enforce-eager": {},
    "--enforce-eager True": {"enforce_eager": True},
    "--trust_remote_code=false": {},
    "--no-async-scheduling": {"overlap_scheduling": False},
    "--tool-call-parser hermes": {"tool_call_parser": "hermes"},
    "--reasoning-parser qwen3": {"reasoning_parser": "qwen3"},
    "--structured-outputs-config.reasoning_parser qwen3": {"reasoning_parser": "qwen3"},
    "--generation-config vllm": {"generation_config": "vllm"},
    "--override-generation-config.top_k 5": {"override_generation_config": {"top_k": 5}},
    "--default-chat-template-kwargs.enable_thinking=False": {
        "default_chat_template_kwargs": {"enable_thinking": False}
    },
    "--hf-overrides.a.b_c 1 --hf_overrides.a.d x --hf-overrides.e+ f,g": {
        "hf_overrides": {"a": {"b_c": 1, "d": "x"}, "e": ["f", "g"]}
    },
    """--rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}'""": {
        "hf_overrides": {"a": 1, "rope_scaling": {"factor": 4}}
    },
    "--limit-mm-per-prompt image=2,video=0": {"limit_mm_per_prompt": {"image": 2, "video": 0}},
    """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'""": {
        "limit_mm_per_prompt": {"image": 2}
    },
    "--language-model-only": {"limit_mm_per_prompt": {"image": 0}},
    """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""": NGRAM,
    "--speculative-config.method ngram -sc.num_speculative_tokens 4": NGRAM,
    "--speculative-model [ngram] --num-speculative-tokens 4": NGRAM,
    """-sc '{"model": "org/small"}'""": {"speculative_model": "org/small"},
    "--load-format dummy": {"load_format": "dummy"},
    "--enable-lora --max-loras 2 --max-lora-rank 64": {
        "enable_lora": True,
        "max_loras": 2,
        "max_lora_rank": 64,
    },
    "--enable-lora --lora-modules a=/x=1,2 b=org/y": LORAS,
    """--enable-lora --lora-modules a=/x=1,2 '{"name": "b", "path": "org/y"}'""": LORAS,
    """--enable-lora --lora-modules '{"a": "/x=1,2", "b": "org/y"}'""": LORAS,
    "--placement-group g --placement-group-bundles 2 0": {
        "placement_group": "g",
        "placement_group_bundles": (2, 0),
    },
    "--batch-invariant": {"batch_invariant": True},
    "--placement-group g --gpus-per-shard 0.4": {"placement_group": "g", "gpus_per_shard": 0.4},
}
NOTED = [
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--enable-reasoning",
    "--enable-sleep-mode",
    "--max-cpu-loras 4",
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-log-stats",
    "--uvicorn-log-level warning",
    "--swap-space 16",
    "--cpu-offload-gb 10",
    "--block-size 16",
    "--distributed-executor-backend mp",
    "--enable-expert-parallel",
    "--disable-custom-all-reduce",
    "--guided-decoding-backend xgrammar",
    "--chat-template-content-format string",
    "--tokenizer-mode mistral",
    "--config-format mistral",
    "--load-format safetensors",
    "--kv-cache-dtype bfloat16",
    "--quantization moe_wna16",
    "--max-logprobs 5",
    "--mm-encoder-tp-mode data",
    "--mm-processor-cache-gb 0",
    "--allowed-local-media-path /",
    "--api-server-count 4",
    "--runner pooling",
    "--task generate",
    "--no-allow-credentials",
    "-O3",
    "-O 3",
    "-O.level=3",
    """--compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
    "-cc.mode=3",
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
    """--speculative-config '{"model": "org/EAGLE3-small", "num_speculative_tokens": 3}'""",
]


@pytest.mark.parametrize("flags", HONOURED)
def test_a_flag_is_honoured_in_vllms_spelling(flags):
    assert served(f"m {flags}") == EngineConfig("m", **HONOURED[flags])
    assert parsed(f"serve m {flags}").notes == []


@pytest.mark.parametrize("flags", NOTED)
def test_a_flag_that_changes_no_result_gets_one_line(flags):
    assert served(f"m {flags}") == served(f"{flags} m") == EngineConfig("m")
    (note,) = parsed(f"serve m {flags}").notes
    assert note.startswith("--") and " has no effect: " in note and "\n" not in note


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--ssl-keyfile key.pem", "--ssl-keyfile is not supported: Hocket speaks plain HTTP"),
        ("--middleware auth.check", "write --api-key"),
        ("--lora-modules a=b other", "--lora-modules: write each adapter as NAME=PATH"),
        ("--lora-modules a=b a=c", "'a' is given twice"),
        ("--lora-target-modules q_proj", "every layer that it has weights for"),
        ("--nnodes 2", "`ray start`"),
        ('--kv-transfer-config \'{"kv_role": "kv_both"}\'', "--prefill-replicas"),
        ("--convert classify", "--convert is not supported"),
        ("--load-format gguf", "write auto"),
        ("-q bitsandbytes", "write int8, int4 or fp8"),
        ("--kv-cache-dtype nvfp4", "write auto, fp8"),
        ("--kv-cache-dtype bfloat16 --dtype half", "follows --dtype"),
        ("--max-model-lne 9", "did you mean --max-model-len?"),
        ("--disable-prefix-caching", "did you mean --no-enable-prefix-caching?"),
        ("--api-key k \N{EN DASH}tp 2", "type -tp again"),
        ("\N{EM DASH}max_model_len=9", "type --max-model-len again"),
        ("\\ --no-enforce-eager", "type --no-enforce-eager again"),
        ("\\  --port 1", "a space after a line's backslash"),
        ("-tp two", "takes a whole number"),
        ("--max-num 9", "could be any of"),
        ("--max-model-len 1.5K", "32K (32,768)"),
        ("--max-model-len", "needs a value"),
        ("--block-size many", "--block-size takes a number"),
        ("--hf-overrides {a", "is not JSON"),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--dtype.a 1", "--dtype is not JSON"),
        ("--enforce-eager=maybe", "true or false"),
        ("--speculative-config.num_speculative_tokens 3", "needs a model"),
        ("--model other", "name the model once"),
        ("--generation-config /no/such/folder", "auto, vllm or a folder"),
        ("'--\x1b[2J'", "\\x1b[2J"),
    ],
)
def test_a_refusal_says_what_to_write(flags, says, capsys):
    (line,) = refusal(f"serve m {flags}", capsys).splitlines()
    assert says in line


def test_all_the_refused_flags_are_named_at_once(capsys):
    lines = refusal("serve m --headless --uds /a --grpc", capsys).splitlines()
    assert [line.split()[2] for line in lines] == ["--headless", "--uds", "--grpc"]


@pytest.mark.parametrize("engine", ["hocket", "vllm"])
def test_no_flag_of_the_table_is_dropped_in_silence(engine, capsys):
    samples = {"": "", "N": "2", "X": "0.5", "TEXT": "word", "JSON": """'{"a": 1}'"""}
    for flag in VLLM_FLAGS.values():
        if flag.verdict == "honoured":
            continue
        line = f"m --engine {engine} {flag.spellings[-1]} {samples[flag.kind.rstrip('.?')]}"
        if flag.to_vllm and engine == "vllm":
            config = served(line)
            assert list(config.vllm_args) == [flag.name[2:].replace("-", "_")]
            check_settings(config)
        elif flag.verdict == "noted":
            assert parsed(f"serve {line}").notes == [f"{flag.name} has no effect: {flag.says}"]
        else:
            assert f"{flag.name} is not supported: {flag.says}" in refusal(f"serve {line}", capsys)


def test_with_vllm_as_the_engine_its_own_flags_join_vllm_args():
    flags = "--block-size 32 --no-enable-chunked-prefill -cc.mode 0 --kv-cache-memory-bytes 1G"
    config = served(f"m --engine vllm {flags} -sc.method mtp --vllm-args.watermark 0.5")
    assert config.vllm_args == {
        "block_size": 32,
        "enable_chunked_prefill": False,
        "compilation_config": {"mode": 0},
        "kv_cache_memory_bytes": 2**30,
        "speculative_config": {"method": "mtp"},
        "watermark": 0.5,
    }


def test_a_value_that_only_vllm_has_joins_vllm_args():
    config = served("m --engine vllm -q quark --kv-cache-dtype fp8 --load-format mistral")
    assert config.vllm_args == {"quantization": "quark", "load_format": "mistral"}
    assert (config.quantization, config.kv_cache_dtype) == (None, "fp8_e4m3")
    check_settings(config)


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key k --served-model-name a",
        "--model m --api-key k --served-model-name a",
        "--api-key k --served-model-name a --model=m",
        "--served-model-name a --api-key k m",
        "--api-key k --served-model-name a m",
        "--api-key k --served-model-name a -- m",
    ],
)
def test_the_model_may_stand_anywhere(line):
    assert served(line) == EngineConfig("m", served_model_name="a")
    assert parsed(f"serve {line}").api_key == ["k"]


def test_a_key_is_never_taken_for_a_model_nor_shown(capsys):
    assert parsed("serve m --api-key sk-1 sk-2").api_key == ["sk-1", "sk-2"]
    models = model_configs(parsed("serve --api-key sk-1 org/a org/b"))
    assert [config.model for config in models] == ["org/a", "org/b"]
    for line in "serve --api-key sk-1 sk-2 m", "chat m --api-key sk-1 sk-2", "serve --api-kye=sk-1":
        assert "sk-" not in refusal(line, capsys)


def test_a_model_is_never_taken_for_a_key(capsys, tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text("model: m\napi-key: [sk-1, sk/2]")
    assert parsed(f"serve --config {file}").api_key == ["sk-1", "sk/2"]
    for line in "m --api-key sk-1 org/b", f"--config {file} --api-key sk-1 {tmp_path}":
        assert "put each MODEL first" in refusal(f"serve {line}", capsys)


def test_vllms_variable_guards_the_server(monkeypatch):
    monkeypatch.delenv("HOCKET_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "sk-1")
    assert api_keys(parsed("serve m")) == ["sk-1"]
    assert api_keys(parsed("serve m --api-key sk-2")) == ["sk-2"]
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ValueError, match="VLLM_API_KEY must not be empty"):
        api_keys(parsed("serve m"))


def test_a_variable_that_would_change_results_is_refused_after_the_notes(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    assert main(["serve", "m", "--enable-auto-tool-choice"]) == 1
    noted, refused = capsys.readouterr().err.splitlines()
    assert noted == "hocket: --enable-auto-tool-choice has no effect: tool calls are always parsed"
    assert refused.startswith("hocket: $VLLM_USE_MODELSCOPE is not supported")


def test_vllms_variable_asks_for_the_same_bits_unless_a_flag_says_otherwise(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert served("m").batch_invariant
    assert not served("m --no-batch-invariant").batch_invariant


@pytest.mark.parametrize(
    "listed",
    [
        """['a=/x=1,2', {name: b, path: org/y, base_model_name: m}]""",
        """['a=/x=1,2', '{"name": "b", "path": "org/y"}']""",
        """{a: '/x=1,2', b: org/y}""",
    ],
)
def test_a_file_lists_adapters_in_any_form(listed, tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text(f"enable-lora: true\nlora-modules: {listed}")
    assert served(f"m --config {file}") == EngineConfig("m", **LORAS)


def test_a_folders_sampling_defaults_replace_the_checkpoints(tmp_path):
    stored = {"temperature": 0.5, "top_k": 9, "eos_token_id": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    folder = shlex.quote(str(tmp_path))
    config = served(f"m --generation-config {folder} --override-generation-config.top_k 4")
    assert config.generation_config == "vllm"
    assert config.override_generation_config == {"temperature": 0.5, "top_k": 4}


def test_the_hubs_flags_become_its_variables():
    environment = parsed("serve m --download-dir /models --hf-token hf_1").environment
    assert environment == {"HF_HUB_CACHE": "/models", "HF_TOKEN": "hf_1"}


def test_a_batch_job_takes_the_flags_of_run_batch():
    arguments = parsed("batch --input-file a --output_file b --model m -tp 2")
    assert (arguments.input, arguments.output, arguments.model) == ("a", "b", "m")


def test_prompts_are_left_as_they_are():
    arguments = parsed("generate m --served-model-name a '- a_b' --enforce-eager true -- --x_y.z")
    assert arguments.prompts == ["- a_b", "true", "--x_y.z"]
    assert parsed("generate m --lora-modules a=b x=1").prompts == ["x=1"]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--version", version("hocket")),
        ("serve --version", version("hocket")),
        ("serve --help", "-tp N"),
        ("serve --help=swap_space", "noted: a preempted sequence is computed again"),
        ("serve --help=all", "--ssl-keyfile"),
    ],
)
def test_help_and_version_need_no_model(line, shown, capsys):
    with pytest.raises(SystemExit) as ended:
        parsed(line)
    assert ended.value.code == 0 and shown in capsys.readouterr().out


def test_vllms_name_for_a_batch_job_is_taken():
    assert parsed("run-batch --model m -i in -o out").run is parsed("batch m -i in -o out").run
