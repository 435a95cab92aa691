"""What can be known of the CUDA path without a GPU, and a few things that need one."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from hocket import SamplingParams
from hocket.runtime.devices import device as devices
from hocket.runtime.execution.runner import Runner
from tests.support import encoders, tiny_models, vision
from tests.support.checkpoints import edited
from tests.support.engines import prompt, running

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_paper(model, dtype, **settings):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.paper_gpu", model, dtype, json.dumps(settings)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not any("attend" in entry for entry in report.get("mixed", [])), "it ran eagerly"
    return report


def assert_compiled_before_serving(report):
    assert max(report["shared memory"].values()) <= 99 * 1024  # the least of any card since Ampere
    assert report["compiled while serving"] == 0


@pytest.fixture(scope="module", params=[("qwen3", "bfloat16"), ("mistral", "float32")])
def report(request, tiny, tmp_path_factory):
    name, dtype = request.param
    return on_paper(edited(tiny(name), tmp_path_factory.mktemp("paper"), head_dim=128), dtype)


def test_every_kernel_compiles_for_an_h100_before_serving(report):
    attention = {"rotate_store", "attend_tiles", "share_contexts", "attend_singles", "merge_splits"}
    assert attention | {"rms_norm", "gate"} < report["shared memory"].keys()
    assert_compiled_before_serving(report)


@pytest.mark.parametrize(
    ("name", "sizes", "drafter", "pool", "attention"),
    [
        ("deepseek", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, "ngram", "e4m3", "latents"),
        pytest.param(
            "mixtral", {"head_dim": 128}, "itself", "e5m2", "singles", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_experts_latents_fp8_and_drafts_never_wait_for_the_gpu(
    tiny, tmp_path, name, sizes, drafter, pool, attention
):
    settings = {"speculative_model": drafter, "kv_cache_dtype": f"fp8_{pool}", "max_num_seqs": 2}
    report = on_paper(edited(tiny(name), tmp_path, **sizes), "bfloat16", **settings)
    assert_compiled_before_serving(report)
    assert {"grouped_product", f"attend_{attention}"} <= report["shared memory"].keys()
    assert report["drafts"].count("replay") == (2 if drafter == "ngram" else 8)
    assert not any("grouped_product" in entry for entry in report["drafts"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_next", "gpt_oss"])
def test_a_hosted_models_kernels_compile_before_serving_and_its_drafts_replay(model_type):
    settings = {"speculative_model": "ngram", "max_num_seqs": 2, "num_speculative_tokens": 3}
    report = on_paper(tiny_models.checkpoint(model_type), "bfloat16", **settings)
    assert_compiled_before_serving(report)
    assert report["drafts"].count("replay") == 2


@pytest.mark.exhaustive
def test_quantised_products_compile_before_serving_and_never_wait_for_the_gpu(tiny):
    report = on_paper(str(tiny("mixtral")), "bfloat16", quantization="int4", max_num_seqs=2)
    assert_compiled_before_serving(report)
    assert {"packed_product", "packed_rows"} <= report["shared memory"].keys()
    assert report["decode"][0] == "replay"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek_v32", "granitemoe"])
def test_attention_ranks_never_read_the_routing_and_hide_their_exchange(tiny, name):
    model = tiny_models.checkpoint(name) if name == "granitemoe" else tiny(name)
    report = on_paper(model, "bfloat16", data_parallel_size=2, max_num_seqs=2)
    assert_compiled_before_serving(report)
    assert report["decode"][0] == report["idle"][0] == "replay"
    kinds = {
        "allgather on exchange": "send",
        "alltoall_base on exchange": "return",
        "compute waits for exchange": "wait",
        "grouped_product on compute": "experts",
    }
    seen = [kinds[entry] for entry in report["uneven"] if entry in kinds]
    half = ["wait", "experts", "experts", "return"]
    assert seen[:11] == ["send", "send", *half, *half, "wait"]


@pytest.mark.exhaustive
def test_double_sparsity_chooses_on_the_gpu_inside_its_graphs(tiny):
    settings = {"speculative_model": "ngram", "max_num_seqs": 2, "double_sparsity": {"tokens": 8}}
    report = on_paper(tiny("qwen3"), "bfloat16", **settings)
    assert_compiled_before_serving(report)
    assert {"score_labels", "choose_best"} <= report["shared memory"].keys()
    assert report["drafts"].count("replay") == 2


@pytest.mark.exhaustive
def test_a_fixed_order_and_adapters_compile_before_serving_and_never_wait_for_the_gpu(tiny):
    settings = {"batch_invariant": True, "enable_lora": True, "max_num_seqs": 2}
    report = on_paper(tiny("mixtral"), "bfloat16", **settings)
    assert_compiled_before_serving(report)
    kernels = report["shared memory"].keys()
    assert {"fixed_product", "attend_pairs", "sum_rows", "shrink", "expand"} <= kernels
    assert not {"attend_tiles", "attend_singles"} & kernels
    assert report["decode"][0] == "replay"


def test_one_half_computes_while_the_others_all_reduce_is_on_the_wire(report):
    send = ["communication waits for compute", "allreduce on communication"]
    attention = [f"{name} on compute" for name in ["rms_norm", "rotate_store", "attend_tiles"]]
    receive = ["compute waits for communication"]
    assert report["prefill"][:14] == [
        *send,
        *send,
        *receive,
        *attention,
        *send,
        *receive,
        *attention,
    ]


def test_a_split_decode_step_is_one_replay_and_its_tokens_leave_on_the_copy_stream(report):
    assert report["decode"][0] == "replay"
    assert not any("allreduce" in entry or "attend" in entry for entry in report["decode"])
    tail = report["decode"][report["decode"].index("copy waits for compute") + 1 :]
    assert set(tail) == {"download on copy"}


def test_the_pool_takes_the_free_memory_that_utilization_allows(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50_000, 80_000))
    device = object.__new__(devices.CudaDevice)
    device._device = None
    assert device.kv_bytes(1, 0.75) == 30_000
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 4_000)
    device.memory = SimpleNamespace(nbytes=6_000)
    assert device.kv_bytes(1, 0.75, share=0.5) == 20_000
    assert device.kv_bytes(1, 0.75, share=0.9) == 30_000


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("micro_batching", ["on", "off"])
async def test_a_slow_gpu_is_never_waited_for_and_no_buffer_is_reused_early(
    llama, monkeypatch, micro_batching
):
    prompts = [prompt(5 + 7 * index) for index in range(12)]
    params = [
        SamplingParams(max_tokens=1 + i, seed=i, top_p=0.9, frequency_penalty=0.5, logprobs=1)
        for i in range(12)
    ]
    async with running(
        llama, device="cuda", enforce_eager=True, overlap_scheduling=False
    ) as engine:
        expected = await engine.complete(prompts, params)
    launch = Runner._launch

    async def slowly(self, step):
        torch.cuda._sleep(20_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return await launch(self, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    async with running(
        llama, device="cuda", max_num_seqs=3, micro_batching=micro_batching
    ) as engine:
        monkeypatch.setattr(Runner, "_launch", slowly)
        results = await engine.complete(prompts, params)
    assert [r.token_ids for r in results] == [r.token_ids for r in expected]


@pytest.mark.parametrize("kind", ["flan", "bart", "whisper", "bert_ranker", "roberta", "gemma3"])
@pytest.mark.exhaustive
def test_encoders_compile_before_serving_and_their_decoders_replay(kind):
    folder = vision.checkpoint(kind) if kind == "gemma3" else encoders.checkpoint(kind)
    limit = {} if kind == "whisper" else {"max_model_len": 128}
    report = on_paper(folder, "bfloat16", max_num_seqs=2, max_num_batched_tokens=128, **limit)
    assert_compiled_before_serving(report)
    if "decode" in report:
        assert report["decode"].count("replay") == 1
        assert not any("attend" in entry for entry in report["decode"])
