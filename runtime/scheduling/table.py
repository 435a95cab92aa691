"""Every sequence by its status, and the one path by which slots and blocks come and go."""

from collections import Counter
from collections.abc import Collection

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.hits import Hit
from hocket.runtime.cache.manager import CacheManager, Lease
from hocket.runtime.scheduling.policy import FairShare
from hocket.runtime.scheduling.sequence import TRANSITIONS, Sequence, Status


class SequenceTable:
    def __init__(self, cache: CacheManager, slots: int) -> None:
        self._cache = cache
        self.policy = FairShare(slots)
        self.by_id: dict[int, Sequence] = {}  # all that are not finished
        self._by_status: dict[Status, dict[Sequence, None]] = {status: {} for status in Status}
        self.adapters: Counter[int] = Counter()  # of those: how many have each
        self.free_slots = list(reversed(range(slots)))
        # Finished or preempted, but a step or a transfer in flight still uses their blocks.
        self.draining: list[Sequence] = []
        self._committed_step = -1

    def having(self, status: Status) -> Collection[Sequence]:
        """A live view, in the order in which they got that status."""
        return self._by_status[status].keys()

    def holders(self) -> list[Sequence]:
        """All that hold blocks, some of them twice."""
        live = [sequence for sequence in self.by_id.values() if sequence.slot is not None]
        return live + self.draining

    def set_status(self, sequence: Sequence, status: Status) -> None:
        before = sequence.status
        assert status in TRANSITIONS[before], f"{before} cannot become {status}"
        sequence.status = status
        if before is Status.NEW:
            self.by_id[sequence.request.id] = sequence
            self._count_adapter(sequence.adapter, 1)
        else:
            del self._by_status[before][sequence]
        if status is Status.FINISHED:
            del self.by_id[sequence.request.id]
            self._count_adapter(sequence.adapter, -1)
        else:
            self._by_status[status][sequence] = None

        if before is Status.NEW or before is Status.COMPILING:
            if status is Status.WAITING:
                self.policy.add(sequence)
        elif status is Status.FINISHED:
            self.policy.remove(sequence)
            if before is not Status.WAITING:  # If that still has a slot, it is draining already.
                self._release(sequence)
        elif status is Status.WAITING:
            sequence.interrupted = True
            self._release(sequence)
            self.policy.requeue(sequence)
        elif before is Status.WAITING:
            self.policy.admit(sequence)

    def allocate(self, sequence: Sequence, hit: Hit) -> bool:
        """Give a waiting sequence a free slot, and blocks. False if there are too few of those."""
        lease = self._cache.lease(sequence.scope, hit, len(sequence.tokens))
        if lease is None:
            return False
        sequence.lease = lease
        sequence.slot = self.free_slots.pop()
        sequence.computed = len(hit.path) * PAGE_SIZE
        return True

    def publish(self, sequence: Sequence) -> None:
        """Pages can be shared once planned: rows run in the order of planning, layer by layer."""
        length = min(sequence.computed, len(sequence.tokens))
        self._cache.publish(sequence.lease, sequence.tokens, length)

    def step_committed(self, number: int) -> None:
        self._committed_step = number
        self.drain()

    def drain(self) -> None:
        draining = self.draining
        self.draining = []
        for sequence in draining:
            self._release(sequence)

    def _count_adapter(self, adapter: int, change: int) -> None:
        if adapter:
            self.adapters[adapter] += change
            if not self.adapters[adapter]:
                del self.adapters[adapter]

    def _release(self, sequence: Sequence) -> None:
        if sequence.last_step > self._committed_step or sequence.in_transfer:
            self.draining.append(sequence)
            return
        assert sequence.slot is not None
        self.publish(sequence)
        self._cache.release(sequence.lease)
        self.free_slots.append(sequence.slot)
        sequence.lease = Lease()
        sequence.slot = None
