"""Decides whether vLLM is getting on. Its own health check passes as long as its processes exist.

A finished step is progress. vLLM tells nothing from inside a step, which may be long or may compile
a kernel. So use of the CPU counts too, but only for a while, since a hung collective also spins.
"""

from contextlib import suppress

import psutil

LOOKS = 5  # in one `stuck_timeout`
_LONGEST_STEP = {"cpu": 20, "cuda": 4}  # in units of `stuck_timeout`
_BUSY_SHARE = 0.03  # of a core; threads that only poll use less


class VllmWatch:
    def __init__(self, roots: set[psutil.Process], device: str, stuck_timeout: float) -> None:
        """`roots` are the processes that vLLM started."""
        self._roots = roots
        self._most_looks = _LONGEST_STEP[device] * LOOKS
        self.interval = stuck_timeout / LOOKS
        self._steps = 0
        self._looks = 0  # since the last step
        self._seconds = 0.0

    def advanced(self, steps: int, awaited: bool) -> bool:
        """Call once an `interval`, with the finished steps and whether any answer is due."""
        seconds, stopped = self._inspect()
        busy = seconds - self._seconds > _BUSY_SHARE * self.interval
        stepped = steps > self._steps
        self._seconds = seconds
        self._steps = steps
        if stepped or not awaited:
            self._looks = 0
            return stepped or not stopped
        self._looks += 1
        return busy and not stopped and self._looks <= self._most_looks

    def _inspect(self) -> tuple[float, bool]:
        """The CPU time of all its processes, and whether one of them is stopped."""
        seconds = 0.0
        stopped = False
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):  # A compiler has just ended.
                for process in [root, *root.children(recursive=True)]:
                    used = process.cpu_times()
                    seconds += used.user + used.system + used.children_user + used.children_system
                    stopped |= process.status() == psutil.STATUS_STOPPED
        return seconds, stopped
