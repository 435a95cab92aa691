"""Tokens that are ready reach their caller before the next forward holds the event loop."""

from hocket.actors.shard import Shard
from tests.support.engines import greedy, prompt, running


async def test_on_a_shared_loop_each_token_arrives_before_the_next_step_starts(llama, monkeypatch):
    forward = Shard.forward
    steps = []

    def counted(shard, step):
        steps.append(step)
        return forward(shard, step)

    async with running(llama) as engine:
        monkeypatch.setattr(Shard, "forward", counted)
        started = [len(steps) async for _ in engine.generate(prompt(9), greedy(12))]
    assert started == list(range(1, 13))
