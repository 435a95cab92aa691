"""Brings a replica's engine to its fleet's `Plan`.

One replica reads an adapter, and the fleet actor keeps its content. So a replica that starts later
gets the same tensors, whatever has become of their files.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from hocket.api.errors import blaming
from hocket.engine import Engine
from hocket.models.adapters.adapter import Adapter
from hocket.runtime.errors import EngineError
from hocket.serve.fleet_member import UnreachableError
from hocket.serve.plan import Lora, Plan

FleetCall = Callable[..., Awaitable[Any]]  # given the name of a method of `Fleet`


class PlanFollower:
    def __init__(self, engine: Engine, fleet: FleetCall, modules: Mapping[str, str]) -> None:
        """`modules` are the `lora_modules`, which only a fleet's first replica reads."""
        self._engine = engine
        self._fleet = fleet
        self._modules = modules
        self._plan: Plan | None = None  # the last that it has followed
        self._adapters: dict[str, Adapter] = {}  # by digest, for a fleet actor that is restarted
        self._one_at_a_time = asyncio.Lock()

    @property
    def roots(self) -> dict[str, str | None]:
        return self._plan.roots if self._plan else {}

    async def offer(self) -> None:
        """Before joining. A fleet takes its first plan, or one that it has lost, from a replica."""
        theirs: Plan | None = await self._fleet("plan")
        if self._plan is None and theirs is None:
            await self._fleet("offer", await self._read_modules(), self._adapters)
        elif self._plan and (theirs is None or theirs.number < self._plan.number):
            await self._fleet("offer", self._plan, self._adapters)

    async def follow(self) -> bool:
        """False if its engine has given up. It is about to be replaced, and refuses nothing."""
        try:
            self._engine.check()
        except EngineError:
            await self._engine.close()  # It must not come back with an older plan.
            return False
        await self._follow()
        return True

    async def _follow(self) -> None:
        async with self._one_at_a_time:
            plan: Plan = await self._fleet("plan")
            await self._follow_loras(plan)
            await self._follow_sleep(plan)
            self._plan = plan
            self._adapters = {digest: self._adapters[digest] for digest in plan.digests}

    async def require(self) -> None:
        """Closed, a replica that cannot follow fails its health check and is replaced."""
        try:
            await self._follow()
        except UnreachableError:
            raise  # It follows again when it has joined the next fleet actor.
        except Exception:
            await self._engine.close()
            raise

    async def _read_modules(self) -> Plan:
        loras = {}
        for name, source in self._modules.items():
            with blaming({"source": f"lora_modules: {name!r}"}):
                adapter = await self._engine.read_lora(source)
            self._adapters[adapter.digest] = adapter
            loras[name] = Lora(adapter.digest, os.fspath(source))
        return Plan(loras=loras)

    async def _follow_loras(self, plan: Plan) -> None:
        loaded = dict(self._engine.loras)
        for name in loaded.keys() - plan.loras.keys():
            await self._engine.unload_lora(name)
        for name, lora in plan.loras.items():
            if lora.digest not in self._adapters:
                self._adapters[lora.digest] = await self._fleet("adapter", lora.digest)
            if loaded.get(name) != lora.digest:
                await self._engine.load_lora(name, self._adapters[lora.digest])

    async def _follow_sleep(self, plan: Plan) -> None:
        engine = self._engine
        before = self._plan or Plan()
        drops = plan.dropped and not before.dropped
        if drops or (plan.level and not before.level):
            await engine.sleep(2 if drops else 1, plan.mode)
        if (drops or before.level) and not plan.level:
            await engine.wake_up()
        if engine.missing_weights and not plan.dropped:
            raise EngineError("it lacks some of the weights that the other replicas have")
