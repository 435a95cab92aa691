"""Engines for tests."""

import asyncio
import random
from contextlib import asynccontextmanager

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
