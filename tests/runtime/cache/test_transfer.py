"""KV moves in bounded pieces, through buffers that the memory budget reserves."""

import asyncio
import itertools
import random
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hocket.actors.tasks import off_loop
from hocket.actors.transfers import Transfers
from hocket.models.caches import Paged, State
from hocket.runtime.cache import transfer
from hocket.runtime.cache.store import Pool
from hocket.runtime.cache.transfer import Buffers, Link
from hocket.runtime.comms import collectives
from hocket.runtime.comms.groups import Groups
from hocket.runtime.devices.device import open_device
from hocket.runtime.execution.runner import Runner
from hocket.runtime.messages import Transfer
from tests.support import reference
from tests.support.engines import greedy, prompt, running
from tests.support.runners import prepare, settings_for

PAGES = 24
HEAD_BYTES = 2 * 2 * 16 * 32 * 4  # of one page: two layers, keys and values


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", dict.fromkeys(["cpu", "cuda"], 6 * HEAD_BYTES))


# Two groups. The first has caches of two shapes, and a state's row is no whole number of words.
KV = Paged(layer=0, heads=3, head_dim=32, query_heads=3)
NARROW = Paged(layer=0, heads=1, head_dim=32, query_heads=3)
STATE = State(layer=0, heads=2, values=4001)
POOLS = [(0, KV, (2, 2), (16, 32)), (1, STATE, (5, 1), (4001,)), (0, NARROW, (1, 2), (16, 32))]


class End:
    """One shard's side of its links."""

    def __init__(self, tensors, rank, size, device):
        self.pools = []
        for (group, spec, *_), whole in zip(POOLS, tensors, strict=True):
            held = spec.held(rank, size)
            self.pools.append(pool := Pool(group, spec, len(held), {}))
            pool.tensor = whole[:, :, :, list(held)].contiguous().to(device)
        self.rank = rank
        self.size = size
        opened = open_device(str(pool.tensor.device), "float32", None)
        self.buffers = Buffers(opened, self.pools, PAGES)
        self.transfers = Transfers(60)
        self.answers = asyncio.Queue()

    def start(self, link, pages):
        """The first page's number serves for the state too."""
        blocks = [list(pages), list(pages)[:1]]
        runner = SimpleNamespace(
            transfer=lambda to, _, moved: to.move(self.buffers, 0, blocks, moved)
        )
        self.transfers.start(runner, Transfer(0, link, blocks), self.answers.put_nowait)

    def holds(self, tensors):
        return all(
            pool.tensor.cpu().equal(whole[:, :, :, list(pool.spec.held(self.rank, self.size))])
            for pool, whole in zip(self.pools, tensors, strict=True)
        )

    async def whole(self):
        return (await asyncio.wait_for(self.answers.get(), 60)).whole


class Replicas:
    def __init__(self):
        self.ends = []
        self.stores = []

    def add(self, size, device="cpu"):
        """A replica's ends, and the pools that they hold between them."""
        tensors = [
            torch.randn(*leading, PAGES, spec.heads, *row) for _, spec, leading, row in POOLS
        ]
        ends = [End(tensors, rank, size, device) for rank in range(size)]
        self.ends += ends
        return ends, tensors

    async def link(self, senders, receivers):
        number = len(self.stores)
        self.stores.append(store := collectives.open_store("127.0.0.1"))

        def join(side, peer, name):
            address = "127.0.0.1", store.port
            timeout = timedelta(seconds=60)
            return collectives.join_group(address, side, 2, "127.0.0.1", None, name, timeout)

        async def add(end, sending, rank):
            sizes = len(senders), len(receivers)
            link = await off_loop(
                Link, end.pools, sizes, sending, rank, (1, 1), 0, partial(join, int(not sending))
            )
            await end.transfers.add(number, link)

        sides = (senders, True), (receivers, False)
        await asyncio.gather(
            *(add(end, sending, rank) for ends, sending in sides for rank, end in enumerate(ends))
        )
        return number


@pytest.fixture
async def replicas():
    made = Replicas()
    yield made
    links = [(end.transfers, number) for end in made.ends for number in end.transfers.links]
    await asyncio.gather(*(transfers.drop(number) for transfers, number in links))


@pytest.mark.parametrize("seed", range(2))
async def test_crossing_links_share_one_buffer_a_shard_in_any_order(
    replicas, monkeypatch, device, seed
):
    monkeypatch.setattr(transfer, "_BUFFERS", 1)
    pieces = []
    deliver = collectives.Group.deliver
    monkeypatch.setattr(
        collectives.Group, "deliver", lambda group, x: pieces.append(x) or deliver(group, x)
    )
    draw = random.Random(seed)
    senders = [replicas.add(size, device) for size in (2, 3)]
    receivers = [replicas.add(size, device) for size in (1, 2 + seed)]
    orders = {end: [] for end in replicas.ends}
    for targets, expected in receivers:
        free = iter(draw.sample(range(PAGES), PAGES))
        for sources, kv in senders:
            link = await replicas.link(sources, targets)
            moves = [
                (draw.sample(range(PAGES), count), list(itertools.islice(free, count)))
                for count in (7, 0, 4)
            ]
            for taken, given in moves:
                for (group, *_), target, source in zip(POOLS, expected, kv, strict=True):
                    moved = slice(1 if group else None)
                    target[:, :, given[moved]] = source[:, :, taken[moved]]
            for side, ends in enumerate([sources, targets]):
                for end in ends:
                    orders[end].append([(link, move[side]) for move in moves])
    for end, links in orders.items():
        draw.shuffle(links)
        for link, pages in itertools.chain(*links):
            end.start(link, pages)
    for end in replicas.ends:
        assert [await end.whole() for _ in range(6)] == [True] * 6
    for targets, expected in receivers:
        assert all(end.holds(expected) for end in targets)
    assert max(piece.nbytes for piece in pieces) <= 6 * HEAD_BYTES
    assert len({piece.data_ptr() for piece in pieces}) == len(replicas.ends)


async def test_a_silent_peer_holds_up_no_other_link_and_its_end_fails_what_waits(replicas):
    (sender,), kv = replicas.add(1)
    (silent,), _ = replicas.add(1)
    (healthy,), _ = replicas.add(1)
    stalled = await replicas.link([sender], [silent])
    working = await replicas.link([sender], [healthy])
    for _ in range(3):
        sender.start(stalled, range(PAGES))
    for end in sender, healthy:
        end.start(working, range(PAGES))
    assert await sender.whole() and await healthy.whole()
    assert healthy.pools[0].tensor.equal(kv[0])

    await silent.transfers.drop(stalled)
    assert [await sender.whole() for _ in range(3)] == [False] * 3


async def test_a_failed_piece_costs_a_buffer_its_memory_but_not_its_stream(replicas):
    (end,), _ = replicas.add(1)
    with pytest.raises(ConnectionError):
        async with end.buffers.borrowed() as failed:
            abandoned = failed._memory
            raise ConnectionError
    async with end.buffers.borrowed() as first, end.buffers.borrowed() as second:
        assert failed in (first, second)
        assert abandoned.data_ptr() not in (first._memory.data_ptr(), second._memory.data_ptr())


async def test_the_time_out_is_for_a_piece_and_a_link_that_misses_it_is_closed():
    now = [0]
    closed = []

    async def move(link, order, moved):
        for each in order.pages:
            now[0] += each
            await asyncio.sleep(0.01)
            moved()

    def run():
        """On a loop of its own, whose clock jumps."""
        loop = asyncio.SelectorEventLoop()
        clock = loop.time
        loop.time = lambda: clock() + now[0]
        try:
            return loop.run_until_complete(answers())
        finally:
            loop.close()

    async def answers():
        transfers = Transfers(1000)
        queue = asyncio.Queue()
        await transfers.add(0, SimpleNamespace(close=lambda: closed.append(True)))
        for seconds in [600] * 3, [600], [1100], [0]:
            order = Transfer(0, 0, seconds)
            transfers.start(SimpleNamespace(transfer=move), order, queue.put_nowait)
        wholes = [(await queue.get()).whole for _ in range(4)]
        await transfers.drop(0)
        return wholes

    assert await off_loop(run) == [True, True, False, False]
    assert closed == [True]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_pool_and_the_buffers_fit_the_budget_together(llama, monkeypatch, role):
    device = open_device("cpu", "float32", None)
    monkeypatch.setattr(device, "kv_bytes", lambda *_: 40 * HEAD_BYTES)
    runner = Runner(settings_for(llama, role=role), device, Groups())
    budget = runner.budget(1)
    pages = budget.nbytes // budget.block_bytes[0]
    prepare(runner, pages)
    buffers = sum(buffer._memory.nbytes for buffer in runner._buffers._free._queue)
    assert buffers == 12 * HEAD_BYTES
    assert pages == 28 // 3


async def test_long_prompts_are_handed_off_in_many_pieces_between_pools(llama, device):
    pools = {"prefill_replicas": 2, "decode_replicas": 2, "micro_batching": "off"}
    prompts = [prompt(200 + 17 * index, index) for index in range(6)]
    async with running(llama, device=device, prefill_tensor_parallel_size=2, **pools) as engine:
        for result in await engine.complete(prompts, greedy(4, logprobs=0)):
            reference.assert_greedy(llama, result)
        assert (await engine.stats()).handoffs == 6
