"""Each collective, awaited by two micro-batches that take turns."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from hocket.actors.tasks import off_loop
from hocket.runtime.comms import collectives, mesh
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


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("wire", ["gloo", "mesh", "mesh with large tensors"])
async def test_every_collective_passes_the_turn_and_gives_its_result(
    gloo, monkeypatch, wire, traced
):
    groups = gloo if wire == "gloo" else meshed(gloo)
    if "large" in wire:
        monkeypatch.setattr(mesh, "_SMALL_BYTES", 0)
    inputs = [torch.randn(RANKS, RANKS * rows, 8) for rows in (1, 2)]
    turns = [[] for _ in groups]
    timeline = Timeline(on_gpu=False)

    async def on_rank(rank):
        async def forward(x, collectives):
            results = []
            for name in "all_gather", "all_to_all", "all_reduce":
                turns[rank].append(len(x))
                # Only an all-reduce needs a contiguous tensor.
                given = x.clone() if name == "all_reduce" else x.T.contiguous().T
                results.append(await getattr(collectives, name)(given))
            return results

        group = groups[rank]
        coordinator = TracedCoordinator(group, timeline) if traced else Coordinator(group)
        return await coordinator.run(forward, [half[rank] for half in inputs])

    for rank, halves in enumerate(await asyncio.gather(*map(on_rank, range(RANKS)))):
        assert turns[rank] == [3, 6] * 3
        for x, (gathered, exchanged, total) in zip(inputs, halves, strict=True):
            assert gathered.equal(torch.cat(list(x), dim=1))
            assert exchanged.equal(torch.cat([theirs.chunk(RANKS)[rank] for theirs in x]))
            assert total.allclose(x.sum(0), atol=1e-5)
    names = {name for lane, name, *_ in timeline.read() if lane == "collectives B"}
    assert names == ({"all-gather", "all-to-all", "all-reduce"} if traced else set())
