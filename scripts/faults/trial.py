"""One engine under kills, in rounds. A round enters the ledger once it has been checked."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from faults.killer import Killer
from faults.leftovers import EngineLeftovers, check_ray_is_empty
from faults.load import Load
from faults.oracle import Fault, Oracle
from faults.scenarios import Scenario
from faults.watch import Watch
from hocket import Engine

_ROUND_KILLS = 10
_CHECK_SECONDS = 600
_STATS = {
    "migrations": "migrations",
    "hand-offs": "handoffs",
    "accepted drafts": "accepted_tokens",
    "encodings": "encodings",
}


class Trial:
    def __init__(
        self,
        scenario: Scenario,
        seed: int,
        stops: int,
        stuck_timeout: float,
        most_pause: float,
        record: Callable[..., None],
    ) -> None:
        """`record` is given a round's fields."""
        self._scenario = scenario
        self._most_pause = most_pause
        self._record = record
        self._engine = Engine(scenario.config(stuck_timeout=stuck_timeout))
        self._undisturbed = Engine(scenario.undisturbed_config())
        self._oracle = Oracle(scenario, self._undisturbed)
        self._watch = Watch(self._engine)
        self._load = Load(scenario, self._engine, f"{seed} {scenario}")
        self._killer = Killer(self._watch, self._load, f"{seed} {scenario}", stops)
        self._stats: Counter[str] = Counter()  # at the last round's end

    async def run(self, faults: int) -> None:
        with self._watch.installed():
            async with self._undisturbed, self._engine:
                await self._oracle.load_adapters()
                await self._load.load_adapters()
                await self._load.burst()  # A first request has costs of its own.
                self._load.pauses.clear()
                leftovers = EngineLeftovers(self._engine, self._watch)
                while (left := faults - self._killer.faults) > 0:
                    await self._round(min(left, _ROUND_KILLS), leftovers)
        await check_ray_is_empty()

    async def _round(self, faults: int, leftovers: EngineLeftovers) -> None:
        killer = self._killer
        load = self._load
        began = time.monotonic()
        due = killer.faults + faults
        try:
            while killer.faults < due:
                await killer.episode(due - killer.faults)
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._oracle.check(load.replies, load.weights_of)
                await leftovers.check()
                await self._count_stats()
            self._check_pauses()
        except Exception as error:
            self._write(began, leftovers, repr(error))
            raise Recorded from error
        self._write(began, leftovers, None)

    async def _count_stats(self) -> None:
        stats = await self._engine.stats()
        if not self._killer.deaths_in_service <= stats.replica_restarts <= self._killer.faults:
            raise Fault(f"{stats.replica_restarts} restarts followed {self._killer.faults} kills")
        totals = Counter({name: getattr(stats, field) for name, field in _STATS.items()})
        self._load.counts += totals - self._stats
        self._stats = totals
        unused = [name for name in self._scenario.features if not totals[name]]
        if unused and self._killer.faults >= 2 * _ROUND_KILLS:
            raise Fault(f"the load had no {unused}")

    def _check_pauses(self) -> None:
        start, stop = self._longest_pause(spared=True)
        if stop - start > self._most_pause:
            near = [kill[1:] for kill in self._killer.kills if start - 1 < kill.at < stop]
            raise Fault(f"a stream paused for {stop - start:.2f} s beside a spare, at {near}")

    def _longest_pause(self, spared: bool) -> tuple[float, float]:
        def has_spare(start: float, stop: float) -> bool:
            return not any(start < ended and began < stop for began, ended in self._killer.outages)

        pauses = [pause for pause in self._load.pauses if has_spare(*pause) == spared]
        return max(pauses, key=_seconds, default=(0, 0))

    def _write(self, began: float, leftovers: EngineLeftovers, failure: str | None) -> None:
        killer = self._killer
        load = self._load
        self._record(
            model=self._scenario.model,
            layout=self._scenario.layout,
            seconds=round(time.monotonic() - began, 1),
            counts=dict(killer.counts + load.counts),
            moments=dict(Counter(kill.moment for kill in killer.kills)),
            victims=dict(Counter(kill.part for kill in killer.kills)),
            longest_pause=_seconds(self._longest_pause(spared=True)),
            longest_pause_without_spare=_seconds(self._longest_pause(spared=False)),
            driver_growth=leftovers.grown_bytes,
            failure=failure,
        )
        for recorded in killer.counts, killer.kills, killer.outages:
            recorded.clear()
        for recorded in load.counts, load.replies, load.pauses:
            recorded.clear()


def _seconds(pause: tuple[float, float]) -> float:
    return round(pause[1] - pause[0], 3)


class Recorded(Exception):
    """Its cause is in the ledger."""
