"""In float32 a quantised checkpoint gives the logprobs of its dequantised twin."""

import itertools
import json
import math
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.comparison import SETTINGS, assert_exact, mean_distance, scored_replies
from tests.support.engines import cases, prompt, running
from tests.support.quantised import USUALLY_LEFT_OUT, quantised
from tests.support.quantised_formats import GENERAL_FORMATS
from tests.support.rewrites import FILE, with_tensors

# Between them they have every inner layout, and every way to fit one to a shard.
MAIN_FORMATS = ["fp8_block", "gptq_desc_act", "compressed_mixed", "modelopt_fp8", "awq"]


async def assert_as_twin(pair, ranks=2, stages=1, **settings):
    folder, twin = pair
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    async with running(folder, micro_batching="on", **layout, **SETTINGS, **settings) as engine:
        assert_exact(twin, *await scored_replies(engine))
        assert (await engine.stats()).split_steps > 0


@pytest.mark.parametrize("format", cases(GENERAL_FORMATS, quick=["gptq_short_group"]))
async def test_every_format_is_exact_where_a_shards_edge_is_inside_a_group(format):
    await assert_as_twin(quantised("llama", format), ranks=3)


# A model, a format, ranks and stages. Two ranks cut groups in half, and three cut them unevenly.
QUICK = [
    ("deepseek_v3", "fp8_block", 2, 2),
    ("gpt_oss", "mxfp4", 2, 2),
    ("qwen3_moe", "gptq_desc_act", 3, 1),
]
MODELS_IN_FORMATS = [
    *QUICK,
    ("deepseek_v3", "awq", 3, 1),
    ("deepseek_v3", "gptq_desc_act", 1, 1),
    ("mixtral", "awq", 2, 2),
    ("qwen2", "compressed_mixed", 1, 1),
    ("qwen3_moe", "compressed_mixed", 2, 2),
    ("qwen3_moe", "modelopt_fp8", 1, 1),
    ("gemma3_text", "modelopt_fp8", 2, 2),
    ("glm4_moe", "gptq_desc_act", 2, 2),
    ("gpt_oss", "mxfp4", 3, 1),
    ("nemotron_h", "gptq_desc_act", 3, 1),
    ("phi3", "awq", 3, 1),
    ("phi3", "fp8_block", 2, 2),
    ("qwen3_5_moe", "compressed_mixed", 3, 1),
    ("qwen3_next", "fp8_block", 3, 1),
]


@pytest.mark.parametrize(
    ("model_type", "format", "ranks", "stages"), cases(MODELS_IN_FORMATS, quick=QUICK)
)
async def test_native_and_hosted_models_are_exact_with_their_experts(
    device, model_type, format, ranks, stages
):
    await assert_as_twin(quantised(model_type, format), ranks, stages, device=device)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("gpt_oss", "fp8_block_stacks"),
        ("llama4_text", "modelopt_fp8_stacks"),
        ("llama4_text", "modelopt_nvfp4_stacks"),
    ],
)
async def test_experts_may_be_stored_in_stacks_with_their_inputs_first(model_type, format):
    await assert_as_twin(quantised(model_type, format))


@pytest.mark.parametrize(
    ("model_type", "format"),
    cases(
        [*itertools.product(["llama"], MAIN_FORMATS), ("phi3", "awq"), ("gpt_oss", "mxfp4")],
        quick=[("llama", "compressed_mixed")],
    ),
)
async def test_the_checkpoints_own_dtype_is_close(device, model_type, format):
    folder, twin = quantised(model_type, format)
    settings = {"dtype": "auto", "tensor_parallel_size": 2, "device": device}
    async with running(folder, **settings, **SETTINGS) as engine:
        assert mean_distance(twin, await scored_replies(engine)) < 0.03


@pytest.mark.parametrize(
    ("model_type", "format", "left_out"),
    cases(
        [
            ("llama", "fp8_tensor", r"0\.self_attn\.k_proj|1\.mlp\.up_proj"),
            ("llama", "awq", r"layers\.0\."),
            ("llama", "gptq_desc_act", r"down_proj|v_proj"),
            ("deepseek_v3", "compressed_int4", r"self_attn|shared_experts|layers\.0\."),
            ("deepseek_v3", "modelopt_nvfp4_own_file", r"kv_a_proj|kv_b_proj"),
            ("qwen3_moe", "compressed_nvfp4", r"experts\.[13]\.|experts\.0\.up_proj"),
            ("glm4_moe", "fp8_block", r"experts\.[13]\.|q_proj"),
            ("phi3", "modelopt_fp8_own_file", r"1\.self_attn"),
        ],
        quick=[("deepseek_v3", "modelopt_nvfp4_own_file", r"kv_a_proj|kv_b_proj")],
    ),
)
async def test_layers_that_the_config_leaves_out_stay_as_they_are(model_type, format, left_out):
    await assert_as_twin(quantised(model_type, format, f"{USUALLY_LEFT_OUT}|{left_out}"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("llama", "modelopt_nvfp4"),
        ("deepseek_v3", "compressed_int4_asymmetric"),
        ("mixtral", "compressed_int8_channel"),
        ("phi3", "fp8_block"),
        ("qwen3_next", "compressed_int4"),
    ],
)
async def test_heads_and_routers_may_be_quantised_too(model_type, format):
    await assert_as_twin(quantised(model_type, format, left_out="^$"), ranks=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("format", "file"), [("gptq", "quantize_config.json"), ("awq", "quant_config.json")]
)
async def test_an_old_checkpoint_declares_its_format_in_a_file_of_its_own(tmp_path, format, file):
    folder, twin = quantised("llama", format)
    declared = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    if format == "awq":
        declared = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    declared.pop("quant_method", None)
    (tmp_path / file).write_text(json.dumps(declared))
    await assert_as_twin((edited(folder, tmp_path, drop=["quantization_config"]), twin))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llama", "phi3"])
async def test_the_zero_biases_that_autogptq_stores_are_no_fault(tmp_path, model_type):
    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.removesuffix("scales") + "bias"] = 0 * tensors[name][0]

    folder, twin = quantised(model_type, "gptq")
    await assert_as_twin((with_tensors(edited(folder, tmp_path), add_biases), twin), stages=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model_type", "format"), [("qwen3_moe", "fp8_block"), ("phi3", "awq")])
async def test_a_matrix_and_its_scales_may_lie_in_different_files(tmp_path, model_type, format):
    folder, twin = quantised(model_type, format)
    tensors = load_file(Path(edited(folder, tmp_path), FILE))
    (tmp_path / FILE).unlink()
    files = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    index = dict(zip(sorted(tensors), itertools.cycle(files)))
    for file in files:
        save_file({name: tensors[name] for name in index if index[name] == file}, tmp_path / file)
    (tmp_path / f"{FILE}.index.json").write_text(json.dumps({"weight_map": index}))
    await assert_as_twin((str(tmp_path), twin), stages=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
async def test_a_native_family_may_run_hosted(model_type):
    await assert_as_twin(quantised(model_type, "compressed_mixed"), model_impl="transformers")


@pytest.mark.exhaustive
async def test_embeddings_of_texts_are_the_twins():
    folder, twin = quantised("llama", "awq")
    async with running(folder, tensor_parallel_size=2) as engine:
        (embedding,) = await engine.embed([prompt(20)])
    assert embedding == reference.embedding(twin, prompt(20))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
async def test_an_fp8_kv_cache_costs_no_more_than_on_the_twin(model_type):
    folder, twin = quantised(model_type, "gptq_desc_act")
    distances = []
    for model in folder, twin:
        settings = {"kv_cache_dtype": "fp8_e4m3", "tensor_parallel_size": 2}
        async with running(model, **settings, **SETTINGS) as engine:
            distances.append(mean_distance(twin, await scored_replies(engine)))
    assert distances[0] == pytest.approx(distances[1], rel=0.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"), [("qwen3_moe", "gptq_desc_act"), ("gpt_oss", "mxfp4")]
)
async def test_dummy_weights_need_only_the_config(tmp_path, model_type, format):
    folder = edited(quantised(model_type, format).folder, tmp_path)
    (tmp_path / FILE).unlink()
    async with running(folder, load_format="dummy", tensor_parallel_size=2, **SETTINGS) as engine:
        result, _ = await scored_replies(engine)
    logprobs = [entry.logprob for entry in result.prompt_logprobs[1:]]
    assert all(map(math.isfinite, logprobs))
    assert len(set(logprobs)) > 1
