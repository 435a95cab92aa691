"""Ray Data stages for tests."""

import time
from contextlib import contextmanager

import psutil
import pyarrow as pa
import ray

from hocket.data import build_processor
from hocket.data.stage import HocketStage

GREEDY = {"temperature": 0, "ignore_eos": True}


def settings(model, **more):
    return {"model": model, "device": "cpu", "dtype": "float32", "max_num_seqs": 4} | more


@contextmanager
def local_stage(model, *functions, **options):
    """The actor's own object, in this process and without Ray. It takes Arrow tables."""
    processor = build_processor(settings(model, executor="local"), *functions, **options)
    stage = HocketStage(processor._pool.config, processor._recipe)
    try:
        yield stage
    finally:
        stage._close()


def rows_of(stage, rows):
    return stage(pa.Table.from_pylist(rows)).to_pylist()


def groups():
    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


def actors(class_name):
    """The processes of the living actors whose class has this in its name."""
    return [
        psutil.Process(actor["Pid"])
        for actor in ray._private.state.actors().values()
        if class_name in actor["ActorClassName"] and actor["State"] == "ALIVE"
    ]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_until_given_back(seconds=20):
    wait_until(lambda: not (groups() or actors("HocketStage") or actors("Shard")), seconds)
