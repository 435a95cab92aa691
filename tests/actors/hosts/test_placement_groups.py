"""Shards in a caller's placement group, and on shares of a GPU."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from hocket import Engine, EngineConfig, EngineError, Result
from hocket.actors.hosts.bundles import Bundle, ReplicaBundles, shard_bundles
from tests.support.engines import greedy, prompt, running, until
from tests.support.reference import assert_greedy

ray = pytest.importorskip("ray")

CARD = {"GPU": 1, "CPU": 4}


def taken(resources, shards=1, nodes=None, **settings):
    config = EngineConfig("model", placement_group="group", **settings)
    bundles = list(map(Bundle, resources, nodes or "a" * len(resources)))
    return shard_bundles(config, bundles, shards)


def shards_by_bundle(group):
    """The names of the live shards in each of its bundles."""
    found = {}
    for actor in ray._private.state.actors().values():
        if actor["ActorClassName"] == "RayShard" and actor["State"] == "ALIVE":
            handle = ray.get_actor(actor["Name"])
            assigned = handle.__ray_call__.remote(
                lambda _: list(ray._private.worker.global_worker.core_worker.resource_ids())
            )
            for name in ray.get(assigned):
                parts = name.split("_")
                if len(parts) == 4 and parts[3] == group.id.hex():
                    found[int(parts[2])] = ":".join(actor["Name"].split(":")[-3:-1])
    return found


def test_shards_take_the_bundles_in_order_and_node_by_node():
    assert taken([{"CPU": 1}, CARD, CARD], gpus_per_shard=0.2) == [1, 2]
    assert taken([CARD] * 4, nodes="abab") == [0, 2, 1, 3]
    assert taken([{"GPU": 2}, CARD], gpus_per_shard=0.6) == [0, 0, 1]
    assert taken([{"GPU": 0.5}, {"GPU": 0.25}], gpus_per_shard=0.5) == [0]
    assert taken([{"CPU": 2}, {"CPU": 0.5}, {"CPU": 3}]) == [0, 1, 2, 0, 2, 2]
    assert taken([{"GPU": 1}] * 2, device="cpu") == [0, 1]
    assert taken([CARD] * 4, placement_group_bundles=[3, 1]) == [3, 1]


@pytest.mark.parametrize(
    ("resources", "settings", "message"),
    [
        ([CARD], {}, "room for 1 shard.*must hold 2"),
        ([{"CPU": 1}], {}, "room for 1 shard.*each of its CPUs"),
        ([{"CPU": 8}] * 2, {"device": "cuda"}, "room for 0 shard"),
        ([{"GPU": 2}], {"gpus_per_shard": 0.5}, "on one card"),
        ([{"GPU": 0.5}] * 2, {"gpus_per_shard": 0.5}, "room for 0 shard"),
        ([CARD] * 2, {"placement_group_bundles": [1, 1]}, "bundle 1 .* room for 1 shard"),
        ([CARD] * 2, {"placement_group_bundles": [1, 2]}, "names bundle 2.* only 2"),
        ([CARD] * 2, {"placement_group_bundles": [1]}, "an item for each"),
    ],
)
def test_a_group_that_cannot_keep_two_ranks_apart_is_refused(resources, settings, message):
    with pytest.raises(EngineError, match=message):
        taken(resources, 2, tensor_parallel_size=2, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"placement_group": "g", "executor": "local"}, 'needs executor="ray"'),
        ({"placement_group": "g", "accelerator_type": "L4"}, "accelerator_type"),
        ({"placement_group": 3}, "placement_group cannot be 3"),
        ({"placement_group_bundles": [0]}, "needs placement_group"),
        ({"gpus_per_shard": 0.6, "engine": "vllm", "tensor_parallel_size": 2}, "must be 1"),
    ],
)
def test_settings_that_cannot_place_shards_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig("model", **settings)


def test_a_replica_keeps_its_bundles_until_it_is_removed():
    bundles = ReplicaBundles([0, 2, 1, 3, 4])
    assert [bundles.take(each, 2, {0, 1}) for each in (0, 1, 1, 0)] == [
        (0, 2),
        (1, 3),
        (1, 3),
        (0, 2),
    ]
    with pytest.raises(EngineError, match="room for 1 more"):
        bundles.take(2, 2, {0, 1, 2})
    assert bundles.take(3, 2, {1, 3}) == (0, 2)


def test_shares_are_counted_card_by_card_and_ranks_get_more_than_half():
    from hocket.actors.hosts.ray_placement import Inventory, plan_group

    def plan(**settings):
        config = EngineConfig("model", gpus_per_shard=0.4, **settings)
        return plan_group(config, Inventory([{"GPU": 2}] * 2, []))

    assert plan() == ({"GPU": 0.4}, "STRICT_PACK")
    assert plan(tensor_parallel_size=3) == ({"GPU": 0.501}, "PACK")
    assert plan(prefill_replicas=1, decode_replicas=1)[0] == {"GPU": 0.501}
    assert Inventory([], [({"GPU": 2}, 1)]).addable({"GPU": 0.4}) == 4


async def test_a_group_that_cannot_serve_is_an_error_and_stays(shared_ray, llama, monkeypatch):
    monkeypatch.setattr("hocket.actors.hosts.ray_given_group.GRACE_SECONDS", 0.3)

    async def refused(group, message, **settings):
        with pytest.raises(EngineError, match=message):
            async with Engine(EngineConfig(llama, placement_group=group, **settings)):
                pass

    small = ray.util.placement_group([{"CPU": 0.01}], name="small")
    huge = ray.util.placement_group([{"CPU": 9999}])
    try:
        await refused("small", "room for 1 shard", replicas=2)
        await refused(huge, "is not ready")
        await refused("other", "no placement group with the name or id 'other'")
        assert ray.util.placement_group_table(small)["state"] == "CREATED"
    finally:
        for group in small, huge:
            ray.util.remove_placement_group(group)
    await refused(small.id.hex(), "has been removed")
    await refused("small", "has been removed")


@pytest.mark.exhaustive
async def test_a_replacement_returns_to_its_bundle_until_the_group_is_removed(shared_ray, llama):
    from tests.support import adapters

    made = adapters.make(llama)
    group = ray.util.placement_group([{"CPU": 0.01}] * 3)
    settings = {"placement_group": group, "placement_group_bundles": [2, 1]}
    settings |= {"enable_lora": True, "lora_modules": {"one": made.folder}}
    async with running(llama, executor="ray", **settings) as engine:
        assert shards_by_bundle(group) == {2: "replica-0:shard-0"}
        victim = psutil.Process((await engine.stats()).shards[0].pid)
        stream = engine.generate(prompt(9), greedy(400, lora="one"))
        first = await anext(stream)
        victim.kill()
        await engine.unload_lora("one")
        assert_greedy(made.merged, Result.of([first, *[chunk async for chunk in stream]]))
        await engine.add_replica()
        assert shards_by_bundle(group) == {2: "replica-0:shard-0", 1: "replica-1:shard-0"}
        with pytest.raises(EngineError, match="room for 0 more"):
            await engine.add_replica()
        await engine.remove_replica(1)
        assert ray.util.placement_group_table(group)["state"] == "CREATED"
        ray.util.remove_placement_group(group)
        await until(lambda: not engine.ready)
        with pytest.raises(EngineError, match="has been removed"):
            await engine.complete([[5]])


@pytest.mark.exhaustive
def test_shards_share_cards_with_a_trainer_and_never_with_another_rank():
    code = """
        import ray, uvloop
        from contextlib import AsyncExitStack
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InBundle
        from hocket import EngineConfig, EngineError
        from hocket.actors.hosts import ray_actors, ray_cluster, ray_given_group
        from hocket.actors.names import ReplicaName

        @ray.remote(num_cpus=0)
        class Trainer:
            def card(self):
                return ray.get_gpu_ids()[0]

        async def cards(stack, **settings):
            config = EngineConfig("m", **settings)
            placing = ray_actors.place(config, b"", (config.shards,), ReplicaName())
            try:
                placed = await stack.enter_async_context(placing)
            except EngineError as error:
                return str(error)
            look = lambda _: ray.get_gpu_ids()[0]
            seen = [await shard.call("__ray_call__", look) for shard in placed.shards]
            return seen, placed.locations[0].memory_share

        async def main():
            ray_given_group.GRACE_SECONDS = 3
            async with ray_cluster.Cluster.connected(num_gpus=2):
                assert ray_actors.room(EngineConfig("m", gpus_per_shard=0.4)) == 4
                async with AsyncExitStack() as stack:
                    seen, share = await cards(stack, gpus_per_shard=0.25, tensor_parallel_size=2)
                    assert (sorted(seen), share) == (["2", "3"], 0.25)
                    assert (await cards(stack, gpus_per_shard=0.4))[1] == 0.4
                    # 0.598 is free, but on two cards.
                    assert "0.55 of one card" in await cards(stack, gpus_per_shard=0.55)

                group = ray.util.placement_group([{"GPU": 1}] * 2)
                trainers = [
                    Trainer.options(num_gpus=0.6, scheduling_strategy=InBundle(group, i)).remote()
                    for i in range(2)
                ]
                theirs = [await trainer.card.remote() for trainer in trainers]
                beside = {"placement_group": group, "tensor_parallel_size": 2}
                for _ in range(2):
                    async with AsyncExitStack() as stack:
                        assert await cards(stack, gpus_per_shard=0.4, **beside) == (theirs, 1)
                async with AsyncExitStack() as stack:
                    error = await cards(stack, **beside)
                    assert "in bundle 0 of the placement group, but other actors leave 0.4" in error
                assert [await trainer.card.remote() for trainer in trainers] == theirs

        uvloop.run(main())
    """
    environment = os.environ | {"RAY_ADDRESS": "local", "CUDA_VISIBLE_DEVICES": "2,3"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
