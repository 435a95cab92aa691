"""A small or urgent request on an engine whose slots are all taken."""

import asyncio

import pytest

from tests.support.engines import greedy, prompt, running, stats_when, whole
from tests.support.reference import assert_greedy


@pytest.mark.parametrize(("choices", "requests", "priority"), [(8, 1, 0), (1, 8, -1)])
async def test_it_ends_before_any_other_sequence_and_changes_no_token(
    llama, choices, requests, priority
):
    ended = []

    async def count_ends(stream):
        tokens = {}
        async for chunk in stream:
            tokens.setdefault(chunk.index, []).extend(chunk.token_ids)
            if chunk.finish_reason:
                ended.append(tokens[chunk.index])

    async with running(llama, max_num_seqs=4) as engine, asyncio.TaskGroup() as group:
        alone = await whole(engine.generate(prompt(20), greedy(120)))
        for _ in range(requests):
            group.create_task(count_ends(engine.generate(prompt(20), greedy(120, n=choices))))
        await stats_when(engine, lambda stats: stats.running == 4)
        params = greedy(2, logprobs=2, priority=priority)
        small = await whole(engine.generate(prompt(7), params))
        assert not ended
        assert (await engine.stats()).preemptions == 1
    assert_greedy(llama, small)
    assert ended == [alone.token_ids] * 8
