"""Takes slots and blocks from running sequences: for one that grows, or for the queue's head.

A victim's pages stay in the prefix cache until they are needed, so it usually loses less than one.
"""

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.hits import Hit
from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.table import SequenceTable

_PATIENCE_STEPS = 8  # While the queue moves, pages come free without loss about as soon.
_SPARE_SLOT_STEPS = 256  # after a costly preemption
_COUNTED_BLOCKS_A_STEP = 2048  # on average, for a claim that keeps failing
_PREFILL_RESERVE = 1 / 8  # of a prefill replica's slots and pages


class Preemptor:
    def __init__(self, limits: Limits, table: SequenceTable, cache: CacheManager) -> None:
        self._limits = limits
        self._table = table
        self._policy = table.policy
        self._cache = cache
        self._running = table.having(Status.RUNNING)
        # A victim then computes its reply again, or all that it has.
        has_state = any(group.kind == "state" for group in limits.groups)
        self._costly = has_state or not limits.prefix_caching
        drafts = limits.drafts.most if limits.drafts else 0
        self._growth_while_draining = (limits.steps_in_flight + 1) * (1 + drafts)
        self._spare_slot_until = 0
        self._patient_until = 0
        self._claimant: int | None = None  # the last request for which pages were taken
        self._failed_claim: tuple[int, bool] | None = None
        self._retry_step = 0
        self.preemptions = 0
        self.fair_preemptions = 0  # those that were for a waiting sequence

    def for_growth(self, sequence: Sequence, position: int) -> bool:
        """Preempt until it has pages up to `position`, unless steps in flight will return some."""
        while lacking := self._cache.lacking(sequence.lease, position):
            if self._table.draining or all(map(self._window_will_slide, lacking)):
                return False
            victim = self._policy.ranked(self._running)[-1]
            if victim is sequence or victim.ending:
                return False
            self._table.set_status(victim, Status.WAITING)
            self.preemptions += 1
        return True

    def for_slots(self, waiting: list[Sequence], step: int) -> None:
        """Free a slot for each of these in turn, as far as they have a claim."""
        coming = len(self._table.free_slots) + len(self._leaving())
        for sequence in waiting[coming:]:
            # Where work is lost, equals give only a first quantum. The rest comes as they end.
            victims = self._victims(
                sequence, not (self._costly and self._policy.has_quantum(sequence))
            )
            if not victims:
                return
            self._preempt(victims[-1])
            if self._costly:
                self._spare_slot_until = step + _SPARE_SLOT_STEPS

    def for_blocks(self, waiting: Sequence, hit: Hit, step: int) -> None:
        """Free the blocks that it lacks. Nobody is preempted if that could not be enough."""
        among_equals = step >= self._patient_until and not self._policy.has_quantum(waiting)
        claim = waiting.request.id, among_equals
        if claim == self._failed_claim and step < self._retry_step:
            return
        shortfall = self._cache.shortfall(hit, len(waiting.tokens))
        if not shortfall.exceeds(0):
            return
        for sequence in self._leaving():
            shortfall.release(sequence.lease)
        # Running sequences are served first, so what they take meanwhile must be freed too.
        growing = {each for each in self._running if self._grows_soon(each)}
        victims = self._victims(waiting, among_equals)
        chosen = []
        while victims and shortfall.exceeds(len(growing)):
            victim = victims.pop()
            shortfall.release(victim.lease)
            growing.discard(victim)
            chosen.append(victim)
        if chosen and not shortfall.exceeds(0):
            self._claimant = waiting.request.id
            for victim in chosen:
                self._preempt(victim)
        else:
            self._failed_claim = claim
            self._retry_step = step + shortfall.blocks_counted // _COUNTED_BLOCKS_A_STEP

    def admitted(self, sequence: Sequence, step: int) -> None:
        """The queue has moved. That counts only if no preemption had a part in it."""
        if sequence.request.id != self._claimant and not sequence.interrupted:
            self._patient_until = step + _PATIENCE_STEPS

    def must_leave_room(self, waiting: Sequence, step: int) -> bool:
        """Whether a large request must leave what is free to small ones that may yet come.

        On a prefill replica they could not preempt it, since its KV waits to be moved.
        Elsewhere a spare slot saves each of them a costly preemption.
        """
        free_slots = len(self._table.free_slots)
        if not self._limits.prefill_only:
            is_spare = free_slots == 1 and step < self._spare_slot_until
            if not is_spare or self._policy.has_claim(waiting):
                return False
            return self._policy.is_large(waiting)
        if not self._policy.is_large(waiting):
            return False
        reserve = _PREFILL_RESERVE / 2 if self._policy.has_claim(waiting) else _PREFILL_RESERVE
        pools = self._limits.pools
        tokens = self._cache.tokens_held + len(waiting.tokens)
        few_slots = free_slots <= reserve * pools.sequences
        return few_slots or tokens > (1 - reserve) * pools.pages * PAGE_SIZE

    def _victims(self, waiting: Sequence, among_equals: bool) -> list[Sequence]:
        victims = self._policy.victims(waiting, self._running, among_equals)
        return [victim for victim in victims if not victim.ending]

    def _preempt(self, victim: Sequence) -> None:
        self._table.set_status(victim, Status.WAITING)
        self.preemptions += 1
        self.fair_preemptions += 1

    def _leaving(self) -> list[Sequence]:
        """Those whose slots and blocks return with the steps in flight."""
        return self._table.draining + [each for each in self._running if each.ending]

    def _grows_soon(self, sequence: Sequence) -> bool:
        end = min(sequence.computed + self._growth_while_draining, sequence.max_computed)
        return end > sequence.lease.capacity

    def _window_will_slide(self, group: int) -> bool:
        return any(
            self._cache.would_slide(sequence.lease, group, sequence.computed)
            for sequence in self._running
        )
