import asyncio
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from hocket import CheckpointError, Engine, EngineConfig, Result
from tests.support.checkpoints import edited
from tests.support.engines import greedy, prompt, running, until
from tests.support.processes import alive, beyond_loopback, family, named, ray_environment
from tests.support.reference import assert_greedy

ray = pytest.importorskip("ray")


def leftovers():
    groups = [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
    actors = ray._private.state.actors().values()
    kinds = "RayShard", "SchedulerActor", "GroupKeeper"
    ours = [actor for actor in actors if actor["ActorClassName"] in kinds]
    return groups + [actor for actor in ours if actor["State"] != "DEAD"]


def script(code, **environment):
    """A driver with a Ray of its own."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = os.environ | {"RAY_ADDRESS": "local"} | environment
    return subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True)


@pytest.mark.parametrize(
    "size",
    ["tensor_parallel_size", pytest.param("pipeline_parallel_size", marks=pytest.mark.exhaustive)],
)
async def test_shards_on_ray_match_the_reference_and_leave_nothing(shared_ray, llama, size):
    async with running(llama, executor="ray", micro_batching="on", **{size: 2}) as engine:
        results = await engine.complete([prompt(40), prompt(3)], greedy(8, logprobs=2))
        stats = await engine.stats()
        shards = [psutil.Process(shard.pid) for shard in stats.shards]
    for result in results:
        assert_greedy(llama, result)
    assert [(s.role, s.replica, s.rank) for s in stats.shards] == [("both", 0, 0), ("both", 0, 1)]
    assert stats["split_steps"] > 0
    assert ray.is_initialized()
    await until(lambda: not leftovers() and not alive(shards))


@pytest.mark.cuda
async def test_a_gpu_is_found_and_used(llama):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    size = min(torch.cuda.device_count(), 2)  # With two cards, this is NCCL inside graphs.
    settings = {"device": "auto", "tensor_parallel_size": size, "micro_batching": "on"}
    async with running(llama, executor="ray", **settings) as engine:
        assert engine.info.device == "cuda"
        for result in await engine.complete([prompt(90), prompt(3)], greedy(8, logprobs=2)):
            assert_greedy(llama, result)


@pytest.mark.cuda
@pytest.mark.parametrize("enforce_eager", [True, False])
async def test_attention_ranks_exchange_over_nccl(tiny, enforce_eager):
    """The ranks have uneven rows, and then one is idle."""
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = tiny("qwen3_moe")
    settings = {"data_parallel_size": 2, "micro_batching": "on", "enforce_eager": enforce_eager}
    async with running(model, executor="ray", device="cuda", **settings) as engine:
        params = [greedy(20, logprobs=2), greedy(4, logprobs=2), greedy(9, logprobs=2)]
        for result in await engine.complete([prompt(90), prompt(3), prompt(9)], params):
            assert_greedy(model, result)


@pytest.mark.exhaustive
async def test_a_killed_attention_rank_loses_no_stream_of_any_rank(shared_ray, tiny):
    model = tiny("deepseek_v32")
    async with running(model, executor="ray", data_parallel_size=2) as engine:
        victim = psutil.Process((await engine.stats()).shards[1].pid)
        streams = [engine.generate(prompt(9 + index), greedy(400)) for index in range(4)]
        firsts = await asyncio.gather(*map(anext, streams))
        victim.kill()
        for first, stream in zip(firsts, streams, strict=True):
            result = Result.of([first] + [chunk async for chunk in stream])
            assert len(result.token_ids) == 400
            assert_greedy(model, result)
        assert (await engine.stats()).migrations == 4


async def test_a_failure_while_loading_leaves_nothing(shared_ray, llama, tmp_path):
    with pytest.raises(CheckpointError, match=r"^\S+ lacks the tensor model\.layers\.2\.\S+$"):
        async with Engine(EngineConfig(edited(llama, tmp_path, num_hidden_layers=3))):
            pass
    await until(lambda: not leftovers())


async def test_giving_up_on_a_start_leaves_nothing(shared_ray, llama):
    starting = asyncio.create_task(Engine(EngineConfig(llama)).__aenter__())
    await until(lambda: len(leftovers()) == 3)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    await until(lambda: not leftovers())


@pytest.mark.exhaustive
def test_streams_survive_a_stopped_and_a_killed_shard(tmp_path):
    command = [sys.executable, Path(__file__).parents[3] / "scripts/fault_test.py", "--kills", "2"]
    command += ["--layouts", "pools", "--stops", "1", "--stuck-timeout", "4"]
    command += ["--models", "dense", "--workers", "forked", "--most-pause", "60"]
    command += ["--ledger", tmp_path / "ledger"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "0 failure(s)" in done.stdout
    assert "1 stops, 1 kills" in done.stdout


def test_a_group_stays_on_one_node_where_it_fits():
    from hocket.actors.hosts.ray_placement import Inventory, plan_group

    def plan(nodes, addable=(), **settings):
        config = EngineConfig("model", tensor_parallel_size=4, **settings)
        return plan_group(config, Inventory([{"CPU": 8}, *nodes], [(kind, 1) for kind in addable]))

    small, large = {"GPU": 2, "accelerator_type:L4": 1}, {"GPU": 8, "accelerator_type:H100": 1}
    assert "GPU" not in plan([])[0]
    assert "GPU" not in plan([large], device="cpu")[0]
    assert plan([small, large]) == ({"GPU": 1}, "STRICT_PACK")
    assert plan([], [large]) == ({"GPU": 1}, "STRICT_PACK")
    assert plan([small, small]) == ({"GPU": 1}, "PACK")
    assert plan([small, large], accelerator_type="L4") == (
        {"GPU": 1, "accelerator_type:L4": 0.001},
        "PACK",
    )


def test_a_pipeline_crosses_nodes_between_its_stages():
    from hocket.actors.hosts.ray_placement import Inventory, _bundled, plan_group

    def shards_in_a_bundle(*gpus, ranks=1):
        layout = {"tensor_parallel_size": 4, "data_parallel_size": ranks}
        config = EngineConfig("model", pipeline_parallel_size=2, **layout)
        inventory = Inventory([{"GPU": count} for count in gpus], [])
        return _bundled(config, inventory, *plan_group(config, inventory))

    assert shards_in_a_bundle(6, 6) == 4
    assert shards_in_a_bundle(2, 2, 2, 2) == 1
    assert shards_in_a_bundle(8, 8, ranks=2) == 8
    assert shards_in_a_bundle(8, 8, 8, 8, ranks=4) == 4


def test_an_autoscalers_limit_counts_the_nodes_that_it_already_runs():
    from hocket.actors.hosts.ray_placement import Inventory

    gpu = {"GPU": 1}
    assert Inventory([gpu], [(gpu, 1), (gpu, 1)]).addable(gpu) == 1
    assert Inventory([gpu, gpu], [(gpu, 2)]).addable(gpu) == 0
    assert Inventory([gpu], []).addable(gpu) == 0


@pytest.mark.parametrize(
    ("isolated", "devices"), [(True, "cuda:0 cuda:0"), (False, "cuda:0 cuda:1")]
)
@pytest.mark.exhaustive
def test_ranks_use_the_gpus_they_are_given_and_a_shortage_is_counted(isolated, devices):
    code = """
        import os, ray, uvloop
        from hocket import EngineConfig, EngineError
        from hocket.actors.hosts import ray_actors, ray_cluster, ray_placement
        from hocket.actors.names import ReplicaName

        async def main():
            ray_placement.GRACE_SECONDS = 1
            async with ray_cluster.Cluster.connected(num_gpus=2):
                config = EngineConfig("m", tensor_parallel_size=2)
                assert [ray_actors.room(c) for c in (EngineConfig("m"), config)] == [2, 1]
                async with ray_actors.place(config, b"", (config.shards,), ReplicaName()) as placed:
                    print(*sorted(location.device for location in placed.locations))
                    look = lambda _: os.environ["CUDA_VISIBLE_DEVICES"].split(",")
                    seen = [await shard.call("__ray_call__", look) for shard in placed.shards]
                    print(*sorted(ids[int(s.device[5:])] for ids, s in zip(seen, placed.locations)))
                try:
                    config = EngineConfig("m", tensor_parallel_size=3)
                    async with ray_actors.place(config, b"", (config.shards,), ReplicaName()):
                        pass
                except EngineError as error:
                    print(error)

        uvloop.run(main())
    """
    keep = {} if isolated else {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    output, _ = script(code, CUDA_VISIBLE_DEVICES="2,3", **keep).communicate(timeout=120)
    assert output.splitlines()[:2] == [devices, "2 3"]
    assert "need 3 GPU, but the Ray cluster has 2 free" in output


def test_a_private_ray_keeps_to_loopback_and_ends_with_its_engine_or_its_driver(llama, tmp_path):
    code = f"""
        import os, ray, uvloop
        from hocket import Engine, EngineConfig

        async def main():
            before = dict(os.environ)
            for size in (1, 2):
                config = EngineConfig({llama!r}, device="cpu", tensor_parallel_size=size)
                async with Engine(config) as engine:
                    await engine.complete([[5]])
                    input(f"{{dict(os.environ) == before}}\\n")
                input(f"{{dict(os.environ) == before}}\\n")

        uvloop.run(main())
    """
    unsafe = {
        "TMPDIR": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_AUTH_MODE": "disabled",
        "NCCL_SOCKET_IFNAME": "eth0",
    }
    with script(code, **unsafe) as driver:
        try:
            assert driver.stdout.readline() == "True\n"
            _, *first = family(driver.pid)
            environment = named(first, "raylet").environ()
            folder = Path(environment["RAY_TMPDIR"])
            assert environment["NCCL_SOCKET_IFNAME"] == "lo"
            assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
            assert (environment["RAY_USAGE_STATS_ENABLED"], environment["RAY_AUTH_MODE"]) == (
                "0",
                "token",
            )
            print(file=driver.stdin, flush=True)
            assert driver.stdout.readline() == "True\n"
            assert not folder.exists()
            assert not alive(psutil.wait_procs(first, timeout=15)[1])

            print(file=driver.stdin, flush=True)
            assert driver.stdout.readline() == "True\n"
            second = family(driver.pid)
            folder = Path(named(second, "raylet").environ()["RAY_TMPDIR"])
            assert beyond_loopback(second) == []
        finally:
            driver.kill()
    assert not alive(psutil.wait_procs(second, timeout=30)[1])
    assert not folder.exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("end", ["ray.kill", "out of scope", "SIGKILL", "task"])
async def test_an_engine_in_an_actor_or_a_task_is_given_back_with_it(shared_ray, llama, end):
    config = EngineConfig(llama, device="cpu")

    @ray.remote(num_cpus=0)
    class Owner:
        async def open(self):
            self.engine = await Engine(config).__aenter__()
            return os.getpid()

    @ray.remote(num_cpus=0, max_retries=0)
    def task():
        async def die():
            async with Engine(config):
                os._exit(1)

        asyncio.run(die())

    if end == "task":
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            await task.remote()
    else:
        owner = Owner.remote()
        pid = await owner.open.remote()
        assert len(leftovers()) == 4
        if end == "ray.kill":
            ray.kill(owner)
        elif end == "SIGKILL":
            psutil.Process(pid).kill()
        else:
            del owner
    await until(lambda: not leftovers(), 25)
    for actor in ray._private.state.actors().values():
        if actor["ActorClassName"] == "GroupKeeper":  # Any other end is printed as a crash.
            assert "ray.kill" in str(actor["DeathCause"])


@pytest.mark.exhaustive
def test_a_forked_child_harms_nothing_and_a_dead_gcs_fails_requests(llama):
    code = f"""
        import os, sys, psutil, uvloop
        from hocket import Engine, EngineConfig, EngineError
        from tests.support.processes import alive, family, named

        async def kill_shard_and_ask():
            psutil.Process((await engine.stats()).shards[0].pid).kill()
            try:
                print(">", len(await engine.complete([[5]])))
            except EngineError as error:
                print(">", error)

        config = EngineConfig({llama!r}, device="cpu")
        loop = uvloop.new_event_loop()
        engine = loop.run_until_complete(Engine(config).__aenter__())
        if not os.fork():
            sys.exit(7)
        print(">", os.waitstatus_to_exitcode(os.wait()[1]))
        loop.run_until_complete(kill_shard_and_ask())
        _, *processes = family(os.getpid())
        named(processes, "gcs_server").kill()
        loop.run_until_complete(kill_shard_and_ask())
        loop.run_until_complete(engine.close())
        print(">", alive(psutil.wait_procs(processes, 20)[1]))
    """
    with script(code) as driver:
        try:
            output, _ = driver.communicate(timeout=220)
        finally:
            driver.kill()
    printed = [line[2:] for line in output.splitlines() if line.startswith("> ")]  # Ray prints too.
    child, served, failure, left = printed
    assert (child, served, left, driver.returncode) == ("7", "1", "[]", 0)
    assert "Ray's gcs_server has died" in failure


@pytest.mark.exhaustive
async def test_killing_a_driver_frees_the_cluster_that_it_joined(shared_ray, llama):
    code = f"""
        import uvloop
        from hocket import Engine, EngineConfig

        async def main():
            async with Engine(EngineConfig({llama!r}, device="cpu")):
                input("ready\\n")

        uvloop.run(main())
    """
    joining = ray_environment() | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with script(code, **joining) as driver:
        try:
            assert driver.stdout.readline() == "ready\n"
            assert len(leftovers()) == 3
        finally:
            driver.kill()
    await until(lambda: not leftovers())


@pytest.mark.exhaustive
def test_shards_import_nothing_from_a_checkpoint_that_is_the_working_folder(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "checkpoint")
    (folder / "numba.py").write_text("raise RuntimeError('code in the checkpoint ran')")
    program = tmp_path / "program.py"
    code = """
        import asyncio
        from hocket import Engine, EngineConfig, SamplingParams

        async def main():
            async with Engine(EngineConfig(".", device="cpu", executor="ray")) as engine:
                (result,) = await engine.complete([[1, 2, 3]], SamplingParams(max_tokens=1))
                print(len(result.token_ids))

        asyncio.run(main())
    """
    program.write_text(textwrap.dedent(code))
    environment = os.environ | {"RAY_ADDRESS": "local"}
    output = subprocess.check_output([sys.executable, program], cwd=folder, env=environment)
    assert output.split()[-1] == b"1"
