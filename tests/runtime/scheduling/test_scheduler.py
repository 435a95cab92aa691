"""What the scheduler plans, case by case."""

import subprocess
import sys

import pytest

from hocket.runtime.messages import Compiled, Request, Sampling
from hocket.runtime.scheduling.speculation import DraftPolicy
from tests.support.simulated import POISON, Bench, expected_tokens, plan


def test_a_failure_leaves_the_pages_of_earlier_steps_in_the_cache():
    bench = Bench(step_tokens=32)
    bench.run(Request(0, [1] * 48 + [POISON], 4))
    bench.run(Request(1, [1] * 60, 4))
    assert bench.outputs[1][0].prefilled.cached_tokens == 32


def test_a_rejected_draft_that_is_not_finite_fails_nobody():
    bench = Bench(0, drafts=DraftPolicy(5, 9, 50))
    draft = bench.device.draft
    bench.device.draft = lambda *args: [*draft(*args)[:-1], POISON]
    finish = bench.device.finish
    results = []
    bench.device.finish = lambda: results.append(finish()) or results[-1]
    bench.run(Request(0, [1], 9))
    assert any(result.not_finite for result in results)
    assert not bench.scheduler.reports


@pytest.mark.parametrize("turns", range(10))
def test_an_abort_at_any_step_ends_the_request_and_spares_its_neighbour(turns):
    bench = Bench(step_tokens=16)
    victim, neighbour = Request(0, [3] * 50, 8), Request(1, [3] * 40, 8)
    bench.scheduler.add(victim)
    bench.scheduler.add(neighbour)
    for _ in range(turns):
        bench.turn()
    bench.scheduler.end(victim.id)
    before = bench.tokens(victim)
    bench.run()
    assert bench.tokens(victim) == before
    bench.check(neighbour)


def test_pages_stay_held_until_the_last_step_that_uses_them_is_committed():
    bench = Bench(pages=2, prefix_caching=False)
    bench.scheduler.add(Request(0, [1] * 20, 8))
    bench.device.launch(plan(bench.scheduler))
    bench.scheduler.end(0)
    bench.scheduler.add(Request(1, [2] * 20, 8))
    assert plan(bench.scheduler) is None
    assert bench.scheduler.commit(bench.device.finish()) == []
    assert plan(bench.scheduler).counts == [20]


def test_a_step_is_planned_before_the_last_ones_token_is_known():
    scheduler = Bench().scheduler
    scheduler.add(Request(0, [1, 2, 3], 8))
    first, second = plan(scheduler), plan(scheduler)
    assert (first.counts, second.counts, second.admissions, second.sampled) == ([3], [1], [], [0])
    assert plan(scheduler) is None


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_nothing_is_computed_past_the_limit(max_tokens):
    bench = Bench()
    bench.run(Request(0, [1] * 14, max_tokens))
    assert sum(sum(step.counts) for step in bench.steps) == 14 + max_tokens - 1


def test_the_token_after_an_early_stop_is_not_cached():
    bench, prompt = Bench(steps_in_flight=3), [1] * 14
    tokens = expected_tokens(Request(0, prompt, 4))
    bench.run(Request(0, prompt, 9, Sampling(stop_ids=frozenset(tokens[:1]))))
    assert sum(sum(step.counts) for step in bench.steps) == 16
    bench.run(Request(1, prompt + tokens, 1))
    assert bench.outputs[1][0].prefilled.cached_tokens == 0


def test_decoding_goes_on_while_a_long_prompt_is_chunked():
    bench = Bench(step_tokens=16)
    bench.run(Request(0, [1], 20), Request(1, [2] * 100, 1))
    assert [step.counts for step in bench.steps[:6]] == [[1, 15]] * 6


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench, requests = Bench(), [Request(i, [1] * 32 + [i], 2) for i in range(4)]
    bench.run(*requests)
    assert bench.steps[0].counts == [33, 1, 1, 1]
    for request in requests:
        bench.check(request)


@pytest.mark.parametrize(
    ("skill", "streams", "least", "most"),
    [(1, 1, 6.5, 7), (0.5, 1, 1.5, 4), (0, 1, 0, 1.2), (1, 16, 4, 7), (0.3, 16, 0, 0.08)],
)
def test_the_number_of_drafts_follows_acceptance_and_load(skill, streams, least, most):
    bench = Bench(skill, pages=999, slots=16, step_tokens=512, drafts=DraftPolicy(7, 256, step=15))
    counters = bench.run(*(Request(i, [i], 500) for i in range(streams)))
    assert least <= counters.draft_tokens / sum(len(step.slots) for step in bench.steps) <= most


def test_a_draft_model_that_cannot_pay_is_left_alone_after_its_trial():
    bench = Bench(1, drafts=DraftPolicy(4, 256, 15, True, draft_step=15, draft_row=1))
    bench.run(Request(0, [1], 500))
    assert bench.steps[2].drafts and not any(step.drafts for step in bench.steps[40:])


def test_a_pipeline_has_a_step_in_flight_for_each_stage():
    bench = Bench(stages=3, steps_in_flight=3)
    for index in range(6):
        bench.scheduler.add(Request(index, [index], 20))
    for _ in range(10):
        bench.turn()
    assert len(bench.device.queue) == 2  # and the one that was just committed
    assert sorted(slot for step in bench.steps[-3:] for slot in step.slots) == list(range(6))
    assert [len(step.slots) for step in bench.steps[-3:]] == [2, 2, 2]


def test_a_grammar_that_is_still_compiling_holds_up_nobody():
    scheduler = Bench().scheduler
    scheduler.add(Request(0, [1] * 3, 8, grammar="slow"))
    scheduler.add(Request(1, [1] * 5, 8))
    assert plan(scheduler).counts == [5]
    scheduler.compiled(Compiled(scheduler.orders[0].number, "too large"))
    assert [(report.id, report.message) for report in scheduler.reports] == [(0, "too large")]
    assert scheduler.counters().waiting == 0


def test_the_scheduler_and_the_engine_load_without_torch_or_ray():
    code = "import sys, hocket.cli.main; assert not {'torch', 'ray'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_scheduler_actor_starts_without_numpy():
    code = "import sys, hocket.actors.scheduler; assert 'numpy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
