import pytest

from hocket import EngineConfig
from hocket.check.original import Original
from hocket.cli.main import main
from hocket.models.describe import describe
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.weights.checkpoint import Checkpoint
from hocket.runtime.execution.loaded_model import LoadedModel
from tests.support import adapters, own_code, tiny_models
from tests.support.checkpoints import edited
from tests.support.engines import cases
from tests.support.quantised import original as plain_model
from tests.support.quantised import quantised
from tests.support.rewrites import with_tensors

PASSED = dict.fromkeys(["whole", "cached", "chunked", "split"], "ok")
LONG = '--hf-overrides {"max_position_embeddings":2048}'


def check(capsys, model, flags="--device cpu"):
    """The exit status, and each path's result without graphs."""
    status = main(["check", model, "--executor", "local", *flags.split()])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    return status, {row[0]: row[6] for row in rows if row[1] == "off"}


@pytest.mark.parametrize(
    "flags",
    ["--tensor-parallel-size 2", "--dtype bfloat16", "--kv-cache-dtype fp8_e4m3"],
)
def test_a_sound_machine_passes(llama, device, capsys, flags):
    assert check(capsys, llama, f"--device {device} {flags} {LONG}") == (0, PASSED)


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [(LONG, "FAILED:"), pytest.param("", "skipped:", marks=pytest.mark.exhaustive)],
)
def test_a_gpu_gets_a_long_prompt_too_if_it_fits(llama, capsys, monkeypatch, flags, verdict):
    hidden = LoadedModel.forward

    async def off_when_long(self, rows, *args, **kwargs):
        return await hidden(self, rows, *args, **kwargs) * (1.01 if len(rows) > 1024 else 1)

    monkeypatch.setattr("hocket.check.trials._LONG_DEVICE", "cpu")
    monkeypatch.setattr(LoadedModel, "forward", off_when_long)
    main(["check", llama, "--executor", "local", "--device", "cpu", *flags.split()])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert {row[0]: row[6] for row in rows if row[1] == "on"} == PASSED | {"long": verdict}


@pytest.mark.exhaustive
def test_adapters_and_the_same_bits_change_no_verdict(llama, capsys):
    flags = f"--batch-invariant --enable-lora --lora-modules a={adapters.make(llama).folder}"
    capsys.readouterr()
    assert check(capsys, llama, f"--device cpu {flags}") == (0, PASSED)


def test_a_cpus_graphs_are_checked_too(llama, capsys):
    assert main(["check", llama, "--executor", "local", "--device", "cpu"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert {row[0]: row[6] for row in rows if row[1] == "on"} == PASSED


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gemma3", ""),
        pytest.param("qwen3_next", "", marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", "--dtype bfloat16", marks=pytest.mark.exhaustive),
        pytest.param("mistral", "--kv-cache-dtype fp8_e4m3", marks=pytest.mark.exhaustive),
        pytest.param("llava", "", marks=pytest.mark.exhaustive),
    ],
)
def test_hosted_multimodal_and_windowed_models_pass(tmp_path, capsys, model_type, flags):
    generic = {"tokenizer_class": "TokenizersBackend"}  # Gemma's own needs its own vocabulary.
    folder = edited(
        tiny_models.checkpoint(model_type), tmp_path, "tokenizer_config.json", **generic
    )
    assert check(capsys, folder, f"--device cpu {flags}") == (0, PASSED)


QUANTISED = [
    ("llama", "awq"),
    ("llama", "gptq_desc_act"),
    ("llama", "modelopt_nvfp4_own_file"),
    ("mixtral", "fp8_block"),
    ("gpt_oss", "mxfp4"),
]
ON_LOAD = [
    ("llama", "int4 --dtype float32 --tensor-parallel-size 2"),
    ("llama", "int4 --dtype bfloat16"),
    ("llama", "int8 --dtype bfloat16"),
    ("deepseek_v3", "int4"),
    ("gpt2", "fp8"),
    ("gpt_oss", "int4"),
]


@pytest.mark.parametrize(("model_type", "format"), cases(QUANTISED, quick=QUANTISED[:1]))
def test_a_quantised_checkpoint_is_compared_on_its_dequantised_values(capsys, model_type, format):
    folder, _ = quantised(model_type, format)
    assert (
        main(["check", folder, "--executor", "local", "--device", "cpu", "--dtype", "float32"]) == 0
    )
    assert "on the dequantised values" in capsys.readouterr().out


@pytest.mark.parametrize(("model_type", "flags"), cases(ON_LOAD, quick=ON_LOAD[:1]))
def test_so_are_weights_that_are_quantised_while_loading(capsys, model_type, flags):
    assert check(capsys, plain_model(model_type), f"--device cpu --quantization {flags}") == (
        0,
        PASSED,
    )


def test_the_reference_has_the_overrides_too(tiny, tmp_path, capsys):
    kimi = edited(tiny("deepseek"), tmp_path, model_type="kimi_k2")
    assert check(capsys, kimi, '--device cpu --hf-overrides {"rope_theta":30}') == (0, PASSED)


@pytest.mark.exhaustive
def test_the_reference_runs_trusted_code(llama, tmp_path, capsys):
    folder = own_code.checkpoint(llama, tmp_path)
    assert check(capsys, folder, "--device cpu --trust-remote-code") == (0, PASSED)


def test_the_reference_does_not_offer_to_run_a_towers_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    tower = {
        "model_type": "blip_text_model",  # It has a config class, and none in AutoModel.
        "_name_or_path": own_code.checkpoint(llama, tmp_path),
        "auto_map": {"AutoModel": "own.OwnForCausalLM"},
    }
    folder = edited(tiny_models.checkpoint("llava"), tmp_path / "llava", vision_config=tower)
    checkpoint = Checkpoint.open(folder)
    original = Original(EngineConfig(model=folder), checkpoint, describe(checkpoint))
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        original.check_memory()
    assert not own_code.has_run(tmp_path)


def test_tensors_that_transformers_does_not_find_make_no_reference(llama, tmp_path):
    def wrap(stored):
        for name in list(stored):
            stored[f"_orig_mod.{name}"] = stored.pop(name)

    folder = with_tensors(edited(llama, tmp_path), wrap)
    checkpoint = Checkpoint.open(folder)
    original = Original(EngineConfig(model=folder), checkpoint, describe(checkpoint))
    with pytest.raises(ValueError, match=r"does not find model\.layers\.0\."):
        original.load("float32")


def test_a_fault_of_one_path_fails_that_path_alone(llama, capsys, monkeypatch):
    hidden = LoadedModel.forward

    async def off_when_split(self, rows, split=0, *args, **kwargs):
        return await hidden(self, rows, split, *args, **kwargs) * (1.01 if split else 1)

    monkeypatch.setattr(LoadedModel, "forward", off_when_split)
    assert check(capsys, llama) == (1, PASSED | {"split": "FAILED:"})


def test_a_wrong_token_fails_though_its_logprob_is_right(llama, capsys, monkeypatch):
    monkeypatch.setattr(CpuOps, "sample", lambda _, logits, *others: logits[:, :9].argmax(1))
    assert check(capsys, llama) == (1, dict.fromkeys(PASSED, "FAILED:"))


def test_a_faulty_kernel_fails_in_bf16_too(llama, capsys, monkeypatch):
    gate = CpuOps.gate
    monkeypatch.setattr(CpuOps, "gate", lambda *args: gate(*args) * 0.9)
    assert check(capsys, llama, "--device cpu --dtype bfloat16")[0] == 1


@pytest.mark.parametrize(
    ("flags", "named"), [("--load-format dummy", "dummy"), ("--max-model-len 20", "context")]
)
def test_what_cannot_be_checked_is_named(llama, capsys, flags, named):
    assert main(["check", llama, "--executor", "local", *flags.split()]) == 1
    assert named in capsys.readouterr().err
