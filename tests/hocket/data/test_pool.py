"""How a stage's engines are fitted to a cluster."""

import pytest

from hocket import EngineConfig
from hocket.actors.hosts.ray_placement import Inventory
from hocket.data.pool import Pool


def fitted(nodes, concurrency=1, held_cpus=0, kinds=(), **settings):
    pool = Pool.plan(EngineConfig("m", **settings), concurrency, None, None)
    return pool.fitted(Inventory(nodes, kinds), held_cpus)


@pytest.fixture
def four_free_gpus(monkeypatch):
    monkeypatch.setattr("hocket.data.pool.replicas_that_fit", lambda config: 4 // config.shards)
    return [{"CPU": 1, "GPU": 4}]


def test_the_actor_reserves_nothing_and_no_more_engines_start_than_fit(four_free_gpus):
    options = fitted(four_free_gpus, (1, 8), tensor_parallel_size=2).options()
    assert (options["num_cpus"], options["num_gpus"], options["compute"].max_size) == (0, 0, 2)
    assert fitted(four_free_gpus, (1, 8), replicas=3).most == 1
    assert fitted(four_free_gpus, (1, 8), kinds=[({"GPU": 2}, 3)]).most == 6
    assert fitted(four_free_gpus, executor="local").options()["num_gpus"] == 1


def test_open_batches_hold_many_times_what_the_engine_runs(four_free_gpus):
    for settings, capacity in ({"max_num_seqs": 8}, 8), ({}, 256), ({"replicas": "auto"}, 1024):
        pool = fitted(four_free_gpus, **settings)
        assert pool.batch_size * pool.open_batches >= 16 * capacity


@pytest.mark.parametrize(
    ("cpus", "held", "executor"), [(1, 0, "local"), (2, 0, "ray"), (2, 1, "local"), (3, 1, "ray")]
)
def test_shards_never_take_from_the_last_whole_cpu(cpus, held, executor):
    assert fitted([{"CPU": cpus}], held_cpus=held).config.executor == executor


def test_ray_data_is_told_of_the_cpus_that_shards_break_into():
    nodes = [{"CPU": 4}] * 3
    assert fitted(nodes).whole_cpus == 11
    assert fitted(nodes, concurrency=2, tensor_parallel_size=2).whole_cpus == 9
    assert fitted(nodes, kinds=[({"CPU": 4}, 5)]).whole_cpus == float("inf")
