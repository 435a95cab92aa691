"""What can be known of the CUDA path without a GPU, and a few things that need one."""

import json
import os
import subprocess
import sys

import pytest
import torch

from hocket import SamplingParams
from hocket.runtime.execution import device as devices
from hocket.runtime.execution.runner import Runner
from tests.support.checkpoints import edited
from tests.support.engines import prompt, running

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=[("qwen3", "bfloat16"), ("mistral", "float32")])
def report(request, tiny, tmp_path_factory):
    pytest.importorskip("triton")
    name, dtype = request.param
    model = edited(tiny(name), tmp_path_factory.mktemp("paper"), head_dim=128)
    command = [sys.executable, "-m", "tests.support.paper_gpu", model, dtype]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_compiles_for_an_h100_before_serving(report):
    assert len(report["shared memory"]) == 7
    assert max(report["shared memory"].values()) <= 99 * 1024  # the least of any card since Ampere
    assert report["compiled while serving"] == 0


def test_one_half_computes_while_the_others_all_reduce_is_on_the_wire(report):
    send = ["communication waits for compute", "allreduce on communication"]
    attention = [f"{name} on compute" for name in ["add_norm", "rotate_store", "attend_tiles"]]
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
    assert report["decode"][-4:] == ["copy waits for compute", *["download on copy"] * 3]


def test_the_pool_takes_the_free_memory_that_utilization_allows(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50_000, 80_000))
    device = object.__new__(devices.CudaDevice)
    device._device = None
    assert device.kv_bytes(1, 0.75) == 30_000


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
    async with running(llama) as engine:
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
