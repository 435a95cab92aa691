"""Each collective, awaited by two micro-batches that take turns."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from hocket.actors.tasks import off_loop
from hocket.runtime.comms import collectives, mesh
from hocket.runtime.comms.groups import Groups
from hocket.runtime.execution.coordinator import Coordinator
from hocket.runtime.execution.timeline import Timeline, TracedCoordinator

RANKS = 3


@pytest.fixture(scope="module")
async def gloo():
    store = collectives.open_store("127.0.0.1")
    address = "127.0.0.1", store.port
    joins = [
        off_loop(collectives.join_group, address, rank, RANKS, "127.0.0.1", None)
        for rank in range(RANKS)
    ]
    groups = await asyncio.gather(*joins)
    yield groups
    await off_loop(collectives.close_together, groups)


def meshed(groups):
    queues = [[asyncio.Queue() for _ in groups] for _ in groups]

    def peer(ours, theirs):
        return SimpleNamespace(
            send=queues[ours][theirs].put_nowait, receive=queues[theirs][ours].get
        )

    return [
        mesh.MeshGroup(group, {other: peer(rank, other) for other in range(RANKS) if other != rank})
        for rank, group in enumerate(groups)
    ]


@pytest.fixture(params=["gloo", "mesh", "mesh with large tensors"])
def groups(request, gloo, monkeypatch):
    if "large" in request.param:
        monkeypatch.setattr(mesh, "_SMALL_BYTES", 0)
    return gloo if request.param == "gloo" else meshed(gloo)


@pytest.mark.parametrize("traced", [False, True])
async def test_a_ranks_collectives_pass_the_turn_and_give_their_results(groups, traced):
    inputs = [torch.randn(RANKS, rows, 8) for rows in (3, 6)]
    turns = [[] for _ in groups]
    timeline = Timeline(on_gpu=False)

    async def on_rank(rank):
        async def forward(x, collectives):
            turns[rank].append(len(x))
            gathered = await collectives.all_gather(x.T.contiguous().T)  # of any strides
            turns[rank].append(len(x))
            return gathered, await collectives.all_reduce(x.clone())

        ours = Groups(groups[rank])
        coordinator = TracedCoordinator(ours, timeline) if traced else Coordinator(ours)
        return await coordinator.run(forward, [half[rank] for half in inputs])

    for rank, halves in enumerate(await asyncio.gather(*map(on_rank, range(RANKS)))):
        assert turns[rank] == [3, 6] * 2
        for x, (gathered, total) in zip(inputs, halves, strict=True):
            assert gathered.equal(torch.cat(list(x), dim=1))
            assert total.allclose(x.sum(0), atol=1e-5)
    names = {name for lane, name, *_ in timeline.read() if lane == "collectives B"}
    assert names == ({"all-gather", "all-reduce"} if traced else set())


@pytest.mark.parametrize("rows", [1, 50])
async def test_for_the_same_bits_every_value_is_summed_in_the_order_of_ranks(groups, rows):
    terms = torch.randn(RANKS, rows, 96, generator=torch.Generator().manual_seed(0))

    async def on_rank(rank):
        coordinator = Coordinator(Groups(groups[rank], in_order=True))
        halves = [terms[rank].clone(), -terms[rank]]
        return await coordinator.run(lambda x, collectives: collectives.all_reduce(x), halves)

    for total, negative in await asyncio.gather(*map(on_rank, range(RANKS))):
        assert total.equal(terms[0] + terms[1] + terms[2])
        assert negative.equal(-total)


async def test_among_attention_ranks_only_exchanges_pass_the_turn_and_halves_have_own_counts(
    groups,
):
    counts = {"A": [1, 5, 2], "B": [4, 1, 1]}
    rows = {half: torch.randn(sum(each), 8) for half, each in counts.items()}

    async def on_rank(rank):
        turns = []

        async def forward(half, collectives):
            ours = rows[half].split(counts[half])[rank]
            turns.append(half)
            await collectives.all_reduce(ours)
            turns.append(half)
            gathered = await collectives.gather_rows(ours, counts[half])
            turns.append(half)
            assert gathered.equal(rows[half])
            terms = await collectives.all_to_all(gathered + rank, counts[half])
            turns.append(half)
            assert terms.equal(torch.cat([ours + other for other in range(RANKS)]))

        await Coordinator(Groups(exchange=groups[rank])).run(forward, "AB")
        return "".join(turns)

    assert await asyncio.gather(*map(on_rank, range(RANKS))) == ["AABBABAB"] * RANKS
