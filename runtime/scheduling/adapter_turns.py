"""Which adapters a step is for, when the running sequences have more than `max_loras` among them.

The others' sequences sit the step out, and keep their slots and pages. The best priority goes
first, and equals take turns. Admission keeps the queue's order, so no adapter can shut another out.
"""

from collections.abc import Iterable

from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.table import SequenceTable

TURN_STEPS = 16  # Each change of turn copies adapters to the device.
_NEWCOMERS = 16  # waiting sequences whose adapters may go first


class AdapterTurns:
    def __init__(self, table: SequenceTable, places: int) -> None:
        self._table = table
        self._places = places
        self._line: list[int] = []  # those in front have their turn
        self._turn_ends = 0
        self._newcomers_step = -1

    @property
    def contended(self) -> bool:
        return len(self._table.adapters) > self._places

    def choose(self, step: int) -> set[int]:
        """The adapters that have a place in this step. Any other may take one that is left."""
        table = self._table
        priorities = _priorities([*table.having(Status.RUNNING), *table.having(Status.RECEIVED)])
        line = self._line
        if step >= self._turn_ends:
            self._turn_ends = step + TURN_STEPS
            line = line[self._places :] + line[: self._places]
        live = (adapter for adapter in dict.fromkeys([*line, *priorities]) if adapter in priorities)
        line = self._line = sorted(live, key=priorities.__getitem__)
        if step == self._newcomers_step:
            waiting = table.policy.next_waiting(min(len(table.free_slots), _NEWCOMERS))
            newcomers = _priorities(waiting)
            for adapter, priority in newcomers.items():
                priorities[adapter] = min(priority, priorities.get(adapter, priority))
            line = sorted(dict.fromkeys([*newcomers, *line]), key=priorities.__getitem__)
        return set(line[: self._places])

    def let_newcomers_in(self, step: int) -> None:
        """The queue's head lacks only a place for its adapter. It gets one in every other step."""
        if step != self._newcomers_step:
            self._newcomers_step = step + 1


def _priorities(sequences: Iterable[Sequence]) -> dict[int, int]:
    """The best of each adapter's sequences."""
    best: dict[int, int] = {}
    for sequence in sequences:
        if adapter := sequence.adapter:
            priority = sequence.request.priority
            if priority <= best.get(adapter, priority):
                best[adapter] = priority
    return best
