"""The ways by which a trainer's tensors reach a shard. The CPU stands in for every card."""

import logging
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch

from hocket import InvalidRequestError
from hocket.actors.supervision import device_ways, feed, intake, parcels
from hocket.actors.supervision.intake import Intake
from hocket.models.weights import buckets, staging
from tests.support import reference
from tests.support.engines import greedy, kill, prompt, running, whole

CARRIERS = {
    "file": type(Path()),
    "bytes": bytes,
    "process": torch.Tensor,
    "card": parcels.Shared,
    "link": parcels.Linked,
}


@pytest.fixture
def carriers(monkeypatch, tmp_path):
    """Counts the buckets that shards are given, by their kind."""
    counts = Counter()
    take = Intake.take

    def counting(self, part):
        if isinstance(part, parcels.Parcel):
            counts[type(part.carrier)] += 1
        return take(self, part)

    monkeypatch.setattr(Intake, "take", counting)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return counts


def arrange(monkeypatch, way):
    if way == "bytes":
        monkeypatch.setattr(feed, "Survey", lambda file: parcels.Survey(file / "elsewhere"))
    if way in ("process", "card", "link"):
        monkeypatch.setattr(device_ways, "card_of", lambda _: "a card")
        monkeypatch.setattr(staging, "device_room", lambda _: 1 << 30)
    if way in ("card", "link"):
        card = "a card" if way == "card" else "another"
        monkeypatch.setattr(intake, "Site", lambda *_: parcels.Site(True, "apart", card, True))


def transient(model, device="cpu"):
    """Each tensor in one buffer, which is spoilt before the next."""
    buffer = torch.empty(1 << 16, device=device)
    for name, tensor in reference.model(model).state_dict().items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(torch.nan)


async def assert_serves(engine, model):
    reference.assert_greedy(model, await whole(engine.generate(prompt(20), greedy(4, logprobs=0))))


@pytest.mark.parametrize("way", CARRIERS)
async def test_each_way_delivers_checks_and_leaves_weights_for_a_replacement(
    llama, retrained, carriers, monkeypatch, tmp_path, way
):
    arrange(monkeypatch, way)
    spoilt = {"model.norm.weight": torch.full([72], torch.nan)}
    async with running(llama, tensor_parallel_size=2, micro_batching="off") as engine:
        await engine.update_weights(transient(retrained))
        await assert_serves(engine, retrained)
        files = set(tmp_path.glob("hocket-*/[0-9]*"))
        with pytest.raises(InvalidRequestError, match="NaN"):
            await engine.update_weights(reference.model(llama).state_dict() | spoilt)
        await assert_serves(engine, retrained)
        assert set(tmp_path.glob("hocket-*/[0-9]*")) == files
        assert len(list(tmp_path.glob("hocket-*"))) == 1

        tensors = {name: each.clone() for name, each in reference.model(llama).state_dict().items()}
        await engine.update_weights(tensors)
        assert set(carriers) == {CARRIERS[way]}
        assert not files & set(tmp_path.glob("hocket-*/[0-9]*"))
        await engine.update_weights({"model.norm.weight": tensors["model.norm.weight"]})
        for tensor in tensors.values():
            tensor.zero_()
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        kill(engine)
        await assert_serves(engine, llama)
    assert not list(tmp_path.glob("hocket-*"))


@pytest.mark.parametrize("warned", [True, False])
async def test_what_a_card_has_no_room_for_stays_on_the_host(
    llama, retrained, carriers, monkeypatch, warned
):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    arrange(monkeypatch, "process")
    if warned:
        monkeypatch.setattr(staging, "device_room", lambda _: 200_000 - 50_000 * carriers.total())
    else:
        monkeypatch.setattr(staging, "pack", exhausted)
    async with running(llama) as engine:
        await engine.update_weights(transient(retrained))
        await assert_serves(engine, retrained)
    assert (carriers[torch.Tensor] == 3 < carriers[CARRIERS["file"]]) == warned


async def test_a_link_that_breaks_gives_way_to_the_host(
    llama, retrained, carriers, monkeypatch, caplog
):
    move = device_ways.DeviceLink.move

    async def breaking(link, flat):
        if carriers.total() > 2:
            raise parcels.TransportError("cut")
        await move(link, flat)

    arrange(monkeypatch, "link")
    monkeypatch.setattr(device_ways.DeviceLink, "move", breaking)
    async with running(llama) as engine:
        with caplog.at_level(logging.WARNING, "hocket"):
            await engine.update_weights(transient(retrained))
        await assert_serves(engine, retrained)
    assert carriers[parcels.Linked] == 3 < carriers[CARRIERS["file"]]
    assert caplog.text.count("through host memory") == 1


@pytest.mark.exhaustive
async def test_a_link_joins_two_processes(shared_ray, llama, retrained, monkeypatch):
    sent = []
    ask = feed.Feed._ask

    async def with_room(self, said):
        sent.append(said)
        answer = await ask(self, said)
        if isinstance(answer, parcels.Site):
            answer.has_room = True
        return True if isinstance(said, parcels.Parcel) else answer

    monkeypatch.setattr(feed.Feed, "_ask", with_room)
    monkeypatch.setattr(device_ways, "card_of", lambda _: "a card")
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40_000)
    async with running(llama, executor="ray", tensor_parallel_size=2) as engine:
        for model in retrained, llama:
            await engine.update_weights(transient(model))
            await assert_serves(engine, model)
    assert kinds_of(sent) == {parcels.Linked}
    assert sum(isinstance(said, parcels.OpenLink) for said in sent) == 2


def kinds_of(sent):
    return {type(said.carrier) for said in sent if isinstance(said, parcels.Parcel)}


async def carriers_from_cards(old, new, monkeypatch, executor):
    sent = []
    ask = feed.Feed._ask
    monkeypatch.setattr(feed.Feed, "_ask", lambda f, said: sent.append(said) or ask(f, said))
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40_000)
    async with running(old, device="cuda", executor=executor, gpu_memory_utilization=0.3) as engine:
        for card in range(min(torch.cuda.device_count(), 2)):
            for model in new, old:
                await engine.update_weights(transient(model, f"cuda:{card}"))
                await assert_serves(engine, model)
    return kinds_of(sent)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
async def test_tensors_go_from_each_card_to_a_shard_in_this_process(llama, retrained, monkeypatch):
    assert await carriers_from_cards(llama, retrained, monkeypatch, "local") == {torch.Tensor}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
async def test_tensors_go_from_each_card_to_a_shard_on_ray(
    shared_ray, llama, retrained, monkeypatch
):
    """By IPC from the shard's own card, and by NCCL from another."""
    kinds = await carriers_from_cards(llama, retrained, monkeypatch, "ray")
    assert kinds and kinds <= {parcels.Shared, parcels.Linked}
