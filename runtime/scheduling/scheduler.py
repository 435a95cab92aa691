"""Takes an attention rank's requests, fills its steps and commits them. It has no clock or I/O.

A step may be planned before the last is committed.
"""

from collections import deque
from itertools import count

import msgspec

from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.manager import CacheManager
from hocket.runtime.messages import (
    NOT_FINITE,
    REJECTED,
    Arrived,
    Compile,
    Compiled,
    Counters,
    Discard,
    Move,
    Output,
    Refusal,
    Request,
    Reserved,
    Step,
    StepResult,
    Transfer,
)
from hocket.runtime.scheduling.handoff import Handoffs
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.planned_step import PlannedStep
from hocket.runtime.scheduling.planner import Planner
from hocket.runtime.scheduling.sequence import Sequence, Status
from hocket.runtime.scheduling.speculation import Speculator
from hocket.runtime.scheduling.table import SequenceTable


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cache = CacheManager(
            limits.groups, limits.pools.blocks, limits.prefix_caching, limits.sparse_replies
        )
        self._table = SequenceTable(self._cache, limits.pools.sequences)
        self._handoffs = Handoffs(self._table, self._cache, limits.step_tokens)
        self._speculator = Speculator(limits.drafts) if limits.drafts else None
        self._planner = Planner(limits, self._table, self._cache, self._handoffs, self._speculator)
        self._in_flight: deque[PlannedStep] = deque()
        self._tainted: dict[Sequence, None] = {}  # they took another's bad KV from the cache
        self._grammars: dict[int, int] = {}  # the request that each is for
        self._grammar_numbers = count()
        self._counters = Counters(kv_tokens_total=limits.pools.pages * PAGE_SIZE)
        # For the caller to pass on to the engine and to the shards, and then to clear.
        self.reports: list[Reserved | Refusal] = []
        self.orders: list[Compile | Discard] = []
        self.started: list[int] = []

    # Requests

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self._limits.prefill_only)
        if request.grammar is None:
            self._table.set_status(sequence, Status.WAITING)
            return
        sequence.grammar = next(self._grammar_numbers)
        self._grammars[sequence.grammar] = request.id
        self._table.set_status(sequence, Status.COMPILING)
        self.orders.append(Compile(sequence.grammar, request.grammar))

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._table.by_id

    def compiled(self, answer: Compiled) -> None:
        request_id = self._grammars.get(answer.number)
        if request_id is None:
            return
        sequence = self._table.by_id[request_id]
        if answer.error:
            self._finish(sequence, Refusal(request_id, answer.error, invalid=True))
        else:
            self._table.set_status(sequence, Status.WAITING)

    def end(self, request_id: int) -> None:
        """Forget a request, finished or not. Nothing more is output for it."""
        if sequence := self._table.by_id.get(request_id):
            self._finish(sequence)

    def _finish(self, sequence: Sequence, refusal: Refusal | None = None) -> None:
        self._table.set_status(sequence, Status.FINISHED)
        if refusal:
            self.reports.append(refusal)
        if sequence.grammar is not None:
            del self._grammars[sequence.grammar]
            self.orders.append(Discard(sequence.grammar))

    # Hand-offs

    def move(self, move: Move) -> Transfer:
        sequence = self._table.by_id[move.id]
        transfer = self._handoffs.start(sequence, move)
        if sequence.status is Status.PREFILLED:
            self._finish(sequence)
        return transfer

    def moved(self, number: int, whole: bool) -> Arrived | None:
        return self._handoffs.finish(number, whole)

    def cancel_move(self, request_id: int) -> None:
        if sequence := self._table.by_id.get(request_id):
            self._handoffs.cancel(sequence)

    # Status

    @property
    def has_requests(self) -> bool:
        return bool(self._table.by_id)

    @property
    def transferring(self) -> bool:
        return self._handoffs.in_flight

    @property
    def stepping(self) -> bool:
        return bool(self._in_flight)

    def counters(self) -> Counters:
        table = self._table
        waiting = len(table.having(Status.WAITING)) + len(table.having(Status.COMPILING))
        return msgspec.structs.replace(
            self._counters,
            preemptions=self._planner.preemptor.preemptions,
            running=len(table.by_id) - waiting,
            waiting=waiting,
            kv_tokens_held=self._cache.tokens_held,
        )

    # Steps

    @property
    def can_plan(self) -> bool:
        return len(self._in_flight) < self._limits.steps_in_flight

    def fill(self) -> PlannedStep:
        """The next step. Unless it has no rows, `launch` must follow."""
        limits = self._limits
        planned = PlannedStep(self._counters.steps, limits.step_tokens, limits.max_loras)
        self.reports += self._planner.fill(planned)
        return planned

    def launch(self, planned: PlannedStep) -> Step:
        self._counters.steps += 1
        self._counters.encodings += len(planned.step.sources) + len(planned.step.images)
        if planned.step.split:
            self._counters.split_steps += 1
        self._in_flight.append(planned)
        self.started += planned.admitted
        return planned.step

    def commit(self, result: StepResult) -> list[Output]:
        """Take the result of the oldest step in flight."""
        planned = self._in_flight.popleft()
        assert planned.step.number == result.number
        if result.not_finite:
            self._fail(planned.not_finite(result))
        if self._tainted:
            self._restart_tainted()
        if planned.drafted:
            self._observe_drafts(planned, result)
        outputs = planned.commit(result, self._finish)
        if self._limits.prefill_only:
            for output in outputs:
                if not output.finish_reason:
                    self._table.set_status(self._table.by_id[output.id], Status.PREFILLED)
        if self._cache.has_windows:
            self._slide_windows(planned)
        for copy in planned.state_copies:
            self._cache.copied(copy)
        # Last, since a sequence's pages are published as it leaves, but not its rejected drafts.
        self._table.step_committed(result.number)
        return outputs

    def _observe_drafts(self, planned: PlannedStep, result: StepResult) -> None:
        for sequence, places in planned.drafted:
            if self._speculator and sequence.status is not Status.FINISHED:
                tokens = result.tokens[places]
                accepted = len(tokens) - tokens.count(REJECTED)
                self._speculator.observe(sequence, len(tokens), accepted)
                self._counters.draft_tokens += len(tokens)
                self._counters.accepted_tokens += accepted

    def _slide_windows(self, planned: PlannedStep) -> None:
        """Only a commit tells where the next run starts, and that no step reads older pages."""
        runs = zip(planned.sequences, planned.starts, planned.step.counts, strict=True)
        for sequence, start, rows in runs:
            self._cache.slide(sequence.lease, min(start + rows, len(sequence.tokens) - 1))

    # Numbers that are not finite

    def _fail(self, broken: list[tuple[Sequence, int]]) -> None:
        """End sequences whose numbers went bad from a position on, and withdraw those blocks."""
        holders = self._table.holders()
        for sequence, position in broken:
            sequence.computed = min(sequence.computed, position)  # No more is published.
            if withdrawn := self._cache.withdraw(sequence.lease, position):
                for other in holders:
                    if other.lease.took(*withdrawn):
                        self._tainted[other] = None
        for sequence, _ in broken:
            if sequence.status is not Status.FINISHED and sequence not in self._tainted:
                self._finish(sequence, Refusal(sequence.request.id, NOT_FINITE, invalid=False))

    def _restart_tainted(self) -> None:
        """Before any token of theirs is accepted. One that awaits a transfer must first have it."""
        for sequence in reversed(list(self._tainted)):
            if sequence.status in (Status.RESERVED, Status.RECEIVING):
                continue
            del self._tainted[sequence]
            if sequence.status is not Status.FINISHED:
                self._table.set_status(sequence, Status.FINISHED)
                restarted = sequence.restarted(self._limits.prefill_only)
                self._table.set_status(restarted, Status.WAITING)
