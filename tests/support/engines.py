"""Engines for tests."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from hocket import Engine, EngineConfig, Result, SamplingParams


@asynccontextmanager
async def running(model, **settings):
    """On the way out, no KV may be held and no request remembered."""
    defaults = {"executor": "local", "device": "cpu", "dtype": "float32", "max_num_seqs": 16}
    async with Engine(EngineConfig(model=model, **defaults | settings)) as engine:
        yield engine
        await assert_idle(engine)


async def assert_idle(engine):
    running = engine._lifecycle.running
    assert is_idle(await engine.stats())
    assert len(running.streams) == len(running.supervisor.router) == 0


def cases(values, *, quick):
    """Parameters of a test, which are exhaustive but for those in `quick`."""
    assert all(value in values for value in quick)
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            marks=[] if value in quick else [pytest.mark.exhaustive],
        )
        for value in values
    ]


def greedy(max_tokens, **params):
    return SamplingParams(max_tokens=max_tokens, **{"temperature": 0, "ignore_eos": True} | params)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, 258), k=length)


whole = Result.collect


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.05)


async def stats_when(source, condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition(stats := await source.stats()):
            await asyncio.sleep(0.02)
    return stats


def is_idle(stats):
    return (stats.running, stats.waiting, stats.kv_tokens_held) == (0, 0, 0)


def managed_replica(engine, role):
    """The busiest, since the router may have left another one idle."""
    replicas = [p for p in engine._lifecycle.running.supervisor.managed.values() if p.role == role]
    return max(
        replicas, key=lambda managed: len(managed.endpoint.requests) if managed.endpoint else 0
    )


def runners(engine, role="both"):
    return [shard.actor._runner for shard in managed_replica(engine, role).replica.placement.shards]


def kill(engine, role="both", rank=0):
    managed_replica(engine, role).replica.placement.shards[rank].actor._channel.close()


async def across_a_kill(engine, stream, rank=0):
    """The whole reply, though a shard dies after its first chunk."""
    first = await anext(stream)
    kill(engine, rank=rank)
    result = Result.of([first, *[chunk async for chunk in stream]])
    assert (await engine.stats()).migrations > 0
    return result
