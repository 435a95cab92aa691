"""A shard's `forward`, awaited through its Ray handle with no scheduler in between."""

import asyncio

import pytest

from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.messages import Admission, Sampling, Step
from tests.support import reference
from tests.support.engines import prompt
from tests.support.runners import settings_for

ray = pytest.importorskip("ray")


async def test_a_caller_awaits_forward_and_gets_the_references_tokens(shared_ray, llama):
    from hocket.actors.hosts.ray_actors import RayShard

    ids = prompt(14)
    prefill = Step(
        0, [Admission(0, ids, 0, 14, Sampling())], [(0, 0, 0, 1), (0, 0, 1, 2)], [0], [14], [0]
    )
    steps = [prefill, *(Step(number, slots=[0], counts=[1], sampled=[0]) for number in range(1, 6))]
    shard = ray.remote(RayShard).options(num_cpus=0).remote(b"secret")
    try:
        settings = settings_for(llama, dtype="float32")
        await shard.load.remote(settings, 0, await shard.location.remote(), None)
        await shard.listen.remote(PoolSizes(2, 1, (2,)))
        first = await shard.forward.remote(steps[0])
        # The others are called last first, and still run in the order of their numbers.
        rest = await asyncio.gather(*(shard.forward.remote(step) for step in reversed(steps[1:])))
    finally:
        ray.kill(shard)
    tokens = [token for result in [first, *reversed(rest)] for token in result.tokens]
    assert len(tokens) == len(steps)
    assert tokens == reference.logits(llama, ids + tokens)[13:-1].argmax(1).tolist()
