"""What priorities and fair shares promise, counted in steps and rows."""

import random
from itertools import count
from unittest.mock import patch

import pytest

from hocket.runtime.messages import Layout, Request
from hocket.runtime.scheduling.speculation import DraftPolicy
from tests.support.simulated import VOCAB, Bench

SETUPS = {
    "plain": {},
    "no_overlap": {"steps_in_flight": 1},
    "no_prefix_cache": {"prefix_caching": False},
    "drafts": {"drafts": DraftPolicy(3, 99, 500)},
    "pipeline": {"stages": 3, "steps_in_flight": 4},
    "windows": {"model": "windows"},
    "state": {"model": "hybrid"},
}
every_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


class Traffic(Bench):
    def __init__(self, **limits):
        super().__init__(**{"pages": 999, "slots": 16} | limits)
        self.ids = count()
        self.requests = []

    def send(self, sequences=1, prompt=5, max_tokens=1, choices=1, **fields):
        """One user's request: each prompt is new, and has so many `choices`."""
        ids = [next(self.ids) for _ in range(sequences)]
        requests = []
        for index, request_id in enumerate(ids):
            tokens = random.Random(request_id - index % choices).choices(range(VOCAB), k=prompt)
            requests.append(Request(request_id, tokens, max_tokens, group=ids[0], **fields))
            self.scheduler.add(requests[-1])
        self.requests += requests
        return requests

    def turns(self, steps):
        for _ in range(steps):
            self.turn()

    def done(self, requests):
        outputs = (self.outputs[request.id] for request in requests)
        return sum(bool(each and each[-1].finish_reason) for each in outputs)

    def steps_for(self, requests):
        """From now until all of them have ended."""
        steps = 0
        while self.done(requests) < len(requests):
            assert self.turn()
            steps += 1
        return steps

    def generated(self, requests):
        return sum(len(self.outputs[request.id]) for request in requests)

    def finish(self):
        counters = self.run()
        for request in self.requests:
            self.check(request)
        return counters

    @property
    def rows(self):
        return sum(sum(step.counts) for step in self.steps)

    @property
    def prompt_wait(self):
        """For the steps in flight, for a victim's last, and for its own."""
        return 3 * self.limits.steps_in_flight + 2


BIG_REQUESTS = {  # The limits, and a request that takes all of one.
    "slots": ({}, {"sequences": 32, "max_tokens": 100}),
    "pages": ({"pages": 30}, {"sequences": 24, "prompt": 70, "max_tokens": 60}),
    "prefill": ({"step_tokens": 32}, {"sequences": 4, "prompt": 800}),
    "one_prompt": ({"step_tokens": 32}, {"prompt": 1200}),
    "decode_rows": ({"step_tokens": 8}, {"sequences": 32, "prompt": 1, "max_tokens": 100}),
}


@every_setup
@pytest.mark.parametrize("resource", BIG_REQUESTS)
def test_a_small_request_starts_at_once_whatever_a_big_one_holds(resource, setup):
    limits, big = BIG_REQUESTS[resource]
    traffic = Traffic(**limits | setup)
    big = traffic.send(**big)
    traffic.turns(14)
    small = traffic.send(prompt=4 if resource == "decode_rows" else 28)
    assert traffic.steps_for(small) <= traffic.prompt_wait
    assert traffic.done(big) < len(big)


@every_setup
@pytest.mark.parametrize("resource", BIG_REQUESTS)
def test_a_better_priority_starts_at_once_among_separate_requests(resource, setup):
    limits, big = BIG_REQUESTS[resource]
    traffic = Traffic(**limits | setup)
    for _ in range(big.get("sequences", 1)):
        traffic.send(**big | {"sequences": 1})
    traffic.turns(14)
    urgent = traffic.send(prompt=4 if resource == "decode_rows" else 28, priority=-1)
    assert traffic.steps_for(urgent) <= traffic.prompt_wait


@pytest.mark.parametrize("resource", BIG_REQUESTS)
def test_a_small_request_then_gets_a_token_in_every_step(resource):
    limits, big = BIG_REQUESTS[resource]
    traffic = Traffic(**limits)
    traffic.send(**big)
    traffic.turns(20)
    assert traffic.steps_for(traffic.send(prompt=4, max_tokens=30)) <= 30 + traffic.prompt_wait


@pytest.mark.parametrize("resource", BIG_REQUESTS)
def test_small_requests_cost_a_big_one_almost_nothing(resource):
    limits, big = BIG_REQUESTS[resource]
    alone = Traffic(**limits)
    alone.send(**big)
    alone.finish()
    shared = Traffic(**limits)
    shared.send(**big)
    for _ in range(3):
        shared.turns(10)
        shared.send()
    shared.finish()
    assert shared.rows <= 1.02 * alone.rows + 3 * 5
    assert len(shared.steps) <= 1.05 * len(alone.steps)


def test_many_small_requests_preempt_together():
    traffic = Traffic(slots=64, step_tokens=256)
    traffic.send(64, max_tokens=200)
    traffic.turns(5)
    small = [traffic.send(max_tokens=50)[0] for _ in range(16)]
    traffic.turns(traffic.prompt_wait)
    assert all(traffic.outputs[request.id] for request in small)
    assert traffic.scheduler.counters().preemptions == 16


def test_a_small_request_passes_several_big_ones():
    traffic = Traffic()
    for _ in range(12):
        traffic.send(32, max_tokens=100)
    traffic.turns(10)
    assert traffic.steps_for(traffic.send()) <= traffic.prompt_wait


def test_a_worse_priority_waits_and_preempts_nobody():
    traffic = Traffic()
    big = traffic.send(32, max_tokens=10)
    traffic.turns(3)
    traffic.steps_for(traffic.send(priority=1))
    assert traffic.done(big) >= 16
    assert not traffic.finish().preemptions


def test_a_better_priority_has_all_the_budget_for_its_long_prompt():
    traffic = Traffic(step_tokens=32)
    traffic.send(prompt=640)
    traffic.turns(2)
    assert traffic.steps_for(traffic.send(prompt=640, priority=-1)) <= 22


@pytest.mark.parametrize("sequences", [1, 4])
def test_equal_requests_start_in_order_and_never_preempt_each_other(sequences):
    traffic = Traffic(slots=32)
    for index in range(60):
        traffic.send(sequences, prompt=20, max_tokens=5 + index % 7, choices=sequences)
    assert not traffic.finish().preemptions
    assert traffic.scheduler.started == list(range(60 * sequences))


def test_equal_prompts_are_computed_one_after_the_other():
    traffic = Traffic(step_tokens=32)
    first, *_ = [traffic.send(prompt=320) for _ in range(4)]
    assert traffic.steps_for(first) == 10


@pytest.mark.parametrize("choices", [4, 12])
def test_the_choices_of_many_requests_compute_each_prompt_once(choices):
    traffic = Traffic(slots=32, pages=100)
    for _ in range(30):
        traffic.send(choices, prompt=129, max_tokens=4, choices=choices)
    traffic.finish()
    assert traffic.rows == 30 * (128 + 4 * choices)


def test_a_request_waits_for_a_prefix_that_is_being_computed():
    traffic = Traffic(step_tokens=32)
    (long,) = traffic.send(prompt=640)
    traffic.run(Request(1, long.prompt[:161], 1))
    assert traffic.rows == 641


def test_two_big_requests_share_the_slots_evenly_with_few_preemptions():
    traffic = Traffic()
    first = traffic.send(32, max_tokens=60)
    traffic.turns(5)
    second = traffic.send(32, max_tokens=60)
    traffic.turns(150)
    assert traffic.generated(second) == pytest.approx(traffic.generated(first), rel=0.2)
    assert traffic.finish().preemptions == 8


def test_two_big_requests_share_the_budget_evenly_whatever_their_prompts():
    traffic = Traffic(slots=128)
    long = traffic.send(40, prompt=200)
    short = traffic.send(400, prompt=20)
    traffic.turns(120)
    assert 20 * traffic.done(short) == pytest.approx(200 * traffic.done(long), rel=0.25)


def test_two_big_requests_share_a_small_pool():
    traffic = Traffic(slots=128, pages=24)
    first = traffic.send(40, prompt=70, max_tokens=10)
    second = traffic.send(40, prompt=70, max_tokens=10)
    traffic.steps_for(first[:20])
    assert traffic.done(second) >= 15


@pytest.mark.parametrize(
    "waiting",
    [
        {"prompt": 600},
        {"sequences": 3, "prompt": 600},
        {"sequences": 12, "max_tokens": 20},
        {"prompt": 300, "layout": Layout(both_ways=[(100, 140), (200, 240)])},
    ],
)
def test_nothing_starves_under_more_small_requests_than_can_be_served(waiting):
    traffic = Traffic(pages=44, slots=8, step_tokens=32, longest_span=40)
    requests = []
    for step in range(600):
        for _ in range(3):
            traffic.send(prompt=10, max_tokens=3)
        if step == 5:
            requests = traffic.send(**waiting)
        traffic.turn()
        if requests and traffic.done(requests) == len(requests):
            return
    pytest.fail(f"only {traffic.done(requests)} of its sequences have ended")


def test_nobody_is_preempted_for_pages_that_would_be_too_few():
    traffic = Traffic(pages=48, step_tokens=512)
    traffic.send(prompt=320, max_tokens=30)
    traffic.send(8, max_tokens=30)
    traffic.turns(12)
    traffic.send(prompt=480)
    assert not traffic.finish().preemptions


def test_pages_that_come_free_within_a_few_steps_are_not_taken_by_force():
    traffic = Traffic(pages=12, step_tokens=256)
    traffic.send(40, prompt=40, max_tokens=6)
    traffic.turns(8)
    assert traffic.steps_for(traffic.send(prompt=40)) <= traffic.prompt_wait
    assert not traffic.finish().preemptions


@pytest.mark.parametrize("setup", ["no_prefix_cache", "state"])
def test_where_preemption_loses_work_a_flow_of_small_requests_preempts_once(setup):
    traffic = Traffic(**SETUPS[setup])
    traffic.send(32, max_tokens=120)
    for _ in range(10):
        traffic.turns(8)
        assert traffic.steps_for(traffic.send()) <= traffic.prompt_wait
    assert traffic.finish().preemptions == 1


@pytest.mark.parametrize("limits", [{}, {"pages": 20}])
def test_a_prefill_replica_keeps_room_for_small_requests(limits):
    traffic = Traffic(prefill_only=True, **limits)
    traffic.send(32, prompt=30, max_tokens=9)
    traffic.turns(20)
    (small,) = traffic.send(max_tokens=9)
    traffic.turns(2)
    assert traffic.outputs[small.id]


def test_a_decode_replica_preempts_for_a_small_requests_kv():
    traffic = Traffic()
    traffic.send(32, max_tokens=100)
    traffic.turns(5)
    (small,) = traffic.send(max_tokens=9, generated=[1], incoming=True)
    traffic.turns(traffic.prompt_wait)
    assert [report.id for report in traffic.scheduler.reports] == [small.id]


@pytest.mark.parametrize("turns", range(1, 9))
def test_a_step_is_planned_though_a_claim_has_just_emptied_the_pool(turns):
    traffic = Traffic(pages=8, step_tokens=16, steps_in_flight=1)
    traffic.send(prompt=12, max_tokens=50, priority=1)
    traffic.turn()
    traffic.send(prompt=110, max_tokens=2)
    traffic.turns(turns)
    traffic.send(prompt=40, priority=-1)
    traffic.finish()


def test_equal_requests_in_a_tight_pool_take_nothing_from_each_other():
    traffic = Traffic(slots=32, pages=60)
    for _ in range(30):
        traffic.send(4, prompt=20, max_tokens=100, choices=4)
    assert traffic.finish().preemptions > 0
    assert traffic.scheduler._planner.preemptor.fair_preemptions == 0


def test_a_claim_that_cannot_be_met_is_not_counted_again_in_every_step(monkeypatch):
    monkeypatch.setattr("hocket.runtime.scheduling.preemption._COUNTED_BLOCKS_A_STEP", 8)
    traffic = Traffic(slots=32, pages=80, step_tokens=512)
    traffic.send(16, prompt=321, max_tokens=40, choices=16)
    traffic.turns(2)
    traffic.send(prompt=1200)
    traffic.turns(10)
    cache = traffic.scheduler._cache
    with patch.object(cache, "shortfall", wraps=cache.shortfall) as counted:
        traffic.turns(12)
    assert counted.call_count <= 1 and traffic.scheduler.counters().waiting == 1
    traffic.finish()
