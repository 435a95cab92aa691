"""What a link asks of NCCL, with a stand-in for torch's group."""

import asyncio
import os
import threading
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from hocket.actors.tasks import off_loop
from hocket.runtime.comms import collectives

TIMEOUT = timedelta(seconds=30)
ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Nccl:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, store, rank, size, options):
        self.rank = lambda: rank
        self.size = lambda: size
        self.options = options
        self.environment = dict(os.environ)
        self.error = "SUCCESS"

    def broadcast(self, tensors, options):
        pass

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def abort(self):
        pass


class Stream:
    device = "cpu"
    idle = True

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self):
        return SimpleNamespace(query=lambda: self.idle)


@pytest.fixture
async def ends(monkeypatch):
    monkeypatch.setenv(ON_ERROR, "3")
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    stand_ins = {"Stream": Stream, "current_stream": Stream}
    for name, value in (stand_ins | {"stream": nullcontext, "device": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    store = collectives.open_store("127.0.0.1")

    def join(rank):
        address = "127.0.0.1", store.port
        return collectives.join_group(address, rank, 2, "127.0.0.1", "cuda:0", "", TIMEOUT)

    groups = await asyncio.gather(off_loop(join, 0), off_loop(join, 1))
    yield groups
    await off_loop(collectives.close_together, groups)


async def test_a_link_is_non_blocking_and_small_and_leaves_the_variables_as_they_were(ends):
    for end in ends:
        options = end._backend.options
        assert (options.config.blocking, options._timeout) == (0, TIMEOUT)
        assert options.config.max_ctas <= 8
        assert end._backend.environment[ON_ERROR] == "0"  # or a dead shard would end its trainer
    assert os.environ[ON_ERROR] == "3"
    assert "TORCH_NCCL_ENABLE_MONITORING" not in os.environ
    await asyncio.gather(*(end.deliver(torch.zeros(1)) for end in ends))


async def test_an_error_ends_the_wait_for_a_kernel_that_never_will(ends):
    ends[1]._stream.idle = False
    ends[1]._backend.error = "COMM_ERROR"
    with pytest.raises(ConnectionError, match="COMM_ERROR"):
        await ends[1].deliver(torch.zeros(1))


async def test_what_arrives_from_a_sender_that_has_aborted_does_not_count(ends):
    await off_loop(ends.pop(0).close)
    with pytest.raises(RuntimeError):
        await ends[0].deliver(torch.zeros(1))


def test_aborts_that_wait_for_each_other_all_end():
    barrier = threading.Barrier(3, timeout=60)
    collectives.close_together([SimpleNamespace(close=barrier.wait)] * 3)
    assert not barrier.broken


@pytest.mark.parametrize("concurrent", [False, True])
def test_the_watchdog_neither_ends_the_process_nor_aborts_a_step(monkeypatch, concurrent):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    collectives.set_nccl_variables(timedelta(seconds=0.8), concurrent)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_ENABLE_MONITORING"] == "0"
    assert os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] == "1"
    assert ("NCCL_LAUNCH_ORDER_IMPLICIT" in os.environ) == concurrent


def test_a_link_that_connects_on_another_thread_fails_no_launch(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_LAUNCH_RACE_FATAL": "1"})
    collectives.set_nccl_variables(TIMEOUT, concurrent=True)
    assert os.environ["NCCL_LAUNCH_RACE_FATAL"] == "0"
