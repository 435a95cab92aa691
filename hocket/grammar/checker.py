"""Checks grammars in processes of their own, where a bad one can stall and crash nothing else."""

import asyncio
import hashlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from hocket.grammar import trial
from hocket.processes import Processes
from hocket.runtime.errors import InvalidRequestError

# Seconds of CPU, and how many grammars get them at once. A slow one soon leaves the first lane.
_LANES = {0.25: 4, 5.0: 1}
_REMEMBERED = 1024


class Checker:
    """Its processes start when they are first needed."""

    def __init__(self) -> None:
        self._lanes = {s: ThreadPoolExecutor(n, "hocket-grammar") for s, n in _LANES.items()}
        self._processes = Processes([sys.executable, "-P", trial.__file__])
        self._verdicts: dict[bytes, str] = {}

    async def check(self, field: str, grammar: str) -> None:
        """A caller that leaves takes its grammar out of the queue."""
        key = hashlib.blake2b(grammar.encode()).digest()
        error = self._verdicts.get(key)
        for seconds, lane in self._lanes.items():
            if error is None:
                error = await asyncio.wrap_future(lane.submit(self._try, key, grammar, seconds))
        if error is None:
            raise InvalidRequestError(f"{field}: is too large or too deep to be compiled")
        if error:
            # The rest points into our own grammar, which the caller has never seen.
            reason = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", error, flags=re.DOTALL)
            reason = "no text can match it" if reason.startswith("NoExtension") else reason
            reason = reason.replace("anyOf is empty", "no value fits any of its alternatives")
            raise InvalidRequestError(f"{field}: {reason.removesuffix('<non-verbose/>').strip()}")

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown(wait=False)
        self._processes.close()

    def _try(self, key: bytes, grammar: str, seconds: float) -> str | None:
        """The error, which is empty if there is none; or None if the process did not survive."""
        if (known := self._verdicts.get(key)) is not None:
            return known
        answer = self._processes.ask(json.dumps([grammar, seconds]).encode())
        if answer is None:
            return None
        if len(self._verdicts) >= _REMEMBERED:
            self._verdicts.clear()
        error = str(json.loads(answer))[:1000]
        self._verdicts[key] = error
        return error
