"""The scheduler against a stand-in model whose next token hashes the KV that it reads."""

import random
import subprocess
import sys
from collections import defaultdict, deque

import pytest

from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.messages import (
    NOT_FINITE,
    REJECTED,
    Compile,
    Compiled,
    Logprob,
    Request,
    Sampling,
    StepResult,
)
from hocket.runtime.scheduling.scheduler import Limits, Scheduler
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import ALWAYS, SplitPolicy

STOP = 0
POISON = 99  # It spoils the KV of its whole run, as a NaN may spoil a tile's.


def digest(tokens):
    return hash(tuple(tokens))


def expected_tokens(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(digest(tokens) % 40)
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    """Runs a step only when its result is asked for: as slow as a device can be."""

    def __init__(self, skill=0):
        self.queue, self.kv, self.skill, self.draw = deque(), {}, skill, random.Random(0)
        self.draft_kv, self.told = {}, {}
        self.tokens, self.computed, self.tables = {}, {}, defaultdict(dict)

    def launch(self, step):
        busy = {slot for earlier in self.queue for slot in earlier.slots}
        assert not busy & {admission.slot for admission in step.admissions}
        self.queue.append(step)

    def finish(self):
        step, rows, tokens = self.queue.popleft(), [], []
        not_finite = []
        for admission in step.admissions:
            slot = admission.slot
            self.tokens[slot], self.computed[slot] = admission.tokens, admission.computed
            self.tables[slot], self.told[slot], self.draft_kv[slot] = {}, admission.tokens[:], 0
        for slot, position, token in step.tokens:
            assert position == len(self.told[slot])
            self.told[slot].append(token)
        for _, slot, index, page in step.pages:
            self.tables[slot][index] = page
        drafts = {drafting.run: self.draft(step, drafting) for drafting in step.drafts}
        for index, (slot, count) in enumerate(zip(step.slots, step.counts, strict=True)):
            table, start, guesses = self.tables[slot], self.computed[slot], drafts.get(index, [])
            assert not step.tokens or self.told[slot] == self.tokens[slot]
            text = self.tokens[slot] + guesses
            spoilt = POISON in text[start : start + count]
            for at in range(start, start + count):
                self.kv[table[at // 16], at % 16] = POISON if spoilt else text[at]
            read = [self.kv[table[at // 16], at % 16] for at in range(start + count)]
            if spoilt:  # Those who only read such KV may notice nothing: fp8 saturates a NaN.
                not_finite.append(len(rows) + text.index(POISON, start) - start)
            rows += [digest(read[: at + 1]) for at in range(start, start + count)]
            self.computed[slot] += count
            if index in step.sampled:
                assert len(text) == len(read) <= step.longest
                sampled = [row % 40 for row in rows[-1 - len(guesses) :]]
                right = next(i for i, t in enumerate(sampled) if [t] != guesses[i : i + 1])
                tokens += sampled[: right + 1] + [REJECTED] * (len(guesses) - right)
                self.tokens[slot] = self.tokens[slot] + sampled[: right + 1]
                self.computed[slot] -= len(guesses) - right
        scored = [
            Logprob(self.tokens[s.slot][s.position + i], rows[s.row + i], {})
            for s in step.scorings
            for i in range(s.count)
        ]
        return StepResult(step.number, tokens, {}, scored, not_finite=not_finite)

    def draft(self, step, drafting):
        slot = step.slots[drafting.run]
        if drafting.rows:  # A draft model must leave no gap in its KV.
            first = self.computed[slot] - drafting.behind
            assert 0 <= first <= self.draft_kv[slot]
            assert not drafting.count or drafting.rows == drafting.behind + 1
            self.draft_kv[slot] = first + drafting.rows + max(drafting.count - 1, 0)
        text = self.tokens[slot][:]
        for _ in range(drafting.count):
            text.append((digest(text) + (self.draw.random() > self.skill)) % 40)
        return text[len(self.tokens[slot]) :]


class Bench:
    def __init__(self, skill=0.7, pages=64, slots=8, **limits):
        self.limits = Limits(
            **{"pools": PoolSizes(pages, slots, (pages,)), "step_tokens": 64} | limits
        )
        self.scheduler, self.device = Scheduler(self.limits), Device(skill)
        self.outputs, self.steps = defaultdict(list), []

    def turn(self):
        for order in self.scheduler.orders[:]:
            if isinstance(order, Compile):
                self.scheduler.compiled(Compiled(order.number, ""))
        self.scheduler.orders.clear()
        while step := self.scheduler.plan():
            rows = sum(step.counts)
            assert min(step.counts) > 0 and 0 <= step.split < rows <= self.limits.step_tokens
            self.device.launch(step)
            self.steps.append(step)
        if not self.device.queue:
            return False
        for output in self.scheduler.commit(self.device.finish()):
            self.outputs[output.id].append(output)
        return True

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.turn():
            assert len(self.steps) < 20_000
        counters = self.scheduler.counters()
        assert (counters.running, counters.waiting, counters.kv_tokens_held) == (0, 0, 0)
        assert not self.scheduler._grammars
        assert sorted(self.scheduler._free_slots) == list(range(self.limits.pools.sequences))
        return counters

    def tokens(self, request):
        return [output.token for output in self.outputs[request.id] if output.token is not None]

    def check(self, request):
        first, *later = outputs = self.outputs[request.id]
        tokens = expected_tokens(request)
        assert self.tokens(request) == tokens
        reason = "stop" if tokens and tokens[-1] in request.sampling.stop_ids else "length"
        assert [output.finish_reason for output in outputs] == [None] * len(later) + [reason]
        assert not any(output.prefilled for output in later)
        scored = range(1, len(request.prompt)) if request.prompt_logprobs is not None else []
        assert [(entry.token_id, entry.logprob) for entry in first.prefilled.logprobs] == [
            (request.prompt[at], digest(request.prompt[:at])) for at in scored
        ]


@pytest.mark.parametrize("seed", range(250))
def test_random_traffic_with_aborts_and_a_tiny_pool(seed):
    draw = random.Random(seed)
    bench = Bench(
        pages=draw.choice([6, 7, 12, 40]),
        slots=draw.choice([1, 3, 8]),
        step_tokens=draw.choice([1, 5, 16, 200]),
        steps_in_flight=draw.choice([1, 2, 2, 3]),
        split=draw.choice([SplitPolicy(), SplitPolicy(ALWAYS, ALWAYS, 0.5)]),
        prefix_caching=draw.random() < 0.8,
        drafts=draw.choice([None, DraftPolicy(5, 9, 50), DraftPolicy(3, 99, 50, True, 1, 0.1)]),
        stages=draw.choice([1, 1, 2, 3]),
    )
    stems, requests, aborted = [draw.choices(range(40), k=48) for _ in range(2)], [], {}
    for request_id in range(25):
        prompt = draw.choice(stems)[: draw.randint(1, 48)] + draw.choices(
            range(40), k=draw.randint(0, 8)
        )
        request = Request(
            request_id,
            prompt,
            draw.choice([0, 1, 2, 3, 20, 96 - len(prompt)]),
            Sampling(stop_ids=frozenset(draw.choice([[], [STOP]]))),
            draw.choice([None, None, 0]),
            draw.choice([None, "A"]),
            grammar=draw.choice([None, None, "any"]),
        )
        requests.append(request)
        bench.scheduler.add(request)
        for _ in range(draw.choice([0, 0, 1, 7])):
            bench.turn()
        if draw.random() < 0.25:
            victim = draw.choice(requests).id
            bench.scheduler.end(victim)
            aborted.setdefault(victim, len(bench.outputs[victim]))
    bench.run()
    for request in requests:
        if request.id in aborted:
            assert len(bench.outputs[request.id]) == aborted[request.id]
            assert bench.tokens(request) == expected_tokens(request)[: aborted[request.id]]
        else:
            bench.check(request)


def test_a_request_that_is_not_finite_fails_alone_whoever_shares_its_pages():
    restarts = 0
    for seed in range(150):
        draw = random.Random(seed)
        bench = Bench(
            pages=draw.choice([7, 12, 40]),
            step_tokens=draw.choice([5, 24, 200]),
            steps_in_flight=draw.choice([1, 2, 3]),
            drafts=draw.choice([None, DraftPolicy(5, 9, 50)]),
            stages=draw.choice([1, 1, 2]),
        )
        stems = [draw.choices(range(40), k=50) for _ in range(3)]
        requests = []
        aborted = set()
        for request_id in range(12):
            prompt = stems[request_id // 4][: draw.randint(1, 50)]
            if draw.random() < 0.3:
                prompt += [POISON] + [1] * draw.choice([0, 20])
            grammar = draw.choice([None, None, "any"])
            requests.append(Request(request_id, prompt, draw.choice([0, 1, 9]), grammar=grammar))
            bench.scheduler.add(requests[-1])
            for _ in range(draw.choice([0, 0, 1, 3])):
                bench.turn()
            if POISON in prompt and draw.random() < 0.3:
                bench.scheduler.end(request_id)
                aborted.add(request_id)
        counters = bench.run()
        refused = [report.id for report in bench.scheduler.reports if report.message == NOT_FINITE]
        for request in requests:
            if POISON in request.prompt:
                assert not bench.outputs[request.id]
                assert refused.count(request.id) == 1 or request.id in aborted
            else:
                assert request.id not in refused
                bench.check(request)
        admissions = sum(len(step.admissions) for step in bench.steps)
        restarts += admissions - counters.preemptions > len(requests)
    assert restarts > 10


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
    bench.device.launch(bench.scheduler.plan())
    bench.scheduler.end(0)
    bench.scheduler.add(Request(1, [2] * 20, 8))
    assert bench.scheduler.plan() is None
    assert bench.scheduler.commit(bench.device.finish()) == []
    assert bench.scheduler.plan().counts == [20]


def test_a_step_is_planned_before_the_last_ones_token_is_known():
    scheduler = Bench().scheduler
    scheduler.add(Request(0, [1, 2, 3], 8))
    first, second = scheduler.plan(), scheduler.plan()
    assert (first.counts, second.counts, second.admissions, second.sampled) == ([3], [1], [], [0])
    assert scheduler.plan() is None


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
    assert scheduler.plan().counts == [5]
    scheduler.compiled(Compiled(scheduler.orders[0].number, "too large"))
    assert [(report.id, report.message) for report in scheduler.reports] == [(0, "too large")]
    assert scheduler.counters().waiting == 0


def test_the_scheduler_and_the_engine_load_without_torch_or_ray():
    code = "import sys, hocket.cli.main; assert not {'torch', 'ray'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
