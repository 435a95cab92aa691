"""Seeded random traffic through every kind of cache, against a device that checks each read."""

import random
from collections import Counter
from unittest.mock import patch

import pytest

from hocket.runtime.messages import NOT_FINITE, Request, Sampling
from hocket.runtime.scheduling.sequence import Sequence
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import ALWAYS, SplitPolicy
from tests.support.adapter_steps import adapters_by_step
from tests.support.simulated import MODELS, POISON, VOCAB, Bench, expected_tokens

NGRAMS = DraftPolicy(5, 9, 50)
DRAFT_MODEL = DraftPolicy(3, 99, 50, True, 1, 0.1)


def run_traffic(model, seed):
    draw = random.Random(seed)
    lots = random.Random(f"adapters {seed}")
    adapters = range(lots.choice([1, 3, 6]))
    bench = Bench(
        model=model,
        draw=draw,
        max_loras=lots.choice([1, 1, 2]),
        pages=draw.choice([6, 7, 8, 40]),
        slots=draw.choice([1, 3, 8, 8, 16]),
        step_tokens=draw.choice([1, 5, 16, 24, 200]),
        steps_in_flight=draw.choice([1, 2, 2, 3]),
        split=draw.choice([SplitPolicy(), SplitPolicy(ALWAYS, ALWAYS, 0.5)]),
        prefix_caching=draw.random() < 0.8,
        drafts=draw.choice([None, NGRAMS, DRAFT_MODEL]),
        stages=draw.choice([1, 1, 2, 3]),
    )
    stems = [draw.choices(range(VOCAB), k=72) for _ in range(2)]
    requests = []
    outputs_at_abort = {}
    priorities = draw.choice([[0], [0], [0, 0, 0, -1, 1]])
    groups = draw.choice([[None], [0, 0, 0, None], [0, 0, 1, 1, 2, None]])
    for request_id in range(16):
        stem = draw.choice(stems)
        prompt = stem[: draw.randint(1, draw.choice([20, 72]))] + draw.choices(
            range(VOCAB), k=draw.randint(0, 8)
        )
        if requests and draw.random() < 0.3:  # Another choice of the last prompt.
            prompt = requests[-1].prompt
        request = Request(
            request_id,
            prompt,
            max_tokens=draw.choice([0, 1, 2, 3, 16, 96 - len(prompt)]),
            sampling=Sampling(stop_ids=frozenset(draw.choice([[], [0]]))),
            prompt_logprobs=draw.choice([None, None, 0]),
            cache_salt=draw.choice([None, None, "A"]),
            grammar=draw.choice([None, None, "any"]),
            priority=draw.choice(priorities),
            group=draw.choice(groups),
            adapter=lots.choice(adapters),
        )
        if draw.random() < 0.2:  # Later prompts go on from its reply, as a chat does.
            stems.append(prompt + expected_tokens(request))
        requests.append(request)
        bench.scheduler.add(request)
        for _ in range(draw.choice([0, 0, 1, 7])):
            bench.turn()
        if draw.random() < 0.25:
            victim = draw.choice(requests).id
            bench.scheduler.end(victim)
            outputs_at_abort.setdefault(victim, len(bench.outputs[victim]))
    bench.run()
    for request in requests:
        if request.id in outputs_at_abort:
            count = outputs_at_abort[request.id]
            assert len(bench.outputs[request.id]) == count
            assert bench.tokens(request) == expected_tokens(request)[:count]
        else:
            bench.check(request)
    assert max(map(len, adapters_by_step(bench.steps)), default=0) <= bench.limits.max_loras
    return bench.events()


@pytest.mark.parametrize("seeds", [45, pytest.param(200, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("model", MODELS)
def test_aborts_and_tiny_pools_change_no_token_and_strand_nothing(model, seeds):
    events = sum((run_traffic(model, seed) for seed in range(seeds)), Counter())
    assert min(events[name] for name in ["splits", "accepted_drafts", "rejected_drafts"]) > 100
    assert events["hits"] > 10
    assert events["fair_preemptions"] > 5
    assert events["preemptions"] > 2 or model == "state"  # A ring never grows.


def run_with_poison(model, seed):
    draw = random.Random(seed)
    bench = Bench(
        model=model,
        draw=draw if seed % 2 else None,
        pages=draw.choice([7, 12, 40]),
        step_tokens=draw.choice([5, 24, 200]),
        steps_in_flight=draw.choice([1, 2, 3]),
        drafts=draw.choice([None, NGRAMS]),
        stages=draw.choice([1, 1, 2]),
    )
    stems = [draw.choices(range(VOCAB), k=50) for _ in range(3)]
    requests = []
    aborted = set()
    for request_id in range(12):
        prompt = stems[request_id // 4][: draw.randint(1, 50)]
        if draw.random() < 0.3:
            prompt += [POISON] + [1] * draw.choice([0, 20, 20])
        for twin in range(draw.choice([1, 2])):
            request = Request(
                2 * request_id + twin,
                prompt,
                max_tokens=draw.choice([0, 1, 9]),
                prompt_logprobs=draw.choice([None, None, None, 0]),
                grammar=draw.choice([None, None, "any"]),
                priority=draw.choice([0, 0, 0, -1]),
                group=draw.choice([0, 0, None]),
            )
            requests.append(request)
            bench.scheduler.add(request)
        for _ in range(draw.choice([0, 0, 1, 3])):
            bench.turn()
        if POISON in prompt and draw.random() < 0.3:
            bench.scheduler.end(request.id)
            aborted.add(request.id)
    bench.run()
    refused = [report.id for report in bench.scheduler.reports if report.message == NOT_FINITE]
    for request in requests:
        if POISON in request.prompt:
            assert not bench.outputs[request.id]
            assert refused.count(request.id) == 1 or request.id in aborted
        else:
            assert request.id not in refused
            bench.check(request)


@pytest.mark.parametrize("seeds", [40, pytest.param(200, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("model", MODELS)
def test_a_request_that_is_not_finite_fails_alone_whoever_shares_its_blocks(model, seeds):
    with patch.object(Sequence, "restarted", autospec=True, side_effect=Sequence.restarted) as spy:
        for seed in range(seeds):
            run_with_poison(model, seed)
    assert spy.call_count > 1
