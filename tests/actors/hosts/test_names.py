"""What Ray calls a replica's actors and its placement group."""

import re

import pytest

from hocket import EngineConfig
from hocket.actors.names import RayNames, ReplicaName
from tests.support.engines import running

ray = pytest.importorskip("ray")


def live_names(model):
    """Of the actors and of the groups, without their random ends."""
    actors = [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)]
    groups = ray.util.placement_group_table().values()
    groups = [group["name"] for group in groups if group["state"] != "REMOVED"]
    return [
        sorted(name.rpartition(":")[0] for name in names if name.startswith(f"hocket:{model}:"))
        for names in (actors, groups)
    ]


@pytest.mark.parametrize("model", ["org/model", "/a b/c:d\n", "\udc80模型", "x" * 5000])
def test_any_model_gives_a_short_name_that_is_new_at_each_start(model):
    first, second = (RayNames(model, ReplicaName(3, "prefill")).actor("shard-1") for _ in range(2))
    assert re.fullmatch(r"hocket:[\w./-]{1,64}:prefill-3:shard-1:\w+", first)
    assert first.encode() != second.encode()


async def test_an_engines_actors_and_group_name_its_model(shared_ray, llama):
    async with running(llama, executor="ray", served_model_name="org/my model"):
        replica = "hocket:org/my_model:replica-0"
        actors = [f"{replica}:scheduler", f"{replica}:shard-0"]
        assert live_names("org/my_model") == [actors, [replica]]


async def test_owners_of_one_model_share_a_namespace_and_name_their_keepers(shared_ray, capfd):
    @ray.remote(num_cpus=0)
    def reserve_twice():
        import asyncio

        from hocket.actors.hosts.ray_placement import reserve

        async def names_meanwhile():
            config = EngineConfig("kept", device="cpu")
            first, second = (RayNames(config.name, ReplicaName(2, "decode")) for _ in range(2))
            async with reserve(config, first, 1), reserve(config, second, 1):
                actors = ray.util.list_named_actors(all_namespaces=True)
                return [each["name"] for each in actors if ":kept:" in each["name"]]

        return asyncio.run(names_meanwhile())

    names = await reserve_twice.remote()
    assert [name.rpartition(":")[0] for name in names] == ["hocket:kept:decode-2:keeper"] * 2
    groups = [group["name"] for group in ray.util.placement_group_table().values()]
    assert sum(name.startswith("hocket:kept:decode-2:") for name in groups) == 2
    assert "anonymous namespace" not in capfd.readouterr().err
