"""Steps with prompts, padded to a graph's shape, give what transformers does."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import CudaDevice, open_device
from hocket.runtime.devices.rows import Rows
from hocket.runtime.execution.graph_shapes import Shape, shapes_for
from hocket.runtime.execution.graphs import Graphs
from hocket.runtime.execution.runner import Runner
from hocket.runtime.execution.step_sampler import StepSampler
from hocket.runtime.messages import REJECTED, Admission, Drafting, Sampling, Scoring, Step
from hocket.runtime.settings import DraftModel
from tests.support import reference, tiny_models
from tests.support.engines import cases, prompt
from tests.support.random_features import compare_at_random, random_settings
from tests.support.runners import pad_as_a_gpu, prepare, run, runner_for, settings_for


@pytest.fixture
def replayed(monkeypatch):
    """How many steps of each shape a graph has run."""
    shapes = Counter()
    capture = Graphs.capture

    def counting(graphs, *args):
        capture(graphs, *args)
        for key, graph in graphs._graphs.items():
            graphs._graphs[key] = partial(replay, key[0], graph)

    def replay(shape, graph):
        shapes[shape] += 1
        return graph()

    monkeypatch.setattr(Graphs, "capture", counting)
    return shapes


def test_each_row_is_listed_once_and_the_lists_lengths_follow_the_count_of_rows():
    draw = np.random.default_rng(0)
    for _ in range(200):
        counts = draw.integers(1, draw.choice([3, 12, 90]), draw.integers(1, 24))
        real = Rows.of(np.arange(len(counts)), counts)
        size = len(real) + draw.integers(20)
        rows = real.padded(size, 99, draw.integers(size - len(real) + 1))
        _, _, singles, tiles, *_ = rows.arrays(range(4, 33), fixed=True)
        used = singles[singles >= 0].tolist()
        tiled = [
            row for first, count in tiles.reshape(-1, 2) for row in range(first, first + count)
        ]
        assert sorted(used + tiled) == list(range(size))
        assert 99 not in rows.slots[tiled]
        assert all(len({*rows.slots[a : a + n]}) <= 1 for a, n in tiles.reshape(-1, 2))
        assert len(tiles) == 2 * (size // 32 + 8)
        assert len(singles) == size


@pytest.mark.parametrize(
    ("settings", "splits", "count", "largest"),
    [
        ({}, False, 42, Shape(1024, 1, True)),
        ({}, True, 72, Shape(1024, 2, True)),
        ({"micro_batching": "on"}, True, 31, Shape(1024, 2, True)),
        ({"max_num_batched_tokens": 100}, False, 21, Shape(128, 1, True)),
        ({"data_parallel_size": 8}, False, 34, Shape(256, 1, True)),
    ],
)
def test_graphs_are_few_and_no_larger_than_a_step(tiny, settings, splits, count, largest):
    resolved = settings_for(tiny("qwen3_moe"), "cuda", max_num_seqs=256, **settings)
    shapes = shapes_for(resolved, CudaDevice, splits)
    assert (len(shapes), shapes[0]) == (count, largest)


@pytest.mark.parametrize(
    ("counts", "split", "limits", "shape"),
    [
        ([20, 1, 3], 0, {}, Shape(32, 1, True)),
        ([20, 1, 3], 7, {}, Shape(64, 2, True)),
        ([5] * 14, 0, {}, Shape(96, 1, True)),  # Some runs get no tile.
        ([30] * 14, 0, {}, Shape(448, 1, True)),
        ([20, 1, 3], 7, {"_MOST_PADDING": 39}, None),
        ([20, 1, 3], 0, {"_MOST_PAIRS": 100}, None),
    ],
)
async def test_a_step_replays_the_graph_that_fits_it_or_else_runs_eagerly(
    llama, monkeypatch, replayed, counts, split, limits, shape
):
    pad_as_a_gpu(monkeypatch)
    for name, value in limits.items():
        monkeypatch.setattr(f"hocket.runtime.execution.graphs.{name}", value)
    mode = "on" if split else "off"
    runner = runner_for(llama, 28, graphs=True, max_num_seqs=14, micro_batching=mode)
    runner._fuses_prompts = True
    slots = list(range(len(counts)))
    texts = [prompt(count, slot) for slot, count in enumerate(counts)]
    admissions = [Admission(slot, texts[slot], 0, counts[slot], Sampling()) for slot in slots]
    pages = [(0, slot, index, 1 + 2 * slot + index) for slot in slots for index in (0, 1)]
    scorings = [Scoring(0, counts[0] - 1, 0, 1, 0)]
    step = Step(0, admissions, pages, slots, counts, slots, scorings, max(counts), split)
    result = await run(runner, step)
    assert list(replayed) == ([shape] if shape else [])
    expected = [reference.logits(llama, text).log_softmax(1) for text in texts]
    assert result.tokens == [rows[-1].argmax() for rows in expected]
    scores = expected[0][range(counts[0] - 1), texts[0][1:]].tolist()
    assert [entry.logprob for entry in result.scored] == pytest.approx(scores, abs=1e-4)
    assert runner._slots.computed[slots].tolist() == counts


@pytest.mark.parametrize("split", [False, True])
async def test_a_steady_step_is_one_upload_and_a_mixed_one_launches_no_layer(llama, split):
    counting = pytest.importorskip("scripts.step_counts")
    cases = [counting.Case("decode", sequences=16), counting.Case("mixed", prompt_tokens=6)]
    decode, mixed = await counting.count_steps(llama, cases, split, max_num_batched_tokens=32)
    assert decode.uploads == 1
    for counts in decode, mixed:
        assert counts.replays == 2
        assert not any(name == "mm" or name.startswith("triton") for name in counts.outside)


async def test_a_draft_models_head_samples_in_graphs(llama, monkeypatch):
    """The model drafts for itself with the same noise, so every draft stands."""
    pad_as_a_gpu(monkeypatch)
    monkeypatch.setattr(StepSampler, "_gains_from_graphs", True)
    settings = settings_for(llama, speculative_model=llama, num_speculative_tokens=3)
    settings = replace(settings, draft=DraftModel(settings.model, settings.weights))
    runner = Runner(settings, open_device("cpu", "float32", None), Groups())
    prepare(runner, 3)
    runner.sampler.draft = None  # Only graphs can draft.
    slots = [0, 1, 2]
    texts = [prompt(5, slot) for slot in slots]
    samplings = [Sampling((slot, 1), temperature=0.8, top_p=0.9) for slot in slots]
    admissions = [Admission(slot, texts[slot], 0, 5, samplings[slot]) for slot in slots]
    pages = [(0, slot, 0, 1 + slot) for slot in slots]
    await run(runner, Step(0, admissions, pages, slots, [5] * 3, slots, longest=5))
    drafts = [Drafting(0, 1, 5, 6), Drafting(1, 3, 5, 6), Drafting(2, 2, 5, 6)]
    result = await run(runner, Step(1, [], [], slots, [2, 4, 3], slots, longest=9, drafts=drafts))
    assert len(result.tokens) == 9
    assert REJECTED not in result.tokens


async def test_the_pools_leave_room_for_the_graphs(llama):
    paper = pytest.importorskip("tests.support.paper_gpu")
    budgets = {}
    for eager in True, False:
        settings = settings_for(
            llama, "cuda", load_format="dummy", max_num_batched_tokens=16, enforce_eager=eager
        )
        with paper.paper_gpu():
            runner = Runner(settings, paper.open_device(settings), Groups())
            runner._device.kv_bytes = lambda *args: 1 << 30
            with paper.NoSync():
                await runner.warm_up()
        budgets[eager] = runner.budget(neighbours=1).nbytes
    assert budgets[True] == 1 << 30
    assert paper.PEAK_BYTES < budgets[True] - budgets[False] < 2 * paper.PEAK_BYTES


KERNEL_CASES = [("llama", 0), ("deepseek", 6), ("qwen3_next", 6), ("gpt_oss", 0)]


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "split"), cases(KERNEL_CASES, quick=KERNEL_CASES[:1]))
async def test_tritons_kernels_run_a_mixed_graph_and_write_its_pages(
    tiny, monkeypatch, replayed, name, split
):
    """Without a GPU they run in the interpreter, and the graph is a plain call."""
    pytest.importorskip("triton")
    from hocket.models.kernels.cuda.ops import CudaOps

    folder = tiny(name) if name in ("llama", "deepseek") else tiny_models.checkpoint(name)
    on_gpu = torch.cuda.is_available()
    device = open_device("cuda:0" if on_gpu else "cpu", "float32", None)
    if not on_gpu:
        monkeypatch.setattr("hocket.models.kernels.cuda.shares._PROGRAMS", 1)
        device.ops = CudaOps(torch.device("cpu"), torch.float32)
        device.capture = lambda work: work
    device.graph_sizes = (2,)
    device.mixed_graph_sizes = (7,) if split else (11,)
    settings = {"max_num_seqs": 2, "max_model_len": 32, "dtype": "float32"}
    settings["micro_batching"] = "on" if split else "off"
    runner = Runner(settings_for(folder, "cuda", **settings), device, Groups())
    prepare(runner, 8)

    texts = [prompt(8, 0), prompt(9, 1)]
    admissions = [
        Admission(slot, text, 0, len(text), Sampling(logprobs=0)) for slot, text in enumerate(texts)
    ]
    pages = [
        (number, slot, index, 1 + 4 * slot + index)
        for number, group in enumerate(runner.store.groups)
        for slot in (0, 1)
        for index in range(group.ring or 1)
    ]
    steps = [
        Step(0, admissions, pages, [0, 1], [8, 2], [0], longest=8, split=split),
        Step(1, [], [], [0, 1], [1, 7], [0, 1], longest=9, split=split),
    ]
    for step in steps:
        result = await run(runner, step)
        for row, token in enumerate(result.tokens):
            expected = reference.logits(folder, texts[row])[-1].log_softmax(0)
            assert token == expected.argmax()
            assert result.logprobs[row].logprob == pytest.approx(expected[token].item(), abs=1e-3)
            texts[row].append(token)
    assert replayed.total() == len(steps)


NATIVE = ["llama", "qwen3_moe", "deepseek"]
HOSTED = ["qwen3_next", "gpt_oss"]


@pytest.mark.parametrize("seed", cases(range(5), quick=[0]))
async def test_random_features_in_mixed_graphs(tiny, monkeypatch, random_drafts, replayed, seed):
    pad_as_a_gpu(monkeypatch)
    draw = random.Random(f"mixed {seed}")
    name = [*NATIVE, *HOSTED][seed % len(NATIVE + HOSTED)]
    make = tiny if name in NATIVE else tiny_models.checkpoint
    settings = random_settings(draw, make(name, noise=0.005))
    settings |= {"device": "cpu", "enforce_eager": False, "max_num_batched_tokens": 64}
    settings["tensor_parallel_size"] = draw.choice([1, 2])
    settings["enable_lora"] = seed % 4 == 3
    if name not in ("llama", "qwen3_next"):
        settings["data_parallel_size"] = draw.choice([1, 2])
    await compare_at_random(make(name), draw, settings)
    assert any(shape.mixed for shape in replayed)
