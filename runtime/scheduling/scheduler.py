"""Plans steps and commits their results. A step may be planned before the last is committed."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count

import msgspec

from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.runtime.cache.groups import FULL, CacheGroup
from hocket.runtime.cache.pages import PagePool
from hocket.runtime.cache.sizes import PoolSizes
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
from hocket.runtime.scheduling.flight import Flight
from hocket.runtime.scheduling.sequence import Sequence
from hocket.runtime.scheduling.speculation import DraftPolicy, Speculator
from hocket.runtime.scheduling.split import SplitPolicy


@dataclass(frozen=True, kw_only=True)
class Limits:
    """No request may be longer than `pools.pages` hold, so the oldest one can always finish."""

    pools: PoolSizes
    groups: tuple[CacheGroup, ...] = (FULL,)
    step_tokens: int
    steps_in_flight: int = 2
    split: SplitPolicy = field(default_factory=SplitPolicy)
    drafts: DraftPolicy | None = None
    stages: int = 1
    prefix_caching: bool = True
    prefill_only: bool = False  # after one token, a sequence waits for its KV to be moved


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = PagePool(limits.pools.pages)
        self._free_slots = list(reversed(range(limits.pools.sequences)))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._draining: list[Sequence] = []  # ended or preempted, but used by a step in flight
        self._parked: dict[int, Sequence] = {}  # holding pages that are yet to be sent, or filled
        self._transfers: dict[int, Sequence] = {}
        self._compiling: dict[int, Sequence] = {}  # out of line until their grammar is ready
        self._tainted: dict[Sequence, None] = {}  # they took another's bad KV from the cache
        self._grammars: dict[int, int] = {}  # the request that each is for
        self._numbers = count()
        # For the caller to pass on to the engine and to the shards, and then to clear.
        self.reports: list[Reserved | Refusal] = []
        self.orders: list[Compile | Discard] = []
        self._speculator = limits.drafts and Speculator(limits.drafts)
        self._flights: deque[Flight] = deque()
        self._committed = -1
        self._counters = Counters(kv_tokens_total=limits.pools.pages * PAGE_SIZE)

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self._limits.prefill_only)
        if request.grammar is None:
            self._enqueue(sequence)
            return
        number = sequence.grammar = next(self._numbers)
        self._compiling[request.id], self._grammars[number] = sequence, request.id
        self.orders.append(Compile(number, request.grammar))

    def compiled(self, answer: Compiled) -> None:
        if (request_id := self._grammars.get(answer.number)) is None:
            return
        if answer.error:
            self.reports.append(Refusal(request_id, answer.error, True))
            self.end(request_id)
        else:
            self._enqueue(self._compiling.pop(request_id))

    def end(self, request_id: int) -> None:
        """Forget a request, finished or not. Nothing more is output for it."""
        if sequence := self._running.pop(request_id, None) or self._parked.pop(request_id, None):
            self._retire(sequence)
        else:
            sequence = self._waiting.pop(request_id, None) or self._compiling.pop(request_id, None)
        if sequence:
            sequence.ended = True
            if sequence.grammar is not None:
                del self._grammars[sequence.grammar]
                self.orders.append(Discard(sequence.grammar))

    def move(self, move: Move) -> Transfer:
        """Until `moved`, the transfer holds the pages, whatever happens to their request."""
        sequence = self._parked[move.id]
        number, sequence.moving = next(self._numbers), True
        self._transfers[number] = sequence
        pages = sequence.lease.pages[move.first_page : pages_for(len(sequence.tokens) - 1)]
        if not sequence.incoming:
            self.end(move.id)
        return Transfer(number, move.link, [pages])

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
        for group in self._compiling, self._waiting, self._parked:
            if request_id in group:
                group[request_id].incoming = False

    @property
    def settling(self) -> bool:
        """Nothing is left to do, but steps or transfers in flight still hold pages."""
        in_flight = bool(self._flights or self._transfers)
        return in_flight and not (self._running or self._waiting or self._parked or self._compiling)

    @property
    def stepping(self) -> bool:
        return bool(self._flights)

    def counters(self) -> Counters:
        return msgspec.structs.replace(
            self._counters,
            running=len(self._running) + len(self._parked),
            waiting=len(self._waiting) + len(self._compiling),
            kv_tokens_held=(self._pool.size - self._pool.available) * PAGE_SIZE,
        )

    def plan(self) -> Step | None:
        """The next step, or None if there is none before another request or commit."""
        if len(self._flights) == self._limits.steps_in_flight:
            return None
        flight, budget = Flight(self._counters.steps), self._limits.step_tokens
        starved, running, wishes = False, self._turn(), {}
        if self._speculator and (decoding := [s for s in running if s.decoding]):
            wishes = self._speculator.choose(decoding, budget - len(running))
        for sequence in running:
            if sequence.request.id not in self._running:
                break  # It was just preempted, like all that are younger.
            if not self._advance(sequence, flight, wishes.get(sequence, 0)):
                starved = True
        if not self._limits.prefill_only:  # Those whose KV has come go before any in line.
            for sequence in [s for s in self._parked.values() if not s.incoming]:
                if flight.rows < budget:
                    self._start(self._parked.pop(sequence.request.id), flight)
        while not starved and flight.rows < budget and (admitted := self._admit()):
            if admitted.incoming:
                self._parked[admitted.request.id] = admitted
                self.reports.append(Reserved(admitted.request.id, len(admitted.lease.nodes)))
            else:
                self._start(admitted, flight)
        if not flight.rows:
            return None
        step = flight.step
        drafts = sum(drafting.count for drafting in step.drafts)
        step.split = self._limits.split.cut(flight.starts, step.counts, drafts)
        self._counters.split_steps += step.split > 0
        self._counters.steps += 1
        self._flights.append(flight)
        return step

    def commit(self, result: StepResult) -> list[Output]:
        """Take the result of the oldest step in flight."""
        flight = self._flights.popleft()
        assert flight.step.number == result.number
        self._committed = result.number
        if result.not_finite:
            self._fail(flight.not_finite(result))
        if self._tainted:
            self._restart_tainted()
        for sequence, places in flight.drafted:
            if self._speculator and not sequence.ended:
                verdicts = [token != REJECTED for token in result.tokens[places]]
                self._speculator.observe(sequence, len(verdicts), sum(verdicts))
                self._counters.draft_tokens += len(verdicts)
                self._counters.accepted_tokens += sum(verdicts)
        outputs, refusals = flight.land(result)
        for refusal in refusals:
            self.reports.append(refusal)
            self.end(refusal.id)
        for output in outputs:
            if output.finish_reason:
                self.end(output.id)
            elif self._limits.prefill_only:
                self._parked[output.id] = self._running.pop(output.id)
        self._drain()
        return outputs

    def _fail(self, broken: list[tuple[Sequence, int]]) -> None:
        """End sequences whose numbers went bad from a position on, and withdraw that KV."""
        holders = [*self._running.values(), *self._parked.values(), *self._draining]
        for sequence, position in broken:
            sequence.computed = min(sequence.computed, position)  # No more is published.
            index = position // PAGE_SIZE
            if bad := sequence.lease.nodes[index : index + 1]:
                self._pool.withdraw(*bad)
                for other in holders:
                    if other is not sequence and other.lease.nodes[index : index + 1] == bad:
                        self._tainted[other] = None
        for sequence, _ in broken:
            if not sequence.ended and sequence not in self._tainted:
                self.reports.append(Refusal(sequence.request.id, NOT_FINITE, False))
                self.end(sequence.request.id)

    def _restart_tainted(self) -> None:
        """Before any token of theirs is accepted. One that awaits a transfer must first have it."""
        for sequence in reversed(list(self._tainted)):
            request_id = sequence.request.id
            if not sequence.ended:
                if request_id in self._parked:
                    continue
                sequence.ended = True
                if self._running.pop(request_id, None):
                    self._retire(sequence)
                self._waiting[request_id] = sequence.resumed(self._limits.prefill_only)
                self._waiting.move_to_end(request_id, last=False)
            del self._tainted[sequence]

    def _enqueue(self, sequence: Sequence) -> None:
        request = sequence.request
        self._waiting[request.id] = sequence
        if request.generated and not request.incoming:  # A stream that was cut goes first.
            self._waiting.move_to_end(request.id, last=False)

    def _turn(self) -> list[Sequence]:
        """The running sequences that may take part in the next step, oldest first.

        A pipeline's first stage needs a sequence's last token, so decoding sequences take turns
        in as many groups as there are stages.
        """
        if self._limits.stages == 1:
            return list(self._running.values())
        ready = [s for s in self._running.values() if s.known == len(s.tokens)]
        share = -(-len(self._running) // self._limits.stages)
        later = set([s for s in ready if s.decoding][share:])
        return [s for s in ready if s not in later]

    def _drain(self) -> None:
        draining, self._draining = self._draining, []
        for sequence in draining:
            self._retire(sequence)

    def _advance(self, sequence: Sequence, flight: Flight, drafts: int = 0) -> bool:
        """Add what the budget allows of a sequence's tokens. False if it lacks a page for them."""
        start = sequence.computed
        end = min(sequence.known, sequence.goal, start + self._limits.step_tokens - flight.rows)
        if end == start:
            return True
        if end > len(sequence.lease.pages) * PAGE_SIZE:  # Admission left it at most one short.
            if not self._make_room(sequence):
                return False
            self._extend(sequence, flight)
        if self._limits.stages > 1:
            flight.tell(sequence)
        flight.add(sequence, end)
        if drafts:
            self._draft(sequence, flight, drafts)
        if end >= (len(sequence.lease.nodes) + 1) * PAGE_SIZE:
            self._publish(sequence)
        return True

    def _draft(self, sequence: Sequence, flight: Flight, wish: int) -> None:
        """Drafts take only pages and rows that are spare, so they preempt nobody."""
        assert self._limits.drafts is not None
        pages, budget = sequence.lease.pages, self._limits.step_tokens
        reach = min(sequence.goal, (len(pages) + self._pool.available) * PAGE_SIZE)
        drafts = min(wish, reach - sequence.computed, budget - flight.rows)
        needed = sequence.behind if self._limits.drafts.has_model else 0
        rows = min(needed, budget - flight.draft_rows)
        if drafts > 0 and (rows or not needed):
            flight.add_drafts(sequence, drafts if rows == needed else 0, rows)
            while sequence.computed > len(pages) * PAGE_SIZE:
                self._extend(sequence, flight)

    def _extend(self, sequence: Sequence, flight: Flight) -> None:
        assert sequence.slot is not None
        self._pool.extend(lease := sequence.lease)
        flight.step.pages.append((0, sequence.slot, len(lease.pages) - 1, lease.pages[-1]))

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

    def _start(self, sequence: Sequence, flight: Flight) -> None:
        self._running[sequence.request.id] = sequence
        flight.admit(sequence)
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
