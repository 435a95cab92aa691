import asyncio
from types import SimpleNamespace

import pytest

from hocket.engine import streams as module
from hocket.engine.jobs import Job
from hocket.runtime.messages import Output, Prefilled


@pytest.mark.parametrize(
    ("hold", "expected"), [(0, [[0], [1], [2], [3], [4]]), (600, [[0], [1], [2, 3, 4]])]
)
async def test_tokens_that_come_too_fast_share_a_chunk_but_a_first_or_last_never_waits(
    monkeypatch, hold, expected
):
    streams, chunks, reading = await one_stream(monkeypatch, hold)
    for token in range(5):
        await deliver(streams, token, "length" if token == 4 else None)
    await reading
    assert chunks == expected


async def test_a_held_token_leaves_even_if_no_other_follows(monkeypatch):
    streams, chunks, reading = await one_stream(monkeypatch, 0.01)
    for token in range(3):
        await deliver(streams, token)
    await asyncio.sleep(0.05)
    await asyncio.sleep(0)
    assert chunks == [[0], [1], [2]]
    await deliver(streams, 3, "length")
    await reading


async def one_stream(monkeypatch, hold):
    monkeypatch.setattr(module, "_CHUNKS_A_SECOND", 1e-6)
    monkeypatch.setattr(module, "_LONGEST_HOLD", hold)
    sent = asyncio.Event()
    history = SimpleNamespace(current=SimpleNamespace(number=0))
    streams = module.Streams(lambda _: sent.set(), None, history)
    chunks = []

    async def read():
        async for chunk in streams.run([Job([1], max_tokens=5)]):
            chunks.append(chunk.token_ids)

    reading = asyncio.create_task(read())
    await sent.wait()
    return streams, chunks, reading


async def deliver(streams, token, reason=None):
    """The reader then gets its turn."""
    prefilled = None if token else Prefilled(0, [], [])
    streams.deliver([Output(0, token, None, reason, prefilled)])
    await asyncio.sleep(0)
