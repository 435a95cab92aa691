"""A step has at most `max_loras` adapters, and that makes no request wait for another to end."""

from itertools import count, pairwise

import pytest

from hocket.runtime.messages import Request
from hocket.runtime.scheduling.adapter_turns import TURN_STEPS
from hocket.runtime.scheduling.ranks import plan_steps
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.split import SplitPolicy
from tests.support.adapter_steps import adapters_by_step
from tests.support.simulated import Bench, limits_for


def request(number, adapter, max_tokens=200, **fields):
    return Request(number, [1, 2, number % 40], max_tokens, adapter=adapter, **fields)


def test_adapters_that_fit_share_every_step_with_the_base_model():
    bench = Bench(max_loras=2)
    bench.run(*(request(number, number, 20) for number in range(3)))
    assert [len(step.slots) for step in bench.steps] == [3] * 20


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("places", [1, 2, 3])
def test_more_adapters_take_turns_in_full_steps(places, stages):
    bench = Bench(max_loras=places, pages=200, stages=stages, steps_in_flight=stages + 1)
    requests = [request(number, number) for number in range(6)]
    bench.run(*requests)
    for each in requests:
        bench.check(each)
    steps = adapters_by_step(bench.steps)
    assert max(map(len, steps)) <= places
    for adapter in range(1, 6):
        turns = [number for number, adapters in enumerate(steps) if adapter in adapters]
        assert turns[0] <= 10
        assert max(later - earlier for earlier, later in pairwise(turns)) <= 5 * TURN_STEPS
    if stages == 1:
        assert [len(step.slots) for step in bench.steps[:200]] == [places + 1] * 200
        copies = sum(len(later - earlier) for earlier, later in pairwise(steps))
        assert copies <= places * len(steps) // TURN_STEPS + 3 * len(requests)


@pytest.mark.parametrize("slots", [2, 8])
def test_an_endless_stream_of_one_adapter_shuts_out_no_other(slots):
    bench = Bench(max_loras=1, slots=slots)
    numbers = count(1)
    rare = request(0, 2, 40)
    for turn in range(150):
        while bench.scheduler.counters().waiting < 4:
            bench.scheduler.add(request(next(numbers), 1, 5))
        if turn == 10:
            bench.scheduler.add(rare)
        bench.turn()
    bench.check(rare)


def test_an_endless_stream_of_new_adapters_stops_no_running_one():
    bench = Bench(max_loras=1)
    old = request(0, 1, 40)
    bench.scheduler.add(old)
    for number in range(1, 150):
        bench.scheduler.add(request(number, 1 + number, 1))
        bench.turn()
    bench.check(old)


def test_a_better_priority_keeps_its_place():
    bench = Bench(max_loras=1)
    bench.scheduler.add(request(0, 1, 60))
    bench.turn()
    bench.run(request(1, 2, 60, priority=-1), request(2, 3, 60))
    turns = [number for number, found in enumerate(adapters_by_step(bench.steps)) if found == {2}]
    assert turns == list(range(turns[0], turns[0] + 60))
    assert turns[0] <= 4


def test_each_attention_rank_has_its_own_places_and_hears_of_all():
    schedulers = [Scheduler(limits_for(max_loras=1)) for _ in range(3)]
    for number, (rank, adapter) in enumerate([(0, 7), (0, 9), (0, 0), (1, 4)]):
        schedulers[rank].add(request(number, adapter))
    steps = plan_steps(schedulers, SplitPolicy())
    assert [step.ranks.adapters for step in steps] == [[4, 7]] * 3
