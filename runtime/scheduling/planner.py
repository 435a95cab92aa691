"""Fills one step: running sequences first, then the queue, under one budget of tokens."""

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.hits import Hit
from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.messages import Reserved
from hocket.runtime.scheduling.encodings import Encodings
from hocket.runtime.scheduling.handoff import Handoffs
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.planned_step import PlannedStep
from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.speculation import Speculator
from hocket.runtime.scheduling.table import SequenceTable


class Planner:
    def __init__(
        self,
        limits: Limits,
        table: SequenceTable,
        cache: CacheManager,
        handoffs: Handoffs,
        speculator: Speculator | None,
    ) -> None:
        self._limits = limits
        self._budget = limits.step_tokens
        self._table = table
        self._cache = cache
        self._handoffs = handoffs
        self._speculator = speculator
        self._encodings = Encodings(limits.image_rows)
        self._running = table.having(Status.RUNNING)
        self._waiting = table.having(Status.WAITING)
        self._received = table.having(Status.RECEIVED)
        self.preemptions = 0

    def fill(self, planned: PlannedStep) -> list[Reserved]:
        """Returns the hand-offs for which blocks were reserved meanwhile."""
        all_fit = self._advance_running(planned)
        for sequence in list(self._received):
            if planned.room > 0:
                self._start(sequence, planned)
        return self._admit_waiting(planned) if all_fit and self._waiting else []

    def _advance_running(self, planned: PlannedStep) -> bool:
        """False if any lacks a page."""
        sequences = self._whose_turn()
        drafts = {}
        if self._speculator and (decoding := [each for each in sequences if each.decoding]):
            drafts = self._speculator.choose(decoding, self._budget - len(sequences))
        all_fit = True
        running = Status.RUNNING
        for sequence in sequences:
            if sequence.status is not running:
                break  # It was just preempted, like all that rank below it.
            if not self._advance(sequence, planned, drafts.get(sequence, 0)):
                all_fit = False
        return all_fit

    def _whose_turn(self) -> list[Sequence]:
        """The running sequences that may take part in the next step, by rank.

        A pipeline's first stage needs a sequence's last token, so decoding sequences take turns
        in as many groups as there are stages.
        """
        running = self._table.policy.ranked(self._running)
        if self._limits.stages == 1:
            return running
        ready = [sequence for sequence in running if sequence.known == len(sequence.tokens)]
        decoding = [sequence for sequence in ready if sequence.decoding]
        share = -(-len(running) // self._limits.stages)
        later = set(decoding[share:])
        return [sequence for sequence in ready if sequence not in later]

    def _admit_waiting(self, planned: PlannedStep) -> list[Reserved]:
        """In the queue's order, up to the first that does not fit."""
        table = self._table
        reserved = []
        for sequence in table.policy.next_waiting(len(table.free_slots)):
            if planned.room <= 0 or sequence.slot is not None:
                break  # With a slot, it was preempted and is still draining.
            if not sequence.incoming:
                if not self._admit(sequence, planned):
                    break
            elif report := self._handoffs.reserve(sequence):
                reserved.append(report)
            else:
                break
        return reserved

    def _admit(self, sequence: Sequence, planned: PlannedStep) -> bool:
        """Start it, unless one step's wait gives it a longer hit. False if the queue must wait."""
        hit = self._find_hit(sequence, planned.step.number)
        if hit.grows_next_step:  # Others may pass it, if there is room for more than scraps.
            return planned.room >= PAGE_SIZE
        start = hit.position
        if sequence.spans and self._encodings.end_of_run(sequence, start, planned) == start:
            return False
        if not self._table.allocate(sequence, hit):
            return False
        if sequence.prefilled and sequence.last_step < 0:
            sequence.prefilled.cached_tokens = sequence.computed
        if copy := self._cache.restore(sequence.lease, hit):
            planned.add_restore(copy)
        self._start(sequence, planned)
        return True

    def _find_hit(self, sequence: Sequence, step: int) -> Hit:
        """It ends before an uncut span or after it, so that a first run needs only one page."""
        reusable = sequence.reusable
        while True:
            hit = self._cache.find_hit(sequence.scope, sequence.tokens, reusable, step)
            span = sequence.uncut_at(hit.position) if hit.position else None
            if span is None:
                return hit
            reusable = max(span.start - 1, 0)

    def _start(self, sequence: Sequence, planned: PlannedStep) -> None:
        self._table.set_status(sequence, Status.RUNNING)
        planned.admit(sequence)
        self._advance(sequence, planned)

    def _advance(self, sequence: Sequence, planned: PlannedStep, drafts: int = 0) -> bool:
        """Add what budget and pages allow of a sequence's tokens. False if it lacks any page."""
        cache = self._cache
        lease = sequence.lease
        start = sequence.computed
        has_spans = sequence.spans and start < sequence.prompt_len
        end = start + planned.room
        if has_spans:
            end = self._encodings.end_of_run(sequence, start, planned)
        if end > sequence.known:  # This runs for every token, and `min` takes several times longer.
            end = sequence.known
        if end > sequence.max_computed:
            end = sequence.max_computed
        if end <= start:
            return True
        if end > lease.capacity and end > cache.reach(lease):
            span = sequence.uncut_at(start)
            if not self._make_room(sequence, span.stop - 1 if span else start):
                return False
            end = min(end, cache.reach(lease))
            if span := sequence.uncut_at(end):
                end = span.start
        # Only in a prefill does the host know the position exactly, as a snapshot needs.
        may_snapshot = cache.takes_snapshots and start < len(sequence.tokens) - 1
        if may_snapshot:
            end = cache.end_of_chunk(lease, start, end, len(sequence.tokens))
        if self._limits.stages > 1:
            planned.send_new_tokens(sequence)
        if has_spans:
            self._encodings.add(sequence, end, planned)
        planned.add_run(sequence, end)
        if end > lease.capacity:
            self._grow(sequence, planned)
        if drafts:
            self._draft(sequence, planned, drafts)
        if end >= (len(lease.path) + 1) * PAGE_SIZE:
            self._table.publish(sequence)
        if may_snapshot and end % PAGE_SIZE == 0:
            copy = cache.snapshot(lease, end, planned.step.number)
            if copy:
                planned.add_snapshot(copy)
        return True

    def _draft(self, sequence: Sequence, planned: PlannedStep, wanted: int) -> None:
        """Drafts take only pages and rows that are spare, so they preempt nobody."""
        assert self._limits.drafts is not None
        end = min(sequence.computed + wanted, sequence.max_computed)
        if end > sequence.lease.capacity:
            end = min(end, self._cache.reach(sequence.lease))
        count = min(end - sequence.computed, planned.room)
        lag = sequence.draft_lag if self._limits.drafts.has_model else 0
        draft_model_rows = min(lag, self._budget - planned.draft_model_rows)
        if count <= 0:
            return
        if draft_model_rows == lag:
            planned.add_drafts(sequence, count, draft_model_rows)
            if sequence.computed > sequence.lease.capacity:
                self._grow(sequence, planned)
        elif draft_model_rows:
            planned.add_drafts(sequence, 0, draft_model_rows)

    def _grow(self, sequence: Sequence, planned: PlannedStep) -> None:
        assert sequence.slot is not None
        planned.step.pages += self._cache.grow(sequence.lease, sequence.computed, sequence.slot)

    def _make_room(self, sequence: Sequence, position: int) -> bool:
        """Preempt until it has pages up to `position`, unless steps in flight will return some."""
        while lacking := self._cache.lacking(sequence.lease, position):
            if self._table.draining or all(map(self._window_will_slide, lacking)):
                return False
            victim = self._table.policy.victim(self._running)
            if victim is sequence or victim.computed == victim.max_computed:
                return False  # In the second case, the victim's last step is in flight.
            self._table.set_status(victim, Status.WAITING)
            self.preemptions += 1
        return True

    def _window_will_slide(self, group: int) -> bool:
        return any(
            self._cache.would_slide(sequence.lease, group, sequence.computed)
            for sequence in self._running
        )
