"""The fleet actor's rules, with stand-ins for its replicas."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from hocket import Engine, EngineConfig, EngineError
from hocket.actors.tasks import cancel
from hocket.serve import fleet_client
from hocket.serve.fleet import Fleet, Release
from hocket.serve.plan import Plan
from hocket.serve.plan_follower import PlanFollower
from tests.support import adapters
from tests.support.engines import running


class Replica:
    def __init__(self, loads=True):
        self.version, self.loads, self.closed = 0, loads, False

    async def follow(self, fleet, name):
        while True:
            number, method, args = await fleet.next_call(name)
            value = {"check": (None, "print"), "version": self.version}.get(method)
            if method == "load":
                await asyncio.sleep(0.02)
                self.version = args[0].version if self.loads else self.version
                value = None if self.loads else EngineError("rewritten")
            self.closed |= method == "require" and self.version < args[0]
            await fleet.answer(number, value)


@asynccontextmanager
async def fleet_of(*replicas):
    fleet = Fleet()
    for index in range(len(replicas)):
        await fleet.join(str(index), None, None)
    tasks = [asyncio.create_task(r.follow(fleet, str(i))) for i, r in enumerate(replicas)]
    yield fleet
    await asyncio.gather(*map(cancel, tasks))


async def test_an_update_whose_caller_leaves_is_finished():
    async with fleet_of(Replica()) as fleet:
        update = asyncio.create_task(fleet.update("a", None))
        await asyncio.sleep(0.01)
        await cancel(update)
        assert (await fleet.join("late", None, None)).source == "a"
        assert await fleet.update("b", None) == 2


async def test_only_a_replica_that_falls_behind_the_others_is_closed():
    alone, behind, ahead = Replica(loads=False), Replica(loads=False), Replica()
    async with fleet_of(alone) as fleet:
        assert isinstance(await fleet.update("a", None), EngineError)
    async with fleet_of(behind, ahead) as fleet:
        assert await fleet.update("a", None) == 1
        assert not await fleet.join_stale("new", None)
        await fleet.leave("1")
        assert await fleet.join_stale("new", None)
    assert [alone.closed, behind.closed, ahead.closed] == [False, True, False]


async def test_the_first_replicas_files_are_version_0():
    fleet = Fleet()
    first = Release(0, "model", "commit", "print")
    assert await fleet.join("first", None, first) is None
    await fleet.leave("first")
    assert await fleet.join("rewritten", None, Release(0, "model", "later", "other")) == first
    assert await fleet.join("copy", None, Release(0, "elsewhere", "commit", "print")) is None
    assert await fleet.first_commit() == "commit"


async def test_a_restarted_fleet_brings_its_replicas_to_the_newest_weights():
    async with fleet_of(fresh := Replica()) as fleet:
        assert await fleet.join("old", None, Release(3, "a", None, "print")) is None
    assert (fresh.version, fresh.closed) == (3, False)


async def test_a_late_replica_that_has_caught_up_is_admitted():
    class TheirRelease(Release):
        """To the actor, whose module Serve has pickled by value, it is another class."""

    async with fleet_of(Replica()) as fleet:
        assert await fleet.update("a", None) == 1
        assert await fleet.join("late", None, TheirRelease(1, "a", None, "print")) is None


async def test_the_first_replicas_tokenizer_is_the_only_one():
    fleet = Fleet()
    assert await fleet.tokenizer_commit() is None
    assert await fleet.accept_tokenizer("commit", "print")
    assert not await fleet.accept_tokenizer("later", "other")
    assert await fleet.accept_tokenizer("commit", "print")
    assert await fleet.tokenizer_commit() == "commit"


def test_a_release_keeps_only_the_uploads_that_still_count():
    release = Release(2, "a", None, "print")
    for names in "ab", "c", "a", "b":
        release = release.with_upload(frozenset(names))
    assert (release.version, release.files_version) == (6, 2)
    assert [upload.version for upload in release.uploads] == [4, 5, 6]


@asynccontextmanager
async def following(fleet, name, engine, modules=None, plans=None):
    """As a Serve replica joins its fleet and answers it."""

    async def call(method, *args):
        return await getattr(fleet, method)(*args)

    async def answer():
        while True:
            if asked := await fleet.next_call(name):
                run = {"follow_plan": plans.follow, "require_plan": plans.require}[asked[1]]
                (outcome,) = await asyncio.gather(run(), return_exceptions=True)
                await fleet.answer(asked[0], outcome)

    plans = plans or PlanFollower(engine, call, modules or {})
    plans._fleet = call
    await plans.offer()
    await fleet.join(name, SimpleNamespace(__ray_ready__=SimpleNamespace(remote=alive)), None)
    await plans.require()
    task = asyncio.create_task(answer())
    yield plans
    await fleet.leave(name)
    await cancel(task)


async def alive():
    pass


async def test_a_later_replica_gets_the_same_adapters_and_sleep_even_from_a_new_fleet(llama):
    first, second = (adapters.make(llama, seed=seed).folder for seed in (0, 1))
    async with running(llama, enable_lora=True) as early, running(llama, enable_lora=True) as late:
        fleet = Fleet()
        async with following(fleet, "early", early, {"poet": first}) as plans:
            bard = await early.read_lora(second)
            assert await fleet.load_lora("bard", bard, second, replaces=False) is None
            assert "loaded already" in str(await fleet.load_lora("poet", bard, None, False))
            misfit = msgspec.structs.replace(bard.changes[0], name="model.nowhere.weight")
            unfit = msgspec.structs.replace(bard, digest="other", changes=(misfit,))
            assert isinstance(await fleet.load_lora("poet", unfit, None, True), ValueError)
            assert await fleet.sleep(1, "wait") is None
        fleet = Fleet()  # It was restarted, and the files of `poet` have changed.
        async with (
            following(fleet, "late", late, {"poet": second}),
            following(fleet, "early", early, plans=plans),
        ):
            assert late.loras == early.loras and len(set(late.loras.values())) == 2
            assert late.sleeping == early.sleeping == 1
            assert await fleet.unload_lora("poet") is None and await fleet.wake_up() is None
            assert list(late.loras) == list(early.loras) == ["bard"]
            assert late.sleeping == early.sleeping == 0


async def test_a_repeated_deep_sleep_drops_no_weights_that_have_come_since(llama):
    fleet = Fleet()
    async with running(llama) as early, running(llama) as late, following(fleet, "early", early):
        await fleet.sleep(2, "wait")
        await early.update_weights(llama)
        await fleet._enforce(replace(await fleet.plan(), dropped=False))  # as an update ends
        await fleet.sleep(2, "wait")
        await fleet.wake_up()
        async with following(fleet, "late", late):
            assert late.sleeping == early.sleeping == 0


@pytest.mark.parametrize("has_plan", [False, True])
async def test_only_a_first_replica_reads_lora_modules_before_it_loads(monkeypatch, has_plan):
    def giving(value):
        return SimpleNamespace(remote=lambda: asyncio.sleep(0, value))

    fleet = SimpleNamespace(
        first_commit=giving(None),
        tokenizer_commit=giving(None),
        plan=giving(Plan() if has_plan else None),
        expect=SimpleNamespace(remote=lambda _: None),
    )
    monkeypatch.setattr(fleet_client, "find_fleet", lambda _: asyncio.sleep(0, fleet))
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(current_actor=None))
    config = EngineConfig("m", enable_lora=True, lora_modules={"poet": "path"})
    pinned = await fleet_client.at_first_commit(config, "fleet")
    assert pinned.lora_modules == (None if has_plan else config.lora_modules)


async def test_a_replica_that_has_ended_holds_back_no_change(llama):
    fleet = Fleet()
    async with (
        running(llama) as sound,
        Engine(sound.config) as ended,
        following(fleet, "ended", ended),
    ):
        await ended.close()
        async with following(fleet, "sound", sound):
            assert await fleet.sleep(1, "wait") is None and sound.sleeping
            assert await fleet.wake_up() is None and not sound.sleeping
        assert isinstance(await fleet.sleep(1, "wait"), EngineError)
        assert not (await fleet.plan()).level
