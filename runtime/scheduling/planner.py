"""Fills one step under one budget of tokens: decoding sequences, then prefills, then the queue."""

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.hits import Hit
from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.messages import Reserved
from hocket.runtime.scheduling.adapter_turns import AdapterTurns
from hocket.runtime.scheduling.encodings import Encodings
from hocket.runtime.scheduling.handoff import Handoffs
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.planned_step import PlannedStep
from hocket.runtime.scheduling.preemption import Preemptor
from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.speculation import Speculator
from hocket.runtime.scheduling.table import SequenceTable

_ADMISSION_BATCH = 16  # sequences that are admitted before the queue's order is read again
_LOOKAHEAD = 8  # waiting sequences that are considered for overtaking a prefill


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
        self._policy = table.policy
        self._cache = cache
        self._handoffs = handoffs
        self._speculator = speculator
        self._encodings = Encodings(limits.image_rows)
        self._turns = AdapterTurns(table, limits.max_loras)
        self._running = table.having(Status.RUNNING)
        self._waiting = table.having(Status.WAITING)
        self._received = table.having(Status.RECEIVED)
        self._prefills: dict[Sequence, None] = {}  # running, with more than one token to compute
        self._overtaken_in = -2  # the last step in which the queue went before them
        self._reserved: list[Reserved] = []
        self.preemptor = Preemptor(limits, table, cache)

    def fill(self, planned: PlannedStep) -> list[Reserved]:
        """Returns the hand-offs for which blocks were reserved meanwhile."""
        self._reserved = []
        if self._turns.contended:
            planned.adapters = self._turns.choose(planned.step.number)
            self._fill_once(planned)
            if not planned.rows:  # Those whose turn it is cannot go on, so any others may.
                planned.adapters.clear()
        preemptions = None
        # With no step in flight, victims' blocks are free at once, and nothing else would wake it.
        while not planned.rows and preemptions != self.preemptor.preemptions:
            preemptions = self.preemptor.preemptions
            self._fill_once(planned)
        return self._reserved

    def _fill_once(self, planned: PlannedStep) -> None:
        if self._prefills:
            self._forget_ended_prefills()
        held_back = self._room_for_claims()
        planned.room -= held_back
        all_fit = self._advance_decoding(planned)
        planned.room += held_back
        for sequence in list(self._received):
            if planned.room > 0 and planned.has_place_for(sequence.adapter):
                self._start(sequence, planned)
        if self._prefills:
            if self._waiting:
                self._overtake_prefills(planned, all_fit)
            all_fit &= self._advance_prefills(planned)
        if self._waiting:
            self._admit_waiting(planned, all_fit)

    # Running sequences

    def _forget_ended_prefills(self) -> None:
        self._prefills = {
            sequence: None
            for sequence in self._prefills
            if sequence.status is Status.RUNNING and sequence.uncomputed > 1
        }

    def _room_for_claims(self) -> int:
        """What decoding must leave to prompts that have a claim on its slots: up to half."""
        half = self._budget // 2
        if len(self._running) <= half and not self._speculator:
            return 0
        started = [*self._prefills, *self._received]
        wanted = sum(each.uncomputed for each in started if self._policy.has_claim(each))
        for head in self._policy.next_waiting(1):
            if self._policy.has_claim(head):
                wanted += len(head.tokens) if self._table.free_slots else 1
        return min(wanted, half)

    def _advance_decoding(self, planned: PlannedStep) -> bool:
        """False if any lacks a page."""
        sequences = self._whose_turn(planned)
        drafts = {}
        if self._speculator and (decoding := [each for each in sequences if each.decoding]):
            spare = planned.room - len(sequences) - len(self._prefills)
            drafts = self._speculator.choose(decoding, spare)
        all_fit = True
        running = Status.RUNNING
        for sequence in sequences:
            if sequence.status is not running:
                continue  # It was just preempted.
            if not self._advance(sequence, planned, drafts.get(sequence, 0)):
                all_fit = False
        return all_fit

    def _whose_turn(self, planned: PlannedStep) -> list[Sequence]:
        """Those with one token to compute that may take part in the next step.

        A pipeline's first stage needs a sequence's last token, so decoding sequences take turns
        in as many groups as there are stages.
        """
        all_take_part = len(self._running) <= planned.room and self._limits.stages == 1
        running = list(self._running) if all_take_part else self._policy.ranked(self._running)
        for sequence in self._prefills:
            running.remove(sequence)
        if self._turns.contended:
            running = [each for each in running if planned.has_place_for(each.adapter)]
        if self._limits.stages == 1:
            return running
        ready = [sequence for sequence in running if sequence.known == len(sequence.tokens)]
        decoding = [sequence for sequence in ready if sequence.decoding]
        share = -(-len(self._running) // self._limits.stages)
        later = set(decoding[share:])
        return [sequence for sequence in ready if sequence not in later]

    def _advance_prefills(self, planned: PlannedStep) -> bool:
        """Within a priority they take turns at going first. False if any lacks a page."""
        all_fit = True
        for sequence in sorted(self._prefills, key=_turn):
            if sequence.status is Status.RUNNING and sequence.last_step < planned.step.number:
                all_fit &= self._advance(sequence, planned)
        return all_fit

    # The queue

    def _overtake_prefills(self, planned: PlannedStep, all_fit: bool) -> None:
        """Admit those that need not wait for prefills which would fill the step.

        Those of the prefills' own priority do so only in every other step.
        """
        self._forget_ended_prefills()
        prefills = list(self._prefills)
        if not prefills or sum(each.uncomputed for each in prefills) < planned.room:
            return
        number = planned.step.number
        worst_allowed = min(each.request.priority for each in prefills)
        if self._overtaken_in == number - 1:
            worst_allowed -= 1
        while overtakers := [
            sequence
            for sequence in self._policy.next_waiting(_LOOKAHEAD)
            if sequence.request.priority <= worst_allowed
            if self._overtakes(sequence, prefills, number)
        ]:
            waiting = len(self._waiting)
            goes_on = self._admit_each(overtakers, planned, all_fit, skipped=set())
            if len(self._waiting) < waiting:
                self._overtaken_in = number
            if not goes_on or len(self._waiting) == waiting:
                return

    def _overtakes(self, sequence: Sequence, prefills: list[Sequence], step: int) -> bool:
        if sequence.incoming:
            return True  # It takes none of the budget.
        priority = sequence.request.priority
        equals = [each for each in prefills if each.request.priority == priority]
        if self._limits.prefix_caching and any(_follows(sequence, each) for each in equals):
            return False
        tokens = len(sequence.tokens) - self._find_hit(sequence, step).position
        return all(self._policy.overtakes(sequence, tokens, each) for each in prefills)

    def _admit_waiting(self, planned: PlannedStep, all_fit: bool) -> None:
        """In the queue's order, up to the first that does not fit."""
        skipped: set[Sequence] = set()
        free_slots = self._table.free_slots
        while planned.room > 0 and len(skipped) < max(len(free_slots), 1):
            batch = self._policy.next_waiting(min(len(free_slots) + 1, _ADMISSION_BATCH), skipped)
            if not batch or not self._admit_each(batch, planned, all_fit, skipped):
                return

    def _admit_each(
        self, batch: list[Sequence], planned: PlannedStep, all_fit: bool, skipped: set[Sequence]
    ) -> bool:
        """False if one must wait, and those behind it. It then preempts what it has a claim on."""
        number = planned.step.number
        for sequence in batch:
            if planned.room <= 0 or sequence.slot is not None:
                return False  # With a slot, it was preempted and is still draining.
            if self.preemptor.must_leave_room(sequence, number):
                return False
            if all_fit and self._lacks_only_a_place(sequence, planned):
                self._turns.let_newcomers_in(number)
                return False
            if not (all_fit and self._table.free_slots and self._take(sequence, planned)):
                if self._policy.has_claim(sequence):
                    self._claim(sequence, planned)
                return False
            if sequence.status is Status.WAITING:
                skipped.add(sequence)
            else:
                self.preemptor.admitted(sequence, number)
        return True

    def _lacks_only_a_place(self, sequence: Sequence, planned: PlannedStep) -> bool:
        """For its adapter. One that could not start anyway must not take the others' turn."""
        if sequence.incoming or planned.has_place_for(sequence.adapter):
            return False
        if not self._table.free_slots:
            return False
        hit = self._find_hit(sequence, planned.step.number)
        return not self._cache.shortfall(hit, len(sequence.tokens)).exceeds(0)

    def _claim(self, sequence: Sequence, planned: PlannedStep) -> None:
        """Its blocks; and slots for it, and for those behind it that one step could start."""
        number = planned.step.number
        self.preemptor.for_blocks(sequence, self._find_hit(sequence, number), number)
        if self._table.free_slots:
            return
        claimants = [sequence]
        room = planned.room - len(sequence.tokens)
        for other in self._policy.next_waiting(_ADMISSION_BATCH):
            if room > 0 and other is not sequence:
                claimants.append(other)
                room -= len(other.tokens) - self._find_hit(other, number).position
        self.preemptor.for_slots(claimants, number)

    def _take(self, sequence: Sequence, planned: PlannedStep) -> bool:
        if not sequence.incoming:
            return planned.has_place_for(sequence.adapter) and self._admit(sequence, planned)
        report = self._handoffs.reserve(sequence)
        if report:
            self._reserved.append(report)
        return report is not None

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
        if sequence.incoming:
            return self._cache.find_transfer_hit(sequence.scope, sequence.tokens)
        reusable = sequence.reusable
        while True:
            hit = self._cache.find_hit(sequence.scope, sequence.tokens, reusable, step)
            span = sequence.uncut_at(hit.position) if hit.position else None
            if span is None:
                return hit
            reusable = max(span.start - 1, 0)

    # One sequence's run

    def _start(self, sequence: Sequence, planned: PlannedStep) -> None:
        self._table.set_status(sequence, Status.RUNNING)
        planned.admit(sequence)
        self._advance(sequence, planned)
        if sequence.uncomputed > 1:
            self._prefills[sequence] = None

    def _advance(self, sequence: Sequence, planned: PlannedStep, drafts: int = 0) -> bool:
        """Add what budget and pages allow of a sequence's tokens. False if it lacks any page."""
        if sequence.adapter and not planned.has_place_for(sequence.adapter):
            return True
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
            if not self.preemptor.for_growth(sequence, span.stop - 1 if span else start):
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


def _turn(prefill: Sequence) -> tuple[int, int]:
    return prefill.request.priority, prefill.last_step


def _follows(waiting: Sequence, prefill: Sequence) -> bool:
    """Whether it has the page that a prefill computes next, and so is likely to hit by waiting."""
    start = prefill.computed - prefill.computed % PAGE_SIZE
    page = slice(start, start + PAGE_SIZE)
    return waiting.scope.salt == prefill.scope.salt and waiting.tokens[page] == prefill.tokens[page]
