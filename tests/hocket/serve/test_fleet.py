"""The fleet actor's rules, with stand-ins for its replicas."""

import asyncio
from contextlib import asynccontextmanager

from hocket import EngineError
from hocket.actors.tasks import cancel
from hocket.serve.fleet import Fleet, Release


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
