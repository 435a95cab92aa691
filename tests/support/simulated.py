"""A stand-in for a replica's shards, which checks every page and state that a step reads.

What a cache holds for a position, and a state after it, is a digest of all the tokens so far.
So a block that was freed, reused, restored or moved wrongly is found by the first row to read it.
"""

import random
from collections import Counter, defaultdict, deque
from itertools import accumulate

from hocket.models.caches import pages_for
from hocket.runtime.cache.groups import FULL, CacheGroup
from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.messages import REJECTED, Compile, Compiled, Logprob, StepResult
from hocket.runtime.scheduling.limits import Limits
from hocket.runtime.scheduling.ranks import plan_steps
from hocket.runtime.scheduling.scheduler import Scheduler

VOCAB = 40
POISON = 99  # It spoils all that its run writes, as a NaN may spoil a tile.
SPOILT = "spoilt"

STATE = CacheGroup("state", ring=1)
MODELS = {
    "full": (FULL,),
    "window": (CacheGroup("window", 20),),
    "chunk": (CacheGroup("chunk", 24),),
    "windows": (CacheGroup("window", 3), FULL, CacheGroup("window", 33), CacheGroup("chunk", 32)),
    "state": (STATE,),
    "hybrid": (STATE, FULL),
    "everything": (CacheGroup("window", 17), STATE, FULL),
}


def digests(tokens):
    """Of each prefix, the empty one first."""
    return list(accumulate(tokens, lambda digest, token: hash((digest, token)), initial=0))


def expected_tokens(request):
    digest = digests(request.prompt)[-1]
    tokens = []
    for _ in range(request.max_tokens):
        tokens.append(digest % VOCAB)
        digest = hash((digest, tokens[-1]))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens


def limits_for(model="full", pages=64, slots=8, window_pages=None, draw=None, **limits):
    """With `draw`, the pools of windows and state may be as small as a sequence can finish in."""
    drafts = limits.get("drafts")
    ring = 1 + drafts.most if drafts else 1
    groups = [CacheGroup("state", ring=ring) if each is STATE else each for each in MODELS[model]]
    if drafts and drafts.has_model:
        groups.append(CacheGroup("state", ring=ring, draft=True))
        if FULL not in groups:
            groups.append(CacheGroup("full", draft=True))
    blocks = []
    for group in groups:
        if group.kind == "state":
            sizes = [ring, ring + 1, 3 * ring + 2, slots * ring + 16]
        elif group.window:
            least = pages_for(group.window) + 1
            sizes = [least, least + 3, window_pages or pages]
        else:
            sizes = [pages]
        blocks.append(draw.choice(sizes) if draw else sizes[-1])
    pools = PoolSizes(pages, slots, tuple(blocks))
    return Limits(pools=pools, groups=tuple(groups), **{"step_tokens": 64} | limits)


class Caches:
    """One model's caches: a value for each group, block and place in that block."""

    def __init__(self, groups):
        self.groups = groups  # by number
        self.cells = {}

    def run(self, tables, text, start, end):
        """Compute `text[start:end]`. False if it read or wrote anything spoilt."""
        right = digests(text[:end])
        read = []
        for number, group in self.groups.items():
            table = tables[number]
            if group.kind != "state":
                for at in range(self.first_visible(group, start), start):
                    read.append((self.cells[number, table[at // 16], at % 16], right[at + 1]))
            elif start:
                read.append((self.cells[number, table[start % group.ring], 0], right[start]))
        assert all(found in (wanted, SPOILT) for found, wanted in read)
        clean = POISON not in text[start:end] and all(found != SPOILT for found, _ in read)
        for number, group in self.groups.items():
            table = tables[number]
            for at in range(start, end):
                if group.kind == "state":
                    cell = number, table[(at + 1) % group.ring], 0
                else:
                    cell = number, table[at // 16], at % 16
                self.cells[cell] = right[at + 1] if clean else SPOILT
        return clean

    def copy(self, copies):
        """All at once, as one indexed copy does."""
        values = [self.cells[group, source, 0] for group, source, _ in copies]
        for (group, _, target), value in zip(copies, values, strict=True):
            self.cells[group, target, 0] = value

    @staticmethod
    def first_visible(group, position):
        if group.kind == "window":
            return max(0, position + 1 - group.window)
        return position // group.window * group.window if group.kind == "chunk" else 0


class Device:
    """Runs a step only when its result is asked for: as slow as a device can be."""

    def __init__(self, limits, skill=0):
        groups = dict(enumerate(limits.groups))
        self.caches = Caches({n: group for n, group in groups.items() if not group.draft})
        self.draft_caches = Caches({n: g for n, g in groups.items() if g.draft or g == FULL})
        self.sizes = limits.pools.blocks
        self.skill = skill
        self.draw = random.Random(0)
        self.queue = deque()
        # By slot.
        self.tokens = {}
        self.first_stage_tokens = {}
        self.computed = {}
        self.tables = {}

    def launch(self, step):
        busy = {slot for earlier in self.queue for slot in earlier.slots}
        assert not busy & {admission.slot for admission in step.admissions}
        self.queue.append(step)

    def finish(self):
        step = self.queue.popleft()
        self.update(step)
        self.caches.copy(step.restores)
        drafts = {drafting.run: self.draft(step, drafting) for drafting in step.drafts}
        rows = []
        tokens = []
        not_finite = []
        for run, (slot, count) in enumerate(zip(step.slots, step.counts, strict=True)):
            assert not step.tokens or self.first_stage_tokens[slot] == self.tokens[slot]
            start = self.computed[slot]
            end = self.computed[slot] = start + count
            guesses = drafts.get(run, [])
            text = self.tokens[slot] + guesses
            clean = self.caches.run(self.tables[slot], text, start, end)
            if POISON in text[start:end]:  # Those who only read it may not notice: fp8 saturates.
                not_finite.append(len(rows) + text.index(POISON, start) - start)
            rows += [digest + (not clean) for digest in digests(text[:end])[start + 1 :]]
            if run in step.sampled:
                assert len(text) == end <= step.longest
                tokens += self.verify(slot, guesses, rows[-1 - len(guesses) :])
        self.caches.copy(step.snapshots)
        scored = [
            Logprob(self.tokens[s.slot][s.position + i], rows[s.row + i], {})
            for s in step.scorings
            for i in range(s.count)
        ]
        return StepResult(step.number, tokens, {}, scored, not_finite=not_finite)

    def update(self, step):
        for admission in step.admissions:
            self.tokens[admission.slot] = admission.tokens
            self.first_stage_tokens[admission.slot] = admission.tokens.copy()
            self.computed[admission.slot] = admission.computed
            self.tables[admission.slot] = defaultdict(dict)
        for slot, position, token in step.tokens:
            assert position == len(self.first_stage_tokens[slot])
            self.first_stage_tokens[slot].append(token)
        for group, slot, index, block in step.pages:
            assert 0 < block <= self.sizes[group]
            self.tables[slot][group][index] = block

    def draft(self, step, drafting):
        slot = step.slots[drafting.run]
        text = self.tokens[slot].copy()
        for _ in range(drafting.count):
            text.append((digests(text)[-1] + (self.draw.random() > self.skill)) % VOCAB)
        if drafting.rows:
            assert not drafting.count or drafting.rows == drafting.behind + 1
            start = self.computed[slot] - drafting.behind
            end = start + drafting.rows
            self.draft_caches.run(self.tables[slot], text, start, end)
            for at in range(end, end + drafting.count - 1):
                self.draft_caches.run(self.tables[slot], text, at, at + 1)
        return text[len(self.tokens[slot]) :]

    def verify(self, slot, guesses, rows):
        sampled = [row % VOCAB for row in rows]
        accepted = next(i for i, token in enumerate(sampled) if [token] != guesses[i : i + 1])
        rejected = len(guesses) - accepted
        self.tokens[slot] = self.tokens[slot] + sampled[: accepted + 1]
        self.computed[slot] -= rejected
        return sampled[: accepted + 1] + [REJECTED] * rejected


def assert_idle(scheduler):
    """No request, slot or block is left, and no node of the tree that leads to no block."""
    counters = scheduler.counters()
    assert (counters.running, counters.waiting, counters.kv_tokens_held) == (0, 0, 0)
    assert not scheduler._grammars
    policy = scheduler._table.policy
    assert not (policy._groups or policy._queue or policy._unserved or policy._held_by_priority)
    assert sorted(scheduler._table.free_slots) == list(range(scheduler._limits.pools.sequences))
    assert not any(pool.held for pool in scheduler._cache._pools)
    nodes = list(scheduler._cache._tree.root.children.values())
    for node in nodes:
        assert not node.pins and (node.blocks or node.children)
        nodes += node.children.values()


def plan(scheduler):
    """The next step of a replica with one attention rank, if it has one."""
    return next(iter(plan_steps([scheduler], scheduler._limits.split)), None)


class Bench:
    """One scheduler with its device."""

    def __init__(self, skill=0.7, longest_span=0, **limits):
        self.limits = limits_for(**limits)
        self.most_rows = self.limits.step_tokens + longest_span
        self.scheduler = Scheduler(self.limits)
        self.device = Device(self.limits, skill)
        self.outputs = defaultdict(list)
        self.steps = []
        self.most_tokens_held = 0

    def turn(self):
        for order in self.scheduler.orders.copy():
            if isinstance(order, Compile):
                self.scheduler.compiled(Compiled(order.number, ""))
        self.scheduler.orders.clear()
        while step := plan(self.scheduler):
            rows = sum(step.counts)
            assert min(step.counts) > 0 and 0 <= step.split < rows <= self.most_rows
            self.device.launch(step)
            self.steps.append(step)
        if not self.device.queue:
            return False
        held = self.scheduler.counters().kv_tokens_held
        self.most_tokens_held = max(self.most_tokens_held, held)
        for output in self.scheduler.commit(self.device.finish()):
            self.outputs[output.id].append(output)
        return True

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.turn():
            assert len(self.steps) < 20_000
        assert_idle(self.scheduler)
        return self.scheduler.counters()

    def tokens(self, request):
        return [output.token for output in self.outputs[request.id] if output.token is not None]

    def cached_tokens(self, request):
        return self.outputs[request.id][0].prefilled.cached_tokens

    def events(self):
        """How often each thing happened that a random test is meant to meet."""
        counters = self.scheduler.counters()
        fair_preemptions = self.scheduler._planner.preemptor.fair_preemptions
        return Counter(
            splits=counters.split_steps,
            accepted_drafts=counters.accepted_tokens,
            rejected_drafts=counters.draft_tokens - counters.accepted_tokens,
            preemptions=counters.preemptions - fair_preemptions,
            fair_preemptions=fair_preemptions,
            hits=sum(each.computed > 0 for step in self.steps for each in step.admissions),
        )

    def check(self, request):
        first, *later = outputs = self.outputs[request.id]
        tokens = expected_tokens(request)
        assert self.tokens(request) == tokens
        reason = "stop" if tokens and tokens[-1] in request.sampling.stop_ids else "length"
        assert [output.finish_reason for output in outputs] == [None] * len(later) + [reason]
        assert not any(output.prefilled for output in later)
        scored = range(1, len(request.prompt)) if request.prompt_logprobs is not None else []
        right = digests(request.prompt)
        assert [(entry.token_id, entry.logprob) for entry in first.prefilled.logprobs] == [
            (request.prompt[at], right[at]) for at in scored
        ]
