import itertools
import json

import pytest

from hocket.runtime.scheduling.split import ALWAYS, SplitPolicy
from tests.support.engines import greedy, prompt, running
from tests.support.reference import assert_greedy


def test_a_step_is_split_only_where_the_measurements_say_that_it_pays():
    policy = SplitPolicy(prefill=((16, 0.7), (256, 1.3), (1024, 1.4)), decode=((8, 1.2), (32, 0.9)))
    assert [policy.pays(rows, False) for rows in (2, 64, 80, 256, 9000)] == [0, 0, 1, 1, 1]
    assert [policy.pays(rows, True) for rows in (1, 2, 8, 32, 99)] == [0, 1, 1, 0, 0]
    assert not SplitPolicy().pays(1000, False)


@pytest.mark.parametrize(
    ("starts", "counts", "cut"),
    [
        ([0], [2], 1),
        ([9000, 0], [1, 1], 1),
        ([0, 9000], [1, 1], 1),
        ([0], [200], 124),  # Later rows attend to more.
        ([1000, 0], [50, 200], 43),
        ([900] * 2 + [0] * 20, [1] * 22, 2),
        ([0], [2048], 1408),  # between matrix tiles
    ],
)
def test_halves_cost_alike_and_none_is_empty(starts, counts, cut):
    assert SplitPolicy(ALWAYS, ALWAYS, position_cost=0.01).cut(starts, counts, False) == cut


def test_a_graphs_halves_have_equally_many_rows():
    policy = SplitPolicy(ALWAYS, ALWAYS, 0.01, graphs=True)
    assert policy.cut([900] + [0] * 8, [1] * 9, decoding=True) == 4


@pytest.mark.parametrize("break_even", [20, 200, 9999])
async def test_auto_follows_what_its_shards_measure(llama, monkeypatch, break_even):
    async def simulated(runner, model, step, layers):
        return 1.0 if not step.split else 0.7 if sum(step.counts) > break_even else 1.4

    monkeypatch.setattr("hocket.runtime.execution.runner.Runner.time_forward", simulated)
    async with running(llama, tensor_parallel_size=2) as engine:
        split = []
        for length in 4, 96, 400:
            assert_greedy(llama, *await engine.complete([prompt(length)], greedy(1)))
            split.append((await engine.stats()).split_steps - sum(split))
    assert split == [length > break_even for length in (4, 96, 400)]


async def test_one_shard_has_nothing_to_hide(llama):
    async with running(llama) as engine:
        await engine.complete([prompt(400)], greedy(1))
        assert (await engine.stats()).split_steps == 0


async def test_a_trace_has_a_lane_for_each_part_and_shows_the_halves_taking_turns(
    llama, device, tmp_path
):
    settings = {"tensor_parallel_size": 2, "micro_batching": "on", "trace": tmp_path / "trace.json"}
    async with running(llama, device=device, **settings) as engine:
        assert_greedy(llama, *await engine.complete([prompt(40)], greedy(1)))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = {}
    for event in filter(lambda e: e["ph"] == "X", events):
        key = names[event["pid"], None], names[event["pid"], event["tid"]]
        lanes.setdefault(key, []).append((event["ts"], event["ts"] + event["dur"], event["name"]))
    assert [name for *_, name in lanes["the scheduler", "scheduler"]] == ["plan 0", "commit 0"]
    assert len(lanes["shard 0", "copies"]) == 1
    for shard in "shard 0", "shard 1":
        a, b = (lanes[shard, f"micro-batch {half}"] for half in "AB")
        assert lanes[shard, "collectives A"][-1][2] == "all-gather"  # of the logits
        turns = [span for pair in zip(a[:-1], b, strict=True) for span in pair]
        assert (
            len(turns)
            == 10
            == len(lanes[shard, "collectives A"] + lanes[shard, "collectives B"]) - 1
        )
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(turns))
