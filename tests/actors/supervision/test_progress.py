"""Finished work is progress, however long its step or its kernel. Being busy is not."""

import asyncio
import subprocess
import sys
import time
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch

from hocket.actors.channel import Channel, Listener
from hocket.actors.supervision.heartbeat import beating
from hocket.actors.supervision.vllm_watch import LOOKS, VllmWatch
from hocket.runtime.devices.device import CudaDevice, open_device
from hocket.runtime.execution.loaded_model import LoadedModel
from hocket.runtime.messages import Answer, Busy
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running, stats_when, until


async def beats_during(device, hold_the_loop):
    listener = Listener(b"secret")
    scheduler = await Channel.connect(await listener.open("127.0.0.1"), b"secret", Answer, "shard")
    channel = await listener.accept(Answer, "the scheduler")
    with beating(channel, device.advanced, 0.1), device.scope():
        hold_the_loop()
    beats = []
    with pytest.raises(ConnectionError):
        while True:
            beats.append(await scheduler.receive())
    return beats.count(Busy())


async def test_kernels_that_hold_the_loop_are_heard_and_a_spin_is_not():
    device = open_device("cpu", "float32", None)
    matrix = device.ops.matrix(512, 512)
    rows = torch.ones(512, 512)
    matrix.multiply(rows)

    def for_a_while(work):
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            work()

    assert await beats_during(device, lambda: for_a_while(lambda: matrix.multiply(rows))) > 2
    # One beat may be for the last product.
    assert await beats_during(device, lambda: for_a_while(lambda: rows @ rows)) <= 1


def test_a_gpu_advances_when_queued_work_ends_and_not_when_more_is_queued(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    recorded = []
    finished = 0

    def record_event():
        recorded.append(number := len(recorded))
        return SimpleNamespace(query=lambda: number < finished)

    device = object.__new__(CudaDevice)
    device._device = None
    device._marks = deque()
    device._compute = SimpleNamespace(record_event=record_event)
    for _ in range(4):
        device.mark()
        assert not device.advanced()
    for finished in (1, 4):  # noqa: B007
        assert device.advanced()
        assert not device.advanced()


@pytest.fixture
def child():
    started = []

    def start(code):
        command = [sys.executable, "-c", f"print(flush=True)\n{code}"]
        started.append(psutil.Popen(command, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


async def test_vllm_advances_by_steps_and_not_while_it_sleeps_or_is_stopped(child):
    process = child("import time; time.sleep(999)")
    watch = VllmWatch({process}, "cpu", 15)
    assert watch.advanced(0, awaited=False)
    assert not watch.advanced(0, awaited=True)
    assert watch.advanced(1, awaited=True)
    assert not watch.advanced(1, awaited=True)
    process.suspend()
    await until(lambda: process.status() == psutil.STATUS_STOPPED)
    assert not watch.advanced(1, awaited=False)


async def test_vllm_may_compute_through_a_long_step_but_not_spin_for_ever(child):
    process = child("while True: pass")
    watch = VllmWatch({process}, "cuda", 0.01)
    verdicts = []
    for _ in range(4 * LOOKS + 2):
        before = process.cpu_times()
        while process.cpu_times() == before:
            await asyncio.sleep(0.01)
        verdicts.append(watch.advanced(0, awaited=True))
    assert verdicts == [True] * 4 * LOOKS + [False] * 2


@pytest.mark.exhaustive
async def test_one_kernel_may_outlast_stuck_timeout_and_a_stopped_shard_may_not(
    shared_ray, llama, tmp_path
):
    shape = {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 128}
    model = edited(llama, tmp_path, num_hidden_layers=1, max_position_embeddings=16384, **shape)
    settings = {"executor": "ray", "load_format": "dummy", "max_num_batched_tokens": 16384}
    async with running(model, stuck_timeout=1.5, **settings) as engine:
        seconds = 0
        length = 2000
        while seconds < 4 and length <= 16000:
            began = time.monotonic()
            await engine.complete([prompt(length)], greedy(1))
            seconds = time.monotonic() - began
            length *= 2
        stats = await engine.stats()
        assert stats.migrations == 0

        work = asyncio.create_task(engine.complete([prompt(2000, 1)], greedy(1)))
        psutil.Process(stats.shards[0].pid).suspend()
        await stats_when(engine, lambda stats: stats.migrations == 1, 60)
        await work


async def test_every_stage_runs_a_small_step_before_compiling_could_look_like_a_hang(
    llama, monkeypatch
):
    hidden = LoadedModel.forward
    small = set()

    def watched(self, rows, *args, **kwargs):
        if len(rows) == 1:
            small.add(self.layers)
        return hidden(self, rows, *args, **kwargs)

    monkeypatch.setattr(LoadedModel, "forward", watched)
    async with running(llama, pipeline_parallel_size=2):
        assert len(small) == 2
