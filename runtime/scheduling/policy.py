"""Who goes first, and who gives way. The rest of the scheduler has no opinion on either."""

from collections import OrderedDict
from collections.abc import Collection
from itertools import islice

from hocket.runtime.scheduling.sequence import Sequence


class FirstComeFirstServed:
    """The queue's order, and the running sequences' rank, which is their order of starting."""

    def __init__(self) -> None:
        self._queue: OrderedDict[Sequence, None] = OrderedDict()

    def enqueue(self, sequence: Sequence) -> None:
        """One that has run before, here or on another replica, goes before the newcomers."""
        self._queue[sequence] = None
        if sequence.interrupted:
            self._queue.move_to_end(sequence, last=False)

    def dequeue(self, sequence: Sequence) -> None:
        del self._queue[sequence]

    def next_waiting(self, count: int) -> list[Sequence]:
        return list(islice(self._queue, count))

    def ranked(self, running: Collection[Sequence]) -> list[Sequence]:
        """Best first. `running` is in the order of starting."""
        return list(running)

    def victim(self, running: Collection[Sequence]) -> Sequence:
        """The last in rank, so the first can always finish, and no victim is in the step yet."""
        return self.ranked(running)[-1]
