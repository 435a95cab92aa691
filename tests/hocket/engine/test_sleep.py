import asyncio
import errno
import logging
import random
import shutil
import tempfile
import time

import pytest

from hocket import Engine, EngineConfig, EngineError, InvalidRequestError, OverloadedError, Result
from hocket.actors.supervision import watchdog
from hocket.engine import sleep
from hocket.runtime.devices import cpu_memory
from hocket.runtime.devices.memory import DeviceMemory
from hocket.runtime.execution.runner import Runner
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.engines import (
    greedy,
    kill,
    managed_replica,
    prompt,
    running,
    stats_when,
    until,
    whole,
)


async def ask(engine, max_tokens=6):
    return await whole(engine.generate(prompt(40), greedy(max_tokens, logprobs=0)))


async def waiting(engine):
    """A request that has reached the engine, and is held there."""
    before = (await engine.stats()).waiting
    task = asyncio.create_task(ask(engine))
    await stats_when(engine, lambda stats: stats.waiting > before)
    return task


def halves(model):
    named = list(reference.model(model).named_parameters())
    return dict(named[::2]), dict(named[1::2])


def released(engine):
    """For each shard, whether its weights and its caches are."""
    replicas = engine._lifecycle.running.supervisor.replicas
    memories = [shard.actor._device.memory for each in replicas for shard in each.placement.shards]
    return [(memory._weights.released, memory.caches.released) for memory in memories]


def fails_once(monkeypatch, move, error, call=0):
    real = getattr(DeviceMemory, move)
    calls = iter(range(100))

    def failing(*args):
        real(*args)
        if next(calls) == call:
            raise error

    monkeypatch.setattr(DeviceMemory, move, failing)


async def test_a_request_waits_and_then_finds_the_same_weights_and_no_old_kv(llama, device):
    async with running(llama, device=device) as engine:
        await engine.wake_up()
        await ask(engine)
        before = await ask(engine)
        assert before.usage.cached_tokens == 32
        await asyncio.gather(engine.sleep(), engine.sleep())
        assert released(engine) == [(True, True)]
        assert (engine.sleeping, (await engine.stats()).sleeping, engine.ready) == (1, 1, False)
        engine.check()
        request = await waiting(engine)
        await asyncio.gather(engine.wake_up(), engine.wake_up())
        assert (engine.sleeping, engine.ready) == (0, True)
        after = await request
        assert after.usage.cached_tokens == 0
        assert after.token_ids == before.token_ids
        reference.assert_greedy(llama, after)
        assert (await ask(engine)).usage.cached_tokens == 32


async def test_a_wake_gives_the_updated_weights_in_either_order_at_either_level(
    llama, retrained, device
):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    models = [llama, retrained]
    async with running(llama, device=device, **sizes) as engine:
        for level in 1, 2:
            for wakes_first in False, True:
                for named in False, True:
                    models.reverse()
                    source = reference.model(models[0]).named_parameters() if named else models[0]
                    await engine.sleep(level)
                    if wakes_first:
                        await engine.wake_up()
                        assert engine.sleeping == (2 if level == 2 else 0)
                    version = await engine.update_weights(source)
                    assert set(released(engine)) == {(not wakes_first, not wakes_first)}
                    await engine.wake_up()
                    result = await ask(engine)
                    assert result.weights_version == version
                    reference.assert_greedy(models[0], result)
        assert (await engine.stats()).replica_restarts == 0


async def test_half_an_update_does_not_serve_and_the_engine_says_what_is_missing(
    llama, retrained, caplog, monkeypatch
):
    monkeypatch.setattr(sleep, "_REMINDER_SECONDS", 0)
    caplog.set_level(logging.WARNING)
    first, second = halves(retrained)
    async with running(llama) as engine:
        await engine.update_weights(second)  # It comes too early to count.
        await engine.sleep(1)
        await engine.sleep(2)
        request = await waiting(engine)
        await engine.update_weights(first)
        await engine.wake_up()
        assert set(engine.missing_weights) == second.keys()
        assert engine.missing_weights[0] in caplog.text
        with pytest.raises(InvalidRequestError):
            await engine.update_weights(second | {"nothing": first["model.embed_tokens.weight"]})

        # A replacement has the whole history, which is stale in part.
        kill(engine)
        await stats_when(engine, lambda stats: stats.replica_restarts)
        await engine.sleep(1)
        caplog.clear()
        await engine.wake_up()
        await until(lambda: caplog.text.count("sleep(2) dropped") == 2)
        assert (engine.sleeping, engine.ready, request.done()) == (2, False, False)
        await engine.update_weights(second)
        assert (engine.sleeping, engine.missing_weights) == (0, [])
        reference.assert_greedy(retrained, await request)


async def test_open_requests_finish_go_on_or_end_by_the_mode(llama):
    async with running(llama) as engine:
        for mode, reason in ("wait", "length"), ("keep", "length"), ("abort", "abort"):
            stream = engine.generate(prompt(40), greedy(100, logprobs=0))
            chunks = [await anext(stream)]
            await engine.sleep(mode=mode)
            made = (await engine.stats()).completion_tokens
            await engine.wake_up()
            result = Result.of(chunks + [chunk async for chunk in stream])
            assert result.finish_reason == reason
            assert ((await engine.stats()).completion_tokens > made) == (mode == "keep")
            reference.assert_greedy(llama, result)


async def test_waiting_requests_fill_the_queue_and_end_with_the_engine(llama):
    settings = {"executor": "local", "device": "cpu", "dtype": "float32", "max_num_seqs": 1}
    async with Engine(EngineConfig(model=llama, max_waiting_seqs=1, **settings)) as engine:
        for level in 0, 3, True, "1", None:
            with pytest.raises(InvalidRequestError, match="level: must be 1 or 2"):
                await engine.sleep(level)
        with pytest.raises(InvalidRequestError, match="mode: "):
            await engine.sleep(1, "now")
        await engine.sleep()
        requests = [await waiting(engine), await waiting(engine)]
        with pytest.raises(OverloadedError):
            await ask(engine)
    for call in *requests, engine.wake_up(), engine.sleep():
        with pytest.raises(EngineError, match="closed"):
            await call


async def test_a_cancelled_call_is_not_begun_or_is_finished(llama):
    async with running(llama) as engine:
        async with engine._lifecycle.running.streams.pinned():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.sleep(), 0.01)
        assert engine.sleeping == 0
        await ask(engine)
        lock = engine._lifecycle.running.supervisor.weights_lock
        for call, level in (engine.sleep, 1), (engine.wake_up, 0):
            task = asyncio.create_task(call())
            while not lock.locked():
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert (engine.sleeping, released(engine)) == (level, [(level, level)])
        reference.assert_greedy(llama, await ask(engine))


async def test_a_lack_of_room_on_one_replica_changes_nothing(llama, tmp_path, monkeypatch):
    async with running(llama, replicas=2) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
            with pytest.raises(EngineError, match=r"could not sleep.*No space left.*TMPDIR"):
                await engine.sleep()
        fails_once(monkeypatch, "save", OSError(errno.ENOSPC, "full"), call=1)
        with pytest.raises(EngineError, match="could not sleep"):
            await engine.sleep()
        assert (engine.sleeping, released(engine)) == (0, [(False, False)] * 2)
        await ask(engine)

        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        await engine.sleep()
        assert not list(tmp_path.iterdir())  # So a killed shard leaves nothing.
        free = iter([1 << 40, 5, 1 << 40, 1 << 40])
        monkeypatch.setattr(cpu_memory, "available_memory", lambda: next(free))
        with pytest.raises(EngineError, match=r"could not wake.*bytes are needed.*only 5 are free"):
            await engine.wake_up()
        assert (engine.sleeping, released(engine)) == (1, [(True, True)] * 2)
        await engine.wake_up()
        for result in await asyncio.gather(*(ask(engine) for _ in range(8))):
            reference.assert_greedy(llama, result)
        assert (await engine.stats()).replica_restarts == 0


async def test_a_checkpoint_that_has_gone_before_the_wake_can_be_replaced(
    llama, retrained, tmp_path
):
    async with running(llama) as engine:
        await engine.sleep()
        await engine.update_weights(edited(retrained, tmp_path / "step"))
        shutil.rmtree(tmp_path / "step")
        with pytest.raises(EngineError, match="sleeps on: the update cannot be written"):
            await engine.wake_up()
        assert (engine.sleeping, released(engine)) == (1, [(True, True)])
        await engine.update_weights(retrained)
        await engine.wake_up()
        reference.assert_greedy(retrained, await ask(engine))


async def test_a_replacement_waits_for_the_wake_unless_an_update_needs_it(
    llama, retrained, monkeypatch
):
    async with running(llama) as engine:
        managed = managed_replica(engine, "both")
        await engine.sleep()
        kill(engine)
        await until(lambda: managed.replica is None)
        await asyncio.sleep(0.1)
        assert (managed.failed_starts, managed.replica) == (0, None)  # No start has begun.
        await engine.wake_up()
        reference.assert_greedy(llama, await ask(engine))

        await engine.sleep(2)
        kill(engine)
        await until(lambda: managed.replica is None)
        await engine.update_weights(reference.model(retrained).named_parameters())
        await engine.add_replica()
        assert released(engine) == [(True, True)] * 2
        fails_once(monkeypatch, "restore", OSError(errno.EIO, "bad sector"))
        await engine.wake_up()
        await stats_when(engine, lambda stats: stats.replica_restarts == 3)
        for result in await asyncio.gather(*(ask(engine) for _ in range(8))):
            reference.assert_greedy(retrained, result)


async def test_a_second_sleep_keeps_the_update_and_counts_kept_requests(llama, retrained):
    async with running(llama) as engine:
        stream = engine.generate(prompt(40), greedy(100))
        await anext(stream)
        await engine.sleep(2, "keep")
        assert (await engine.stats()).waiting == 1
        await engine.update_weights(retrained)
        await engine.sleep(2)
        await engine.wake_up()
        assert (engine.sleeping, engine.missing_weights) == (0, [])
        assert [chunk async for chunk in stream][-1].weights_version == 1
        reference.assert_greedy(retrained, await ask(engine))


async def test_no_update_is_written_to_a_replica_that_failed_as_it_fell_asleep(
    llama, retrained, monkeypatch
):
    """Its memory may be released, where a write is a fault on a GPU."""
    were_released = []
    write = Runner.write_weights

    def noting(runner, update):
        were_released.append(runner._device.memory._weights.released)
        write(runner, update)

    monkeypatch.setattr(Runner, "write_weights", noting)
    monkeypatch.setattr(watchdog, "_ECHO_SECONDS", 0.5)
    tensors = dict(reference.model(retrained).named_parameters())
    async with running(llama) as engine:
        fails_once(monkeypatch, "release", RuntimeError("the driver"))
        await engine.sleep()
        await engine.update_weights(tensors)
        await engine.wake_up()
        reference.assert_greedy(retrained, await ask(engine))
    assert were_released and not any(were_released)


async def test_an_update_gets_a_replica_though_the_last_live_one_is_removed(llama):
    async with running(llama, replicas=2) as engine:
        dead, live = engine._lifecycle.running.supervisor.managed.values()
        await engine.sleep()
        dead.replica.placement.shards[0].actor._channel.close()
        await until(lambda: dead.replica is None)
        async with engine._sleeper.updating():
            await asyncio.sleep(0)
            await engine.remove_replica(live.id)
            await until(lambda: dead.replica, 10)
        await engine.wake_up()
        reference.assert_greedy(llama, await ask(engine))


@pytest.mark.exhaustive
async def test_the_watchdog_leaves_a_slow_save_and_a_long_sleep_alone(llama, monkeypatch):
    save = DeviceMemory.save
    monkeypatch.setattr(DeviceMemory, "save", lambda *args: time.sleep(2) or save(*args))
    async with running(llama, stuck_timeout=1) as engine:
        await engine.sleep()
        await asyncio.sleep(2)
        await engine.wake_up()
        reference.assert_greedy(llama, await ask(engine))
        assert (await engine.stats()).replica_restarts == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
async def test_random_calls_side_by_side_never_serve_other_weights_than_they_name(
    llama, retrained, seed
):
    draw = random.Random(seed)
    models = {0: llama}
    requests = []
    levels = set()
    async with running(llama, replicas=2) as engine:

        async def update():
            model = draw.choice([llama, retrained])
            source = draw.choice([model, dict(reference.model(model).named_parameters())])
            models[await engine.update_weights(source, draw.choice(["wait", "abort"]))] = model

        async def fall_asleep():
            await engine.sleep(draw.choice([1, 2]), draw.choice(["wait", "keep", "abort"]))
            levels.add(engine.sleeping)

        calls = []
        for _ in range(40):
            requests.append(asyncio.create_task(ask(engine, 12)))
            calls.append(asyncio.create_task(draw.choice([update, fall_asleep, engine.wake_up])()))
            if draw.random() < 0.5:
                await asyncio.gather(*calls)
            replicas = engine._lifecycle.running.supervisor.replicas
            if draw.random() < 0.1 and len(replicas) == 2 and all(call.done() for call in calls):
                draw.choice(replicas).placement.shards[0].actor._channel.close()
        await asyncio.gather(*calls, update())
        await engine.wake_up()
        results = await asyncio.gather(*requests)
    whole_ones = [each for each in results if each.token_ids and not each.choices[0].later_versions]
    assert levels == {1, 2}
    assert len(whole_ones) > 10
    for result in whole_ones:
        reference.assert_greedy(models[result.weights_version], result)


@pytest.mark.parametrize(
    ("asleep", "settings"),
    [
        (False, {}),
        (True, {}),
        pytest.param(False, {"kv_cache_dtype": "fp8"}, marks=pytest.mark.exhaustive),
        pytest.param(False, {"quantization": "int8"}, marks=pytest.mark.exhaustive),
        pytest.param(False, {"quantization": "fp8"}, marks=pytest.mark.exhaustive),
    ],
)
async def test_a_checkpoint_may_go_once_tensors_have_replaced_all_of_it(
    llama, tmp_path, asleep, settings
):
    rotated = shutil.copytree(llama, tmp_path / "rotated")
    first, second = halves(llama)
    async with running(llama, **settings) as engine:
        expected = await ask(engine)
        if asleep:
            await engine.sleep()
        await engine.update_weights(rotated)
        await engine.update_weights(first)
        assert engine.weights.base
        await engine.update_weights(second)
        shutil.rmtree(rotated)
        await engine.wake_up()
        kill(engine)
        assert (await ask(engine)).logprobs == expected.logprobs
        await engine.sleep(2)
        await engine.wake_up()
        await engine.update_weights(first)
        assert engine.sleeping == 2


@pytest.mark.exhaustive
async def test_a_checkpoint_stays_needed_for_the_column_scales_of_int4(llama):
    async with running(llama, quantization="int4") as engine:
        for half in halves(llama):
            await engine.update_weights(half)
        assert engine.weights.base
