"""What windows and recurrent state save, and the prefix hits that they must still give."""

import random

import pytest

from hocket.runtime.messages import Request
from hocket.runtime.scheduling.speculation import DraftPolicy
from tests.support.simulated import MODELS, VOCAB, Bench, expected_tokens

RECURRENT = ["state", "hybrid", "everything"]


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def cached_tokens(bench, *requests):
    bench.run(*requests)
    for request in requests:
        bench.check(request)
    return [bench.cached_tokens(request) for request in requests]


@pytest.mark.parametrize("drafts", [None, DraftPolicy(5, 9, 50)])
@pytest.mark.parametrize("model", ["window", "chunk"])
def test_pages_held_do_not_grow_with_length(model, drafts):
    bench = Bench(model=model, step_tokens=16, drafts=drafts)
    cached_tokens(bench, Request(0, text(400), 200))
    assert 0 < bench.most_tokens_held <= 80  # a window, and two steps, in whole pages


def test_a_model_with_only_state_shows_that_it_holds_something():
    bench = Bench(model="state")
    bench.run(Request(0, text(100), 3))
    assert bench.most_tokens_held


def test_a_long_prefill_is_not_preempted_for_pages_that_its_window_is_about_to_free():
    bench = Bench(model="window", pages=9, step_tokens=200)
    counters = bench.run(Request(0, text(15), 60), Request(1, text(140, 1), 1))
    assert not counters.preemptions


@pytest.mark.parametrize("length", [17, 64, 100])
@pytest.mark.parametrize("model", MODELS)
def test_a_repeated_prompt_hits_at_its_last_page_boundary(model, length):
    bench = Bench(model=model)
    hits = [cached_tokens(bench, Request(index, text(length), 40)) for index in range(2)]
    assert hits == [[0], [(length - 1) // 16 * 16]]


@pytest.mark.parametrize("model", MODELS)
def test_the_next_turn_of_a_chat_hits(model):
    bench = Bench(model=model)
    first = Request(0, text(70), 30)
    bench.run(first)
    second = Request(1, first.prompt + expected_tokens(first) + text(20, 1), 3)
    assert cached_tokens(bench, second) == [64 if model in RECURRENT else 96]


@pytest.mark.parametrize("step_tokens", [24, 512])
@pytest.mark.parametrize("model", MODELS)
def test_choices_that_arrive_together_compute_their_prompt_once(model, step_tokens):
    bench = Bench(model=model, step_tokens=step_tokens)
    choices = [Request(index, text(100), 3) for index in range(4)]
    assert cached_tokens(bench, *choices) == [0, 96, 96, 96]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("model", RECURRENT)
def test_a_system_prompt_hits_in_part_and_then_where_the_tree_branches(model, together):
    bench = Bench(model=model, step_tokens=512)
    requests = [Request(index, text(50) + text(40, index + 1), 3) for index in range(4)]
    if together:
        hits = cached_tokens(bench, *requests)
    else:
        hits = [hit for request in requests for hit in cached_tokens(bench, request)]
    assert hits == [0, 32, 48, 48]


def test_a_choice_that_waits_for_a_snapshot_holds_up_no_other_prompt():
    bench = Bench(model="hybrid", step_tokens=512)
    bench.run(*(Request(index, text(40, index // 2), 1) for index in range(6)))
    assert [step.counts for step in bench.steps] == [[32] * 3, [8] * 6]


def test_the_chunks_of_a_long_prompt_do_not_flush_the_snapshots_of_others():
    bench = Bench(model="state", slots=1, step_tokens=16)
    bench.run(Request(0, text(40), 1), Request(1, text(600, 1), 1))
    assert cached_tokens(bench, Request(2, text(40), 1)) == [32]


@pytest.mark.parametrize("model", ["window", "windows", "everything"])
def test_the_pages_that_a_long_prompt_leaves_behind_do_not_flush_the_windows_of_others(model):
    bench = Bench(model=model, pages=200, window_pages=32, step_tokens=32)
    for request in Request(0, text(100), 60), Request(1, text(1500, 1), 1):
        bench.run(request)
    assert cached_tokens(bench, Request(2, text(100), 1)) == [96]


def test_a_system_prompt_keeps_its_window_however_long_the_texts_after_it():
    bench = Bench(model="windows", pages=200, window_pages=32, step_tokens=32)
    requests = [Request(index, text(50) + text(600, index + 1), 1) for index in range(4)]
    hits = [hit for request in requests for hit in cached_tokens(bench, request)]
    assert hits[2:] == [48, 48]


def test_a_pool_that_is_full_of_past_windows_still_keeps_a_new_system_prompt():
    bench = Bench(model="window", window_pages=64)
    for index in range(40):
        bench.run(Request(index, text(40, 100 + index), 1))
    requests = [Request(40 + index, text(50) + text(100, index + 1), 1) for index in range(2)]
    assert [cached_tokens(bench, request) for request in requests] == [[0], [48]]


def test_a_prompt_is_not_cut_half_way_once_the_pool_is_full_of_snapshots():
    bench = Bench(model="hybrid", step_tokens=512)
    for index in range(30):
        bench.run(Request(index, text(100, index), 1))
    counts = [step.counts for step in bench.steps]
    assert counts[:3] == [[48], [48], [4]]
    assert counts[-2:] == [[96], [4]]


def test_without_prefix_caching_no_prompt_is_cut_for_a_snapshot():
    bench = Bench(model="hybrid", prefix_caching=False)
    bench.run(Request(0, text(40), 1))
    assert [(step.counts, step.snapshots) for step in bench.steps] == [([40], [])]
