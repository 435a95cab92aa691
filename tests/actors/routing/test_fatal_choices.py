"""A request of many choices that kills replicas is one culprit, not a fault of every request."""

import pytest

from hocket import EngineError, FatalRequestError
from hocket.runtime.messages import Abort, Request
from tests.actors.routing.test_router import POISON, World
from tests.support.simulated import expected_tokens


def send_killer(world, choices, first_id=0):
    prompt = [POISON] * 5
    for index in range(choices):
        world.router.send(Request(first_id + index, prompt, 9))


def first_error(world, choices):
    while not (errors := [end for index, end in world.endings.items() if index < choices]):
        world.turn()
    return errors[0]


@pytest.mark.parametrize("choices", [2, 9, 16, 128])
def test_many_choices_kill_no_more_replicas_than_one(choices):
    world = World(0, ["both"], pages=40)
    send_killer(world, choices)
    assert isinstance(first_error(world, choices), FatalRequestError)
    assert world.kills == 5


@pytest.mark.parametrize("choices", [9, 16, 128])
def test_requests_beside_those_choices_finish(choices):
    world = World(0, ["both"], pages=40)
    send_killer(world, choices)
    others = [Request(1000 + index, [index] * 5, 9) for index in range(5)]
    for request in others:
        world.router.send(request)
    assert isinstance(first_error(world, choices), FatalRequestError)
    for index in range(choices):
        world.router.send(Abort(index))
    world.finish()
    assert all(world.tokens[request.id] == expected_tokens(request) for request in others)


@pytest.mark.parametrize("roles", [["both"] * 2, ["both"] * 8, ["prefill", "decode"] * 2])
@pytest.mark.parametrize("choices", [4, 16, 128])
def test_choices_spread_over_replicas_get_the_error_that_is_not_retried(roles, choices):
    for seed in range(5):
        world = World(seed, roles, pages=40)
        send_killer(world, choices)
        assert isinstance(first_error(world, choices), FatalRequestError)


@pytest.mark.parametrize("choices", [2, 16])
def test_a_fault_that_every_request_meets_is_not_blamed_on_their_choices(choices):
    world = World(0, ["both"])
    for request in range(20):
        send_killer(world, choices, first_id=request * choices)
    world.finish()
    assert world.kills == 12
    assert {type(error) for error in world.endings.values()} == {EngineError}
