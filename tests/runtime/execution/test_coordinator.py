import asyncio
import threading

import pytest
import torch

from hocket.runtime.comms.collectives import Group
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.scopes import run_now, within
from hocket.runtime.execution.coordinator import Coordinator


class Wire(Group):
    """The second half's collectives always finish before the first half's."""

    def __init__(self, log):
        self.log = log

    def all_reduce(self, x):
        self.log.append(f"send {x}")
        return asyncio.ensure_future(asyncio.sleep(0.01 if x.startswith("A") else 0))


def model(log, fail_at=None):
    async def forward(name, collectives):
        try:
            for layer in range(2):
                if f"{name}{layer}" == fail_at:
                    raise ArithmeticError(fail_at)
                log.append(f"got {await collectives.all_reduce(f'{name}{layer}')}")
        except GeneratorExit:
            log.append(f"closed {name}")
            raise
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            log.append(f"cancelled {name} with inference mode {torch.is_inference_mode_enabled()}")
            raise
        return name

    return forward


async def test_halves_alternate_in_a_fixed_order_on_one_thread():
    log, threads = [], threading.active_count()
    assert await Coordinator(Groups(Wire(log))).run(model(log), ["A", "B"]) == ["A", "B"]
    assert log == [
        "send A0",
        "send B0",
        "got A0",
        "send A1",
        "got B0",
        "send B1",
        "got A1",
        "got B1",
    ]
    assert threading.active_count() <= threads


async def test_an_exception_in_one_half_closes_the_other_and_surfaces():
    log = []
    with pytest.raises(ArithmeticError, match="B1"):
        await Coordinator(Groups(Wire(log))).run(model(log, "B1"), ["A", "B"])
    assert log[-1] == "closed A"


@pytest.mark.parametrize("waiting_for", ["the wire", "the loop"])
async def test_a_cancellation_reaches_the_handlers_of_both_halves(waiting_for):
    log = []
    group, patience = (Wire(log), 99) if waiting_for == "the wire" else (Group(), 0)

    async def step():
        await Coordinator(Groups(group)).run(model(log), ["A", "B"], patience)

    task = asyncio.ensure_future(within(torch.inference_mode, step()))
    for _ in range(2):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log[-2:] == [f"cancelled {name} with inference mode True" for name in "AB"]


async def test_a_half_may_handle_the_failure_of_what_it_awaits_and_go_on():
    async def forward(name, collectives):
        await collectives.all_reduce(name)
        broken = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(broken.set_exception, ConnectionError(name))
        try:
            await broken
        except ConnectionError as error:
            handled = str(error)
        try:
            async with asyncio.timeout(0):
                await asyncio.sleep(99)
        except TimeoutError:
            return await collectives.all_reduce(handled)

    async def step():
        return await Coordinator(Groups()).run(forward, ["A", "B"])

    assert await within(torch.inference_mode, step()) == ["A", "B"]


async def test_a_long_step_lets_other_tasks_run_outside_its_scope():
    inside, outside = [], []

    async def forward(batch, collectives):
        for _ in range(5):
            await collectives.all_reduce(batch)
            inside.append(torch.is_inference_mode_enabled())

    async def step():
        await Coordinator(Groups()).run(forward, ["A"], patience=0)

    async def other():
        for _ in range(4):
            outside.append((len(inside), torch.is_inference_mode_enabled()))
            await asyncio.sleep(0)

    await asyncio.gather(within(torch.inference_mode, step()), other())
    assert inside == [True] * 5
    assert outside == [(0, False), (1, False), (2, False), (3, False)]


def test_a_split_step_runs_without_a_loop_unless_it_waits_on_the_host():
    assert run_now(Coordinator(Groups()).run(model([]), ["A", "B"])) == ["A", "B"]
    with pytest.raises(RuntimeError, match="waited on the host"):
        run_now(asyncio.sleep(0))
