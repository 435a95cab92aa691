"""A bulk job's setting of the cycle collector."""

import gc
import weakref

import pytest

from hocket.collector import rare_collections


class Cycle:
    def __init__(self):
        self.itself = self


def test_collections_are_rare_only_until_the_job_ends():
    usual = gc.get_threshold()
    with pytest.raises(RuntimeError), rare_collections():
        assert gc.get_threshold()[0] > usual[0]
        raise RuntimeError
    assert gc.get_threshold() == usual


def test_what_was_made_before_the_job_can_still_be_collected():
    replica = Cycle()
    gone = weakref.ref(replica)
    with rare_collections():
        del replica
        gc.collect()
        assert gone() is None
