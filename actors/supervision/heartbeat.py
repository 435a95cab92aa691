"""Tells the scheduler that a shard's device is getting through its work.

A long kernel holds the shard's event loop, and so does a GPU's full queue. So this runs on a thread
and has a channel of its own. It is silent while nothing is finished, however busy the process is.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hocket.actors.channel import Channel, frame
from hocket.runtime.messages import Busy

_BEATS = 10  # in one `stuck_timeout`
_LONGEST_PAUSE = 1.0  # seconds; a GPU's marks pile up until they are looked at


@contextmanager
def beating(
    channel: Channel[Any], advanced: Callable[[], bool], stuck_timeout: float
) -> Iterator[None]:
    """Meanwhile, `Busy` is sent whenever `advanced` says so. The channel is closed afterwards."""
    interval = min(stuck_timeout / _BEATS, _LONGEST_PAUSE)
    stopped = threading.Event()
    connection = channel.duplicate_socket()

    def beat() -> None:
        with connection, suppress(OSError):  # The steps' channel reports a lost scheduler.
            while not stopped.wait(interval):
                if advanced():
                    connection.sendall(frame(Busy()))

    # A daemon, so that a program which never closes its engine can still exit.
    threading.Thread(target=beat, name="hocket-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        channel.close()
