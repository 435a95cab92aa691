"""Chooses each kill's moment and victim from a seed, and waits until the engine is whole again."""

import asyncio
import random
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

import psutil

from faults.load import Load
from faults.oracle import Fault
from faults.scenarios import ADAPTERS
from faults.watch import Watch, until
from hocket.actors.hosts.host import Placement
from hocket.actors.supervision.supervisor import ManagedReplica
from hocket.actors.tasks import together

_PATIENCE_SECONDS = 180
_POLL_SECONDS = 0.001
_MOST_TOKENS_FIRST = 80  # of a burst
_START_CALLS = "load", "listen"
_JOIN_CALLS = "link", "stage_weights", "write_weights", "load_adapter"

Fits = Callable[[ManagedReplica], bool]
Work = Callable[[], Coroutine[Any, Any, None]]


class Kill(NamedTuple):
    at: float
    moment: str
    role: str
    part: str  # of the replica


class Killer:
    """A kill counts only if its victim's replica was alive, and at work or starting, just then."""

    def __init__(self, watch: Watch, load: Load, seed: str, stops: int) -> None:
        """The first `stops` victims are stopped, and not killed."""
        self._watch = watch
        self._load = load
        self._seed = seed
        self._stops = stops
        self._episodes = 0
        self._draw = random.Random()
        self._doomed: dict[int, Placement] = {}  # by replica, until the engine is whole
        self._outage_began: float | None = None
        self.outages: list[tuple[float, float]] = []  # with no spare replica, or a stopped one
        self.faults = 0
        self.deaths_in_service = 0  # The others were starting.
        self.kills: list[Kill] = []
        self.counts: Counter[str] = Counter()

    async def episode(self, most_kills: int) -> None:
        """One kill, and perhaps another while its replacement starts."""
        self._episodes += 1
        draw = self._draw = random.Random(f"{self._seed} {self._episodes}")
        has_pools = any(managed.role == "prefill" for managed in self._watch.replicas)
        firsts = [self._while_generating] * 3 + [self._in_update] * 2 + [self._in_adapter_load]
        firsts += [self._in_hand_off] * (3 if has_pools else 0)
        seconds = [self._nothing] * 4 + [self._update, self._load_adapter]
        seconds += [self._in_start, self._beside_start] if most_kills > 1 else []
        first = self._while_generating if self._stops else draw.choice(firsts)
        second = self._nothing if self._stops else draw.choice(seconds)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                whole = asyncio.Event()
                await together(self._play(first, second, whole), self._load.trickle(whole))
        except TimeoutError:
            raise Fault(f"no recovery from {first.__name__} and {second.__name__}") from None
        self._doomed.clear()
        if self._outage_began is not None:
            self.outages.append((self._outage_began, time.monotonic()))
            self._outage_began = None

    async def _play(self, first: Work, second: Work, whole: asyncio.Event) -> None:
        await first()
        await second()
        await until(lambda: not self._starting(), 0.02)
        whole.set()

    # The moments

    async def _while_generating(self) -> None:
        chosen = self._draw.choice(self._watch.replicas)
        tokens = 0 if chosen.role == "prefill" else self._draw.randrange(_MOST_TOKENS_FIRST)
        due = self._load.counts["tokens"] + tokens

        def fits(managed: ManagedReplica) -> bool:
            is_due = managed is chosen and self._load.counts["tokens"] >= due
            return is_due and self._watch.has_requests(managed)

        await self._strike("generating", fits)

    async def _in_hand_off(self) -> None:
        await self._strike("hand-off", self._watch.hands_off)

    async def _in_update(self) -> None:
        moment, method = self._draw.choice(
            [("update's check", "stage_weights"), ("update's write", "write_weights")]
        )
        await self._strike(moment, lambda each: self._watch.is_in(each, method), self._update)

    async def _in_adapter_load(self) -> None:
        def fits(managed: ManagedReplica) -> bool:
            return self._watch.is_in(managed, "load_adapter")

        await self._strike("adapter load", fits, self._load_adapter)

    async def _in_start(self) -> None:
        """Of the replacement: as it loads, or as it links and catches up."""
        calls = self._draw.choice([_START_CALLS, _JOIN_CALLS])
        while starting := self._starting():
            for managed in starting:
                if self._is_alive(managed) and self._watch.is_in(managed, *calls):
                    self._kill("own start", managed)
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def _beside_start(self) -> None:
        """Of another replica, while the replacement loads, or links and catches up."""
        calls = self._draw.choice([_START_CALLS, _JOIN_CALLS])

        def is_due() -> bool:
            return any(self._watch.is_in(managed, *calls) for managed in self._starting())

        def fits(managed: ManagedReplica) -> bool:
            is_busy = self._watch.has_requests(managed) or self._watch.is_in(managed, "link")
            return is_busy and bool(self._starting())

        await until(lambda: is_due() or not self._starting())
        await self._try("another's start", fits, self._nothing)

    async def _nothing(self) -> None:
        pass

    async def _update(self) -> None:
        await self._load.update(self._draw.random() < 0.5, self._draw.choice(["wait", "keep"]))

    async def _load_adapter(self) -> None:
        await self._load.load_adapter(self._draw.randrange(ADAPTERS))

    # Aiming

    async def _strike(self, moment: str, fits: Fits, work: Work | None = None) -> None:
        """Again and again, since the moment may be too short to be seen."""
        while not await self._try(moment, fits, work or self._nothing):
            pass

    async def _try(self, moment: str, fits: Fits, work: Work) -> bool:
        """Kills a serving replica if one fits while a burst and the work are under way."""
        running = asyncio.create_task(together(self._load.burst(), work()))
        _, has_killed = await together(_result(running), self._aim(moment, fits, running.done))
        return has_killed

    async def _aim(self, moment: str, fits: Fits, is_over: Callable[[], bool]) -> bool:
        order = self._draw.sample(self._watch.replicas, len(self._watch.replicas))
        # A moment may be long, or come many times in one burst.
        looks = self._draw.choice([1, 1, 2, 3])
        while not is_over():
            victims = [managed for managed in order if self._serves(managed) and fits(managed)]
            looks -= bool(victims)
            if not looks:
                self._kill(moment, victims[0])
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def _kill(self, moment: str, managed: ManagedReplica) -> None:
        self.faults += 1
        self.deaths_in_service += self._serves(managed)
        placement = self._doomed[managed.id] = self._watch.placements[managed.id]
        part = self._draw.choice(["shard", "scheduler"])
        shard = self._draw.choice(placement.locations)
        victim = psutil.Process(shard.pid if part == "shard" else placement.scheduler_pid)
        has_spare = any(
            self._serves(other) and other.role != "prefill" for other in self._watch.replicas
        )
        if (self._stops or not has_spare) and self._outage_began is None:
            self._outage_began = time.monotonic()
        if self._stops:
            victim.send_signal(signal.SIGSTOP)
            self._stops -= 1
            self.counts["stops"] += 1
            return
        victim.send_signal(signal.SIGKILL)
        self.counts["kills"] += 1
        self.counts["kills with a spare"] += has_spare
        self.kills.append(Kill(time.monotonic(), moment, managed.role, part))

    def _is_alive(self, managed: ManagedReplica) -> bool:
        placement = self._watch.placements.get(managed.id)
        return placement is not None and placement is not self._doomed.get(managed.id)

    def _serves(self, managed: ManagedReplica) -> bool:
        return self._is_alive(managed) and managed.sound_replica is not None

    def _starting(self) -> list[ManagedReplica]:
        return [managed for managed in self._watch.replicas if not self._serves(managed)]


async def _result(task: Awaitable[object]) -> None:
    await task
