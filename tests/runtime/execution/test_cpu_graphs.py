"""A CPU's recorded decode steps give what eager ones do, whatever has run or changed in between."""

import numpy as np
import pytest

from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.update import Update
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import open_device
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Admission, Sampling, Step
from tests.support import checkpoints, tiny_models
from tests.support.engines import cases, prompt
from tests.support.runners import prepare, run, settings_for

SLOTS = [0, 1, 2]
# The sizes rise and fall, so that recordings both outgrow and share the pool's buffers.
DECODES = [[0], [0, 1, 2], [1], [2, 0], [2, 1, 0], [1, 2], [2]]
PAGES = 4  # of each slot, in each group


def cpu_runner(folder, **settings):
    resolved = settings_for(folder, max_num_seqs=len(SLOTS), max_model_len=64, **settings)
    runner = Runner(resolved, open_device("cpu", resolved.dtype, None), Groups())
    prepare(runner, len(SLOTS) * PAGES)
    return runner


async def decode(runner):
    """Each token and its logprob, and how many steps ran the model's code."""
    admissions = [
        Admission(slot, prompt(14 + slot), 0, 14 + slot, Sampling(logprobs=0)) for slot in SLOTS
    ]
    pages = [
        (number, slot, index, 1 + PAGES * slot + index)
        for number, group in enumerate(runner.store.groups)
        for slot in SLOTS
        for index in range(group.ring or PAGES)
    ]
    await run(runner, Step(0, admissions, pages, SLOTS, [14, 15, 16], SLOTS))

    implementation = runner.model.implementation
    forward = implementation.forward
    forwards = []
    implementation.forward = lambda *args: forwards.append(args) or forward(*args)
    entries = []
    for number, slots in enumerate(DECODES, 1):
        for buffer in runner._device._graph_pool._buffers.values():
            buffer.fill(np.nan)  # as bad as what another graph may have left
        step = Step(number, [], [], slots, [1] * len(slots), list(range(len(slots))))
        result = await run(runner, step)
        entries += [(each.token_id, each.logprob) for each in result.logprobs.values()]
    del implementation.forward
    return entries, len(forwards)


def update(runner, folder):
    staged = Update(runner.model.weights)
    staged.add(Checkpoint.open(folder))
    staged.check()
    runner.write_weights(staged)


async def assert_replays_equal_eager(first, second, **settings):
    eager = cpu_runner(first, enforce_eager=True, **settings)
    graphs = cpu_runner(first, **settings)
    before, forwards = await decode(eager)
    assert forwards == len(DECODES)
    assert await decode(graphs) == (before, len(SLOTS))  # one recording for each size

    update(eager, second)
    update(graphs, second)
    after, _ = await decode(eager)
    assert after != before
    assert await decode(graphs) == (after, 0)


NATIVE = [
    ("llama", "float32", None, "auto"),
    ("llama", "bfloat16", None, "auto"),
    ("llama", "float16", None, "fp8"),
    ("llama3", "bfloat16", "int8", "auto"),
    ("qwen3", "bfloat16", "fp8", "fp8"),
    ("qwen3_moe", "bfloat16", "int4", "auto"),
    ("deepseek", "float32", None, "fp8"),
]


@pytest.mark.parametrize(("name", "dtype", "quantization", "kv"), cases(NATIVE, quick=NATIVE[:1]))
async def test_replays_equal_eager_steps_before_and_after_an_update(
    tiny, tmp_path, name, dtype, quantization, kv
):
    retrained = checkpoints.make(name, tmp_path, seed=1)
    settings = {"dtype": dtype, "quantization": quantization, "kv_cache_dtype": kv}
    await assert_replays_equal_eager(tiny(name), retrained, **settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", tiny_models.MAIN_TYPES)
async def test_a_hosted_models_replays_do_too(model_type):
    first = tiny_models.checkpoint(model_type)
    second = tiny_models.checkpoint(model_type, seed=1)
    await assert_replays_equal_eager(first, second, dtype="float32")
