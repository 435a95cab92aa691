"""A CPU's graph. The first step of its size records it, so that the start need not wait for all."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from torch import Tensor

from hocket.models.kernels.cpu.recording import Pool, Recording
from hocket.runtime.devices.scopes import run_now


class CpuGraph:
    _result: Tensor

    def __init__(self, work: Callable[[], Awaitable[Tensor]], pool: Pool, patience: float) -> None:
        self._work = work
        self._pool = pool
        self._patience = patience
        self._recording: Recording | None = None

    async def __call__(self) -> Tensor:
        if self._recording is None:
            recording = Recording(self._pool)
            with recording.running():
                self._result = run_now(self._work())
            self._recording = recording
            return self._result
        if not self._recording.replayable:
            return await self._work()
        due = time.monotonic() + self._patience
        for call in self._recording.calls:
            call()
            if time.monotonic() > due:
                await asyncio.sleep(0)
                due = time.monotonic() + self._patience
        return self._result
