"""Who goes first, and who gives way: by priority, and then max-min fairly among requests.

A request's sequences are a group. Its share is the slots that it would hold after its next
quantum, or all that it can use if those are fewer. The smallest share goes first. So equal
requests of up to a quantum are served in order, and a prompt's choices run together, sharing pages.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Container
from itertools import count

from hocket.runtime.scheduling.sequence import GroupKey, Sequence

_LARGEST_QUANTUM = 16
_LEAST_QUANTA = 8  # into which the slots are divided
_QUANTA_OF_CHOICES = 4  # of one prompt, after which a group with an equal share has a turn
_MOST_PASSES = 32  # of a group that holds no slot, before it has a turn
_MUCH_LARGER = 4  # times another's width: a group of up to a quantum gives way only then
_EARLIEST = -1  # in virtual time

# Priority, share, virtual time, order of arrival.
_Place = tuple[int, int, int, int, "_Group"]


class _Group:
    __slots__ = (
        "admissions",
        "arrival",
        "held",
        "overdue",
        "passes",
        "place",
        "priority",
        "virtual_time",
        "waiting",
        "width",
    )

    def __init__(self, priority: int, virtual_time: int, arrival: int) -> None:
        self.priority = priority
        self.virtual_time = virtual_time  # It advances by the prompt tokens that were admitted.
        self.arrival = arrival
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.held = 0  # slots
        self.width = 0  # the most sequences that it has had at once
        self.admissions = 0
        self.passes = 0
        self.overdue = 0  # admissions that it is owed for those
        self.place: _Place | None = None  # in the queue, while any sequence waits


class FairShare:
    def __init__(self, slots: int) -> None:
        self._quantum = max(1, min(slots // _LEAST_QUANTA, _LARGEST_QUANTUM))
        self._groups: dict[GroupKey, _Group] = {}
        self._queue: list[_Place] = []  # sorted
        self._arrivals = count()
        self._virtual_time = 0
        self._held_by_priority: dict[int, int] = {}
        self._holding_several: set[_Group] = set()
        # By priority, longest first: waiting groups that hold nothing, and that smaller ones pass.
        self._unserved: dict[int, OrderedDict[_Group, None]] = {}

    # What the table reports

    def add(self, sequence: Sequence) -> None:
        """It waits for the first time."""
        group = self._groups.get(sequence.group)
        if group is None:
            group = _Group(sequence.request.priority, self._virtual_time, next(self._arrivals))
            self._groups[sequence.group] = group
        self._enqueue(group, sequence)
        group.width = max(group.width, group.held + len(group.waiting))
        self._update(group, sequence)

    def admit(self, sequence: Sequence) -> None:
        """It leaves the queue for a slot."""
        group = self._groups[sequence.group]
        del group.waiting[sequence]
        self._hold(group, 1)
        group.passes = 0
        if group.overdue:
            group.overdue -= 1
        group.admissions += 1
        if group.width > self._quantum or group.admissions > 2 * group.width:
            self._charge(group, sequence)
        self._update(group, sequence)
        if group.priority in self._unserved:
            self._count_pass(group)

    def requeue(self, sequence: Sequence) -> None:
        """It gives up its slot, and waits again."""
        group = self._groups[sequence.group]
        self._hold(group, -1)
        self._enqueue(group, sequence)
        self._update(group, sequence)

    def remove(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        if sequence in group.waiting:
            del group.waiting[sequence]
        else:
            self._hold(group, -1)
        self._update(group, sequence)

    # Who goes first

    def next_waiting(self, most: int, skipped: Container[Sequence] = ()) -> list[Sequence]:
        """The head of the queue, as far as its order cannot change by admitting these."""
        found: list[Sequence] = []
        for _, _, _, _, group in self._queue:
            stop = min(most, len(found) + self._claimed_share(group) - group.held)
            for sequence in group.waiting:
                if len(found) == stop:
                    return found
                if sequence not in skipped:
                    found.append(sequence)
            if len(found) == most:
                break
        return found

    def ranked(self, running: Collection[Sequence]) -> list[Sequence]:
        """Best first. `running` is in the order of starting, which decides among equals.

        The oldest of the best priority is always first, and so can always finish.
        """
        if len(self._held_by_priority) == 1 and not self._holding_several:
            return list(running)
        ranks = {
            sequence: (group.priority, self._share(group, index) if index else 1)
            for sequence, group, index in self._indexed(running)
        }
        return sorted(running, key=ranks.__getitem__)

    def overtakes(self, waiting: Sequence, tokens: int, prefill: Sequence) -> bool:
        """Whether one with `tokens` to compute need not wait for the end of a prefill.

        Its request or its prompt must be half the size. For equals, taking turns would only delay
        the first token of each.
        """
        group = self._groups[waiting.group]
        other = self._groups[prefill.group]
        if group.priority != other.priority:
            return group.priority < other.priority
        if group is other:
            return False
        return 2 * group.width <= other.width or 2 * tokens <= prefill.uncomputed

    # Who gives way

    def has_claim(self, sequence: Sequence) -> bool:
        """Whether any slot is held at a worse priority, or beyond this one's share."""
        group = self._groups[sequence.group]
        if max(self._held_by_priority, default=group.priority) > group.priority:
            return True
        share = self._claimed_share(group)
        return any(
            other.held > share and self._yields(other, group) for other in self._holding_several
        )

    def victims(
        self, waiting: Sequence, running: Collection[Sequence], among_equals: bool
    ) -> list[Sequence]:
        """Those that give way to it, best first. A group of its priority keeps its share."""
        group = self._groups[waiting.group]
        share = self._claimed_share(group)
        found = {
            sequence
            for sequence, other, index in self._indexed(running)
            if other.priority > group.priority
            or (among_equals and index >= share and self._yields(other, group))
        }
        return [sequence for sequence in self.ranked(running) if sequence in found]

    def has_quantum(self, sequence: Sequence) -> bool:
        return self._groups[sequence.group].held >= self._quantum

    def is_large(self, sequence: Sequence) -> bool:
        """Whether its group has more than a quantum of sequences, and holds a slot already."""
        group = self._groups[sequence.group]
        return group.width > self._quantum and group.held > 0

    def _share(self, group: _Group, held: int) -> int:
        return min(group.width, (held // self._quantum + 1) * self._quantum)

    def _claimed_share(self, group: _Group) -> int:
        """Of a group with none waiting, what it holds."""
        if not group.waiting:
            return group.held
        return 1 if self._goes_first(group) else self._share(group, group.held)

    def _goes_first(self, group: _Group) -> bool:
        if group.held:
            return False
        return group.overdue > 0 or next(iter(group.waiting)).interrupted

    def _yields(self, holder: _Group, claimant: _Group) -> bool:
        """Parting a few choices would cost more than it gives to a request of almost their size."""
        if holder.priority != claimant.priority or holder is claimant:
            return False
        return holder.width > self._quantum or holder.width >= _MUCH_LARGER * claimant.width

    def _indexed(self, running: Collection[Sequence]) -> list[tuple[Sequence, _Group, int]]:
        """Each with its group, and the number of that group's sequences before it."""
        seen: dict[_Group, int] = {}
        indexed = []
        for sequence in running:
            group = self._groups[sequence.group]
            index = seen.get(group, 0)
            seen[group] = index + 1
            indexed.append((sequence, group, index))
        return indexed

    # Bookkeeping

    def _enqueue(self, group: _Group, sequence: Sequence) -> None:
        """One that has run before, here or on another replica, goes before the newcomers."""
        group.waiting[sequence] = None
        if sequence.interrupted:
            group.waiting.move_to_end(sequence, last=False)

    def _hold(self, group: _Group, change: int) -> None:
        group.held += change
        if group.held > 1:
            self._holding_several.add(group)
        else:
            self._holding_several.discard(group)
        if held := self._held_by_priority.pop(group.priority, 0) + change:
            self._held_by_priority[group.priority] = held

    def _charge(self, group: _Group, admitted: Sequence) -> None:
        """Large groups with equal shares take turns by prompt tokens, a prompt at a time."""
        self._virtual_time = max(self._virtual_time, group.virtual_time)
        following = next(iter(group.waiting), None)
        prompt_ends = following is None or following.request.prompt != admitted.request.prompt
        if prompt_ends or group.admissions % (_QUANTA_OF_CHOICES * self._quantum) == 0:
            group.virtual_time += admitted.prompt_len

    def _count_pass(self, admitted: _Group) -> None:
        longest = next(iter(self._unserved[admitted.priority]))
        if admitted.width < longest.width or admitted.arrival > longest.arrival:
            longest.passes += 1
            if longest.passes == _MOST_PASSES:
                longest.overdue = self._share(longest, 0)
                self._place(longest)

    def _update(self, group: _Group, changed: Sequence) -> None:
        if group.place or group.waiting:
            self._place(group)
        if group.width > 1:
            self._note_if_unserved(group)
        if not group.held and not group.waiting:
            del self._groups[changed.group]

    def _place(self, group: _Group) -> None:
        if group.place:
            del self._queue[bisect_left(self._queue, group.place)]
            group.place = None
        if not group.waiting:
            return
        if self._goes_first(group):
            group.place = group.priority, 1, _EARLIEST, group.arrival, group
        elif group.overdue:  # It may be unable to preempt, so it must not hold up single sequences.
            group.place = group.priority, 2, _EARLIEST, group.arrival, group
        else:
            share = self._share(group, group.held)
            group.place = group.priority, share, group.virtual_time, group.arrival, group
        insort(self._queue, group.place)

    def _note_if_unserved(self, group: _Group) -> None:
        if group.waiting and not group.held:
            self._unserved.setdefault(group.priority, OrderedDict())[group] = None
        elif unserved := self._unserved.get(group.priority):
            unserved.pop(group, None)
            if not unserved:
                del self._unserved[group.priority]
