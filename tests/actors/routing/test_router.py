"""The router with real schedulers and stand-in devices, joined by queues that deliver at random."""

import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import msgspec
import pytest

from hocket import EngineError, FatalRequestError
from hocket.actors.routing.affinity import Endpoint, choose
from hocket.actors.routing.router import RequestRouter
from hocket.runtime.messages import Abort, CancelMove, Command, Move, Request, Sampling
from hocket.runtime.scheduling.scheduler import Scheduler
from hocket.runtime.scheduling.speculation import DraftPolicy
from tests.support.simulated import (
    MODELS,
    POISON,
    Device,
    assert_idle,
    expected_tokens,
    limits_for,
    plan,
)


class Node:
    def __init__(self, role, pages, drafts=None, **limits):
        prefill_only = role == "prefill"
        limits = limits_for(
            pages=pages,
            slots=3,
            step_tokens=20,
            prefill_only=prefill_only,
            drafts=None if prefill_only else drafts,
            **limits,
        )
        self.scheduler = Scheduler(limits)
        self.device = Device(limits, skill=0.7)
        self.inbox = deque()
        self.outbox = deque()
        self.transfers = deque()
        self.endpoint = Endpoint(role, SimpleNamespace(send=self.post), pages)

    def post(self, command):
        self.inbox.append(msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=Command))

    @property
    def idle(self):
        return not (self.inbox or self.outbox or self.transfers or self.device.queue)


class World:
    def __init__(self, seed, roles, pages=8, **limits):
        self.draw = random.Random(seed)
        self.pages = pages
        self.limits = limits
        self.router = RequestRouter(True, lambda source, target: None)
        self.router.listener = self
        self.nodes = []
        self.wires = {}
        self.tokens = defaultdict(list)
        self.endings = {}
        self.kills = 0
        self.failure_rate = 0  # of transfers between living replicas
        self.failed_transfers = 0
        self.blocks_moved = []  # by each transfer, for each group
        for role in roles:
            self.start(role)

    def deliver(self, outputs):
        for output in outputs:
            assert output.id not in self.endings and bool(output.prefilled) == (
                not self.tokens[output.id]
            )
            self.tokens[output.id].append(output.token)
            if output.finish_reason:
                self.endings[output.id] = output.finish_reason

    def reject(self, request_id, error):
        self.endings[request_id] = error

    def start(self, role):
        self.nodes.append(new := Node(role, self.pages, **self.limits))
        for other in self.nodes:
            if {other.endpoint.role, role} == {"prefill", "decode"}:
                source, target = (new, other) if role == "prefill" else (other, new)
                target.endpoint.links[source.endpoint] = len(self.wires)
                self.wires[len(self.wires)] = SimpleNamespace(ends=(source, target), sent=deque())
        self.router.attach(new.endpoint)

    def kill(self, node):
        self.kills += 1
        self.nodes.remove(node)
        self.router.detach(node.endpoint, RuntimeError("killed"))
        self.start(node.endpoint.role)

    def turn(self):
        node = self.draw.choice(self.nodes)
        self.draw.choice([self.obey, self.report, self.compute, self.transfer])(node)
        while step := plan(node.scheduler):
            node.device.launch(step)
        node.outbox += node.scheduler.reports
        node.scheduler.reports.clear()

    def obey(self, node):
        match node.inbox.popleft() if node.inbox else None:
            case Request() as request:
                node.scheduler.add(request)
            case Abort(request_id):
                node.scheduler.end(request_id)
            case CancelMove(request_id):
                node.scheduler.cancel_move(request_id)
            case Move() as move:
                node.transfers.append(node.scheduler.move(move))

    def report(self, node):
        if node.outbox:
            self.router.receive(node.endpoint, node.outbox.popleft())

    def compute(self, node):
        if node.device.queue:
            if any(POISON in admission.tokens for admission in node.device.queue[0].admissions):
                self.kill(node)
            else:
                node.outbox.append(node.scheduler.commit(node.device.finish()))

    def transfer(self, node):
        """The sender reads its pages as late as it can, so a page that is reused early shows."""
        if not node.transfers:
            return
        transfer = node.transfers[0]
        values = node.device.caches.cells
        wire = self.wires[transfer.link]
        cells = [
            (group, block, place)
            for group, blocks in enumerate(transfer.pages)
            for block in blocks
            for place in range(16)
        ]
        whole = all(end in self.nodes for end in wire.ends)
        if node is wire.ends[0]:
            wire.sent.append([values.get(cell) for cell in cells])
        elif whole and not wire.sent:
            return
        elif whole:
            values.update(zip(cells, wire.sent.popleft(), strict=True))
            self.blocks_moved.append([len(blocks) for blocks in transfer.pages])
            whole = not self.failure_rate or self.draw.random() > self.failure_rate
        if node is wire.ends[1] and not whole:
            values.update(dict.fromkeys(cells))
            self.failed_transfers += 1
        node.outbox.append(node.scheduler.moved(node.transfers.popleft().number, whole) or [])

    def finish(self):
        for _ in range(200_000):
            if not len(self.router) and all(node.idle for node in self.nodes):
                break
            self.turn()
        assert not len(self.router) and not self.router.waiting
        for node in self.nodes:
            assert_idle(node.scheduler)
            assert not node.endpoint.requests and not node.endpoint.suspicion


def run_with_faults(model, seed):
    roles = [["both"], ["both"] * 3, ["prefill", "decode"], ["prefill", "decode"] * 2][seed % 4]
    sizes = random.Random(seed)
    drafts = sizes.choice([None, DraftPolicy(3, 9, 50), DraftPolicy(3, 99, 50, True, 1, 0.1)])
    world = World(seed, roles, model=model, drafts=drafts, draw=sizes)
    world.failure_rate = 0.2
    draw = world.draw
    stem = draw.choices(range(40), k=80)
    requests = []
    aborted = set()
    for request_id in range(20):
        prompt = [*stem[: draw.randint(1, 80)], draw.randrange(40)]
        stops = Sampling(stop_ids=frozenset(draw.sample(range(40), 2)))
        max_tokens = draw.choice([1, 2, 30])
        share = {"priority": sizes.choice([0, 0, 0, -1]), "group": sizes.choice([0, 0, None])}
        requests.append(Request(request_id, prompt, max_tokens, stops, **share))
        world.router.send(requests[-1])
        for _ in range(draw.choice([0, 10, 100])):
            world.turn()
        if draw.random() < 0.3:
            aborted.add(victim := draw.choice(requests[-3:]).id)
            world.router.send(Abort(victim))
        if draw.random() < 0.3 and world.kills < 4:
            world.kill(draw.choice(world.nodes))
    world.finish()
    for request in requests:
        tokens, expected = world.tokens[request.id], expected_tokens(request)
        assert tokens == (expected[: len(tokens)] if request.id in aborted else expected)
    router = world.router
    return Counter(moved=router.handoffs, failed=world.failed_transfers, resumed=router.migrations)


@pytest.mark.parametrize("seeds", [16, pytest.param(120, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("model", MODELS)
def test_aborts_and_deaths_at_any_stage_change_no_token_and_strand_nothing(model, seeds):
    events = sum((run_with_faults(model, seed) for seed in range(seeds)), Counter())
    assert min(events[name] for name in ["moved", "failed", "resumed"]) > 5


@pytest.mark.parametrize("roles", [["both"], ["both"] * 2, ["prefill", "decode"]])
@pytest.mark.parametrize("position", [0, 7, 39])
def test_a_request_that_keeps_killing_replicas_fails_alone(roles, position):
    world = World(0, roles, pages=40)
    requests = [Request(i, [POISON if i == position else i] * 5, 9) for i in range(40)]
    for request in requests:
        world.router.send(request)
    world.finish()
    assert isinstance(world.endings[position], FatalRequestError) and world.kills == 5
    del requests[position]
    assert all(world.tokens[request.id] == expected_tokens(request) for request in requests)


def test_a_fault_that_every_request_meets_is_not_tried_for_each():
    world = World(0, ["both"])
    for request_id in range(100):
        world.router.send(Request(request_id, [POISON], 9))
    world.finish()
    assert len(world.endings) == 100 and world.kills == 12
    assert {type(error) for error in world.endings.values()} == {EngineError}


@pytest.mark.parametrize("roles", [["both"], ["both"] * 2, ["prefill", "decode"]])
@pytest.mark.parametrize("seed", range(5))
def test_a_request_is_not_blamed_for_the_killers_that_come_after_it(roles, seed):
    world = World(seed, roles, pages=40)
    innocent = Request(0, [1] * 200, 9)
    world.router.send(innocent)
    for request_id in range(1, 7):
        kills = world.kills
        world.router.send(Request(request_id, [POISON], 9))
        while world.kills == kills:
            world.turn()
        world.router.send(Abort(request_id))
    world.finish()
    assert world.tokens[0] == expected_tokens(innocent)


def test_requests_that_waited_for_a_replica_reach_it_by_priority():
    world = World(0, [])
    for request_id, priority in enumerate([1, 0, -1, 0]):
        world.router.send(Request(request_id, [1], 1, priority=priority))
    world.start("both")
    assert [request.id for request in world.nodes[0].inbox] == [2, 1, 3, 0]


def test_no_request_that_has_killed_a_replica_is_invited_back():
    world = World(0, ["both"])
    for request_id in range(5):
        world.router.send(Request(request_id, [POISON], 9))
        world.finish()
        assert isinstance(world.endings[request_id], FatalRequestError)


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [("full", [5], [1]), ("window", [3], [1]), ("state", [1], [1]), ("hybrid", [1, 5], [1, 1])],
)
def test_only_what_the_decode_side_needs_and_lacks_is_sent(model, first, second):
    world = World(0, ["prefill", "decode"], model=model)
    for request_id in range(2):
        world.router.send(Request(request_id, [1] * 64 + [request_id], 3))
        world.finish()
    assert world.blocks_moved == [first, second] and world.router.handoffs == 2


def test_a_full_decode_side_holds_prefill_back():
    world = World(0, ["prefill", "decode"])
    compute = world.compute
    world.compute = lambda node: node.endpoint.role == "prefill" and compute(node)
    for request_id in range(20):
        world.router.send(Request(request_id, [request_id] * 20, 9))
    for _ in range(3000):
        world.turn()
    assert len(world.tokens) == 5  # three in prefill's slots, and one in each stalled decode step
    world.compute = compute
    world.finish()
    assert len(world.endings) == 20


def test_a_replica_may_answer_a_ping_while_others_are_still_starting():
    router, endpoint = RequestRouter(True, None), Endpoint("both", None, 1)
    router.attach(endpoint)
    router.receive(endpoint, [])
    assert router.endpoints == [endpoint]


@pytest.mark.parametrize(("replicas", "ranks"), [(3, 1), (1, 3)])
def test_a_prefix_stays_with_its_rank_until_that_is_much_busier(replicas, ranks):
    endpoints = [Endpoint("both", None, 100, ranks) for _ in range(replicas)]

    def send(request_id, prefix):
        rank = choose(endpoints, Request(request_id, [prefix] * 64 + [request_id], 1))
        rank.endpoint.add(request_id, rank)
        return endpoints.index(rank.endpoint) * ranks + rank.number

    assert [send(index, index % 3) for index in range(9)] == [0, 1, 2] * 3
    assert max(Counter(send(index, 0) for index in range(9, 69)).values()) < 30
