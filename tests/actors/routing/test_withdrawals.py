"""Requests that a pause takes off their replicas."""

from types import SimpleNamespace

from hocket import FatalRequestError
from hocket.actors.routing.affinity import Endpoint
from hocket.actors.routing.router import RequestRouter, Resubmit, Withdraw
from hocket.runtime.messages import Request


def test_a_request_that_fails_its_replicas_is_found_across_updates():
    errors = []
    router = RequestRouter(True, None)
    router.listener = SimpleNamespace(reject=lambda _, error: errors.append(error))
    router.send(Request(0, [5], 9))
    for number in range(5):
        router.send(Withdraw(number))
        router.send(Resubmit(number, Request(number + 1, [5], 9)))
        router.attach(endpoint := Endpoint("both", SimpleNamespace(send=lambda _: None), 8))
        assert not errors
        router.detach(endpoint, RuntimeError("killed"))
    assert [type(error) for error in errors] == [FatalRequestError]
    assert len(router) == 0
