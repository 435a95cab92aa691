"""Plans steps and commits their results. A step may be planned before the last is committed."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count, islice

import msgspec

from hocket.models.spec import PAGE_SIZE
from hocket.runtime.messages import (
    Admission,
    Arrived,
    Counters,
    Move,
    Output,
    Request,
    Reserved,
    Scoring,
    Step,
    StepResult,
    Transfer,
)
from hocket.runtime.scheduling.pages import PagePool
from hocket.runtime.scheduling.sequence import Sequence
from hocket.runtime.scheduling.split import SplitPolicy
from hocket.runtime.settings import pages_for


@dataclass(frozen=True, kw_only=True)
class Limits:
    """No request may be longer than `pages` hold, so the oldest one can always finish."""

    pages: int
    slots: int
    step_tokens: int
    steps_in_flight: int = 2
    split: SplitPolicy = field(default_factory=SplitPolicy)
    prefix_caching: bool = True
    prefill_only: bool = False  # after one token, a sequence waits for its KV to be moved


@dataclass(slots=True)
class _Flight:
    """A step, and the sequences that the parts of its result belong to."""

    step: Step
    rows: int = 0
    starts: list[int] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)
    tokenless: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = PagePool(limits.pages)
        self._free_slots = list(reversed(range(limits.slots)))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._draining: list[Sequence] = []  # ended or preempted, but used by a step in flight
        self._parked: dict[int, Sequence] = {}  # holding pages that are yet to be sent, or filled
        self._transfers: dict[int, Sequence] = {}
        self._transfer_numbers = count()
        self.reserved: list[Reserved] = []  # for the caller to pass on, and clear
        self._flights: deque[_Flight] = deque()
        self._committed = -1
        self._counters = Counters(kv_tokens_total=limits.pages * PAGE_SIZE)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = Sequence(request, self._limits.prefill_only)
        if request.generated and not request.incoming:  # A stream that was cut goes first.
            self._waiting.move_to_end(request.id, last=False)

    def end(self, request_id: int) -> None:
        """Forget a request, finished or not. Nothing more is output for it."""
        if sequence := self._waiting.pop(request_id, None):
            sequence.ended = True
        elif sequence := self._running.pop(request_id, None) or self._parked.pop(request_id, None):
            sequence.ended = True
            self._retire(sequence)

    def move(self, move: Move) -> Transfer:
        """Until `moved`, the transfer holds the pages, whatever happens to their request."""
        sequence = self._parked[move.id]
        number, sequence.moving = next(self._transfer_numbers), True
        self._transfers[number] = sequence
        pages = sequence.lease.pages[move.first_page : pages_for(len(sequence.tokens) - 1)]
        if not sequence.incoming:
            self.end(move.id)
        return Transfer(number, move.link, pages)

    def moved(self, number: int, whole: bool) -> Arrived | None:
        sequence = self._transfers.pop(number)
        sequence.moving = False
        if sequence.ended:
            self._drain()
            return None
        if whole:
            sequence.computed = len(sequence.tokens) - 1
        self.forgo(sequence.request.id)
        return Arrived(sequence.request.id, whole)

    def forgo(self, request_id: int) -> None:
        """Stop waiting for KV: the sequence computes whatever it lacks."""
        if sequence := self._waiting.get(request_id) or self._parked.get(request_id):
            sequence.incoming = False

    @property
    def settling(self) -> bool:
        """Nothing is left to do, but steps or transfers in flight still hold pages."""
        in_flight = bool(self._flights or self._transfers)
        return in_flight and not (self._running or self._waiting or self._parked)

    @property
    def stepping(self) -> bool:
        return bool(self._flights)

    def counters(self) -> Counters:
        return msgspec.structs.replace(
            self._counters,
            running=len(self._running) + len(self._parked),
            waiting=len(self._waiting),
            kv_tokens_held=(self._pool.size - self._pool.available) * PAGE_SIZE,
        )

    def plan(self) -> Step | None:
        """The next step, or None if there is none before another request or commit."""
        if len(self._flights) == self._limits.steps_in_flight:
            return None
        flight = _Flight(Step(self._counters.steps))
        budget, starved = self._limits.step_tokens, False
        for sequence in list(self._running.values()):
            if sequence.request.id not in self._running:
                break  # It was just preempted, like all that are younger.
            if not self._advance(sequence, flight):
                starved = True
        # Those whose KV has come go before any that are still in line.
        arrived = (
            []
            if self._limits.prefill_only
            else [s for s in self._parked.values() if not s.incoming]
        )
        for sequence in arrived:
            if flight.rows < budget:
                self._start(self._parked.pop(sequence.request.id), flight)
        while not starved and flight.rows < budget and (admitted := self._admit()):
            if admitted.incoming:
                self._parked[admitted.request.id] = admitted
                self.reserved.append(Reserved(admitted.request.id, len(admitted.lease.nodes)))
            else:
                self._start(admitted, flight)
        if not flight.rows:
            return None
        flight.step.split = self._limits.split.cut(flight.starts, flight.step.counts)
        self._counters.split_steps += flight.step.split > 0
        self._counters.steps += 1
        self._flights.append(flight)
        return flight.step

    def commit(self, result: StepResult) -> list[Output]:
        """Take the result of the oldest step in flight."""
        flight = self._flights.popleft()
        assert flight.step.number == result.number
        self._committed = result.number
        scored, sums = iter(result.scored), iter(result.sums)
        for sequence, scoring in zip(flight.scored, flight.step.scorings, strict=True):
            assert sequence.prefilled is not None
            if scoring.top is None:
                sequence.prefilled.sums.append(next(sums))
            else:
                sequence.prefilled.logprobs += islice(scored, scoring.count)
        outputs = [sequence.commit(None) for sequence in flight.tokenless if not sequence.ended]
        outputs += [
            sequence.commit(token, result.logprobs.get(row))
            for row, (sequence, token) in enumerate(zip(flight.sampled, result.tokens, strict=True))
            if not sequence.ended
        ]
        for output in outputs:
            if output.finish_reason:
                self.end(output.id)
            elif self._limits.prefill_only:
                self._parked[output.id] = self._running.pop(output.id)
        self._drain()
        return outputs

    def _drain(self) -> None:
        draining, self._draining = self._draining, []
        for sequence in draining:
            self._retire(sequence)

    def _advance(self, sequence: Sequence, flight: _Flight) -> bool:
        """Add what the budget allows of a sequence's tokens. False if it lacks a page for them."""
        step, start, slot = flight.step, sequence.computed, sequence.slot
        assert slot is not None
        end = min(sequence.known, sequence.goal, start + self._limits.step_tokens - flight.rows)
        if end == start:
            return True
        while end > len(sequence.lease.pages) * PAGE_SIZE:
            if not self._make_room(sequence):
                return False
            self._pool.extend(sequence.lease)
            step.pages.append((slot, len(sequence.lease.pages) - 1, sequence.lease.pages[-1]))
        if sequence.unscored and sequence.unscored.start < end:
            self._score(sequence, end, flight)
        if end == sequence.limit:
            flight.tokenless.append(sequence)
        elif end == sequence.known:
            sequence.known += 1
            step.sampled.append(len(step.slots))
            step.longest = max(step.longest, end)
            flight.sampled.append(sequence)
        step.slots.append(slot)
        step.counts.append(end - start)
        flight.starts.append(start)
        flight.rows += end - start
        sequence.computed, sequence.last_step = end, step.number
        if end >= (len(sequence.lease.nodes) + 1) * PAGE_SIZE:
            self._publish(sequence)
        return True

    def _score(self, sequence: Sequence, end: int, flight: _Flight) -> None:
        first, top, slot = sequence.unscored.start, sequence.request.prompt_logprobs, sequence.slot
        assert slot is not None
        rows = min(end, sequence.unscored.stop) - first
        row = flight.rows + first - sequence.computed
        flight.step.scorings.append(Scoring(row, rows, slot, first + 1, top))
        flight.scored.append(sequence)
        sequence.unscored = sequence.unscored[rows:]

    def _admit(self) -> Sequence | None:
        """Take the first in line if all its tokens fit, so that no prefill stalls half way."""
        sequence = next(iter(self._waiting.values()), None)
        if sequence is None or sequence.slot is not None or not self._free_slots:
            return None
        # KV in transit also fills a buffer outside the pool, so there is little of it at a time.
        in_transit = (len(s.tokens) for s in self._parked.values() if s.incoming)
        if sequence.incoming and sum(in_transit) >= self._limits.step_tokens:
            return None
        request, tokens = sequence.request, sequence.tokens
        # Rows that must give a result cannot come from the cache.
        reuse = sequence.unscored.start if sequence.unscored else len(tokens) - 1
        lease = self._pool.lease(request.cache_salt, tokens, reuse, pages_for(len(tokens)))
        if lease is None:
            return None
        sequence.lease, sequence.computed = lease, len(lease.nodes) * PAGE_SIZE
        if sequence.prefilled and sequence.last_step < 0:
            sequence.prefilled.cached_tokens = sequence.computed
        sequence.slot = self._free_slots.pop()
        return self._waiting.pop(request.id)

    def _start(self, sequence: Sequence, flight: _Flight) -> None:
        request, slot, step = sequence.request, sequence.slot, flight.step
        assert slot is not None
        self._running[request.id] = sequence
        known = sequence.tokens[:], sequence.computed, sequence.prompt_len
        step.admissions.append(Admission(slot, *known, request.sampling))
        step.pages += [(slot, index, page) for index, page in enumerate(sequence.lease.pages)]
        self._advance(sequence, flight)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt younger sequences until a page is available, unless some are on their way."""
        while not self._pool.available and not self._draining:
            victim = next(reversed(self._running.values()))
            if victim is sequence:
                break
            self._waiting[victim.request.id] = self._running.pop(victim.request.id)
            self._waiting.move_to_end(victim.request.id, last=False)
            self._counters.preemptions += 1
            self._retire(victim)
        return self._pool.available > 0

    def _publish(self, sequence: Sequence) -> None:
        """Pages can be shared once planned: rows run in the order of planning, layer by layer."""
        if self._limits.prefix_caching:
            length = min(sequence.computed, len(sequence.tokens))
            self._pool.publish(sequence.lease, sequence.tokens, length)

    def _retire(self, sequence: Sequence) -> None:
        """The one way in which pages and slots come back: after their last step or transfer."""
        if sequence.last_step > self._committed or sequence.moving:
            self._draining.append(sequence)
            return
        assert sequence.slot is not None
        self._publish(sequence)
        self._pool.release(sequence.lease)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
