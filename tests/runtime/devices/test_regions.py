import gc

import psutil
import pytest
import torch

from hocket import EngineError
from hocket.runtime.devices import device as devices
from hocket.runtime.devices import regions
from hocket.runtime.devices.cpu_memory import CpuBackend
from hocket.runtime.devices.cuda_memory import CudaBackend
from hocket.runtime.devices.regions import Region
from tests.support import adapters, reference
from tests.support.engines import greedy, prompt, running, whole
from tests.support.paper_driver import GRANULE, PaperDriver

MIB = 1 << 20


@pytest.fixture
def driver(monkeypatch):
    """CPU shards keep their matrices and pools as a GPU's would, in the paper driver's memory."""
    paper = PaperDriver(monkeypatch)

    def memory(ops, backend):
        with monkeypatch.context() as patch:
            patch.setattr(devices, "DeviceMemory", real)
            return devices._cuda_memory(ops, paper.device)

    real = devices.DeviceMemory
    monkeypatch.setattr(devices, "DeviceMemory", memory)
    monkeypatch.setattr(regions, "_SHARED_BLOCK", GRANULE)
    yield paper
    gc.collect()
    assert (paper.reserved, paper.used) == ({}, 0)


async def ask(engine, lora=None):
    return await whole(engine.generate(prompt(40), greedy(6, logprobs=0, lora=lora)))


def in_use(device):
    if device == "cpu":
        return psutil.Process().memory_info().rss
    free, total = torch.cuda.mem_get_info()
    return total - free


def test_a_tensor_that_is_collected_during_a_sleep_does_not_shift_the_others():
    region = Region(CpuBackend(1))
    tensors = [region.zeros((size * MIB,), torch.uint8).fill_(size) for size in (17, 16)]
    region.save()
    region.release()
    del tensors[0]
    region.take()
    region.restore()
    assert tensors[0].unique().tolist() == [16]
    assert region.nbytes == 16 * MIB


def test_a_region_gives_its_memory_back_and_keeps_its_addresses(device):
    backend = CudaBackend(torch.device("cuda", 0)) if device == "cuda" else CpuBackend(1)
    region = Region(backend)
    shapes = [((3, 5), torch.bfloat16), ((0, 4), torch.uint8), ((8, MIB), torch.int32)]
    shapes += [((MIB + 1,), torch.uint8), ((7,), torch.int64)]
    tensors = [region.zeros(*each) for each in shapes]
    for number, tensor in enumerate(tensors, 1):
        assert not tensor.any()
        assert (tensor.device.type, tensor.data_ptr() % 256) == (device, 0)
        tensor.fill_(number)
    for saves in True, False:
        if saves:
            region.save()
        backend.settle()
        awake = in_use(device)
        region.release()
        assert awake - in_use(device) > 0.9 * region.nbytes
        region.take()
        region.restore()
        for number, tensor in enumerate(tensors, 1):
            assert (tensor == (number if saves else 0)).all()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_graph_outlasts_a_sleep():
    region = Region(CudaBackend(torch.device("cuda", 0)))
    weights = region.zeros((1024,), torch.float32).fill_(3)
    graph = torch.cuda.CUDAGraph()
    doubled = weights * 2
    with torch.cuda.graph(graph):
        torch.mul(weights, 2, out=doubled)
    region.save()
    region.release()
    trainers = torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")
    region.take()
    region.restore()
    weights.add_(1)
    graph.replay()
    assert (doubled == 8).all()
    assert trainers.all()


async def test_a_gpu_has_all_its_memory_back_and_a_wake_that_finds_too_little_keeps_none(
    llama, retrained, driver
):
    async with running(llama, kv_cache_tokens=4096) as engine:
        await ask(engine)
        awake = driver.used
        await engine.sleep()
        assert driver.used == 0
        driver.capacity = awake - 1
        with pytest.raises(EngineError, match=r"sleeps on: .* is out of memory"):
            await engine.wake_up()
        assert (engine.sleeping, driver.used) == (1, 0)
        driver.capacity = awake
        await engine.wake_up()
        reference.assert_greedy(llama, await ask(engine))
        await engine.sleep(2)
        await engine.update_weights(reference.model(retrained).named_parameters())
        assert driver.used == 0
        await engine.wake_up()
        reference.assert_greedy(retrained, await ask(engine))


async def test_adapters_survive_level_2_and_load_while_the_memory_is_away(llama, driver):
    early, late = adapters.make(llama), adapters.make(llama, seed=1)
    async with running(llama, kv_cache_tokens=512, enable_lora=True, max_loras=2) as engine:
        await engine.load_lora("early", early.folder)
        await ask(engine, "early")
        await engine.sleep(2)
        await engine.load_lora("late", late.folder)
        await engine.wake_up()
        await engine.update_weights(llama)
        reference.assert_greedy(early.merged, await ask(engine, "early"))
        reference.assert_greedy(late.merged, await ask(engine, "late"))


async def test_a_driver_without_virtual_memory_serves_and_refuses_only_to_sleep(llama, driver):
    driver.cuMemAddressReserve = lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
    async with running(llama, kv_cache_tokens=4096) as engine:
        with pytest.raises(EngineError, match="cuMemAddressReserve failed with CUDA_ERROR_NOT_SUP"):
            await engine.sleep()
        reference.assert_greedy(llama, await ask(engine))
