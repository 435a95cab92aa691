"""The Serve application and batch jobs on a cluster that the user runs."""

import asyncio
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import aiohttp
import pytest
import yaml
from safetensors.torch import load_file

from hocket import Client, Engine, EngineConfig, EngineError, InvalidRequestError, Result
from hocket.actors.tasks import cancel
from hocket.bench.server import free_port
from hocket.cli.main import build_parser
from tests.support import adapters, reference
from tests.support.checkpoints import edited
from tests.support.clusters import command, groups, is_up
from tests.support.engines import greedy, is_idle, prompt, stats_when, until, whole

ray = pytest.importorskip("ray")
serve = pytest.importorskip("ray.serve")

ROOT = Path(__file__).parents[3]


async def read_all(client, body):
    await client.post("/v1/completions", body)


@pytest.fixture(scope="module")
async def port(shared_ray):
    yield free_port()
    await serve.shutdown_async()


def test_targets_follow_the_engines_capacity():
    from hocket.serve.app import build_app, deployment_options

    options = deployment_options(EngineConfig("m", max_num_seqs=100), {"num_replicas": "auto"})
    assert options["max_ongoing_requests"] > 100 + 4096
    assert options["autoscaling_config"] == {"target_ongoing_requests": 75}
    assert "node:__internal_head__" in options["deployment_actors"][0].actor_options["resources"]
    with pytest.raises(ValueError, match="tensor_parallel"):
        build_app({"model": "m", "tensor_parallel": 2})


def test_the_kuberay_manifest_holds_the_example():
    manifest = yaml.safe_load((ROOT / "docs/examples/kuberay.yaml").read_text())
    example = yaml.safe_load((ROOT / "docs/examples/serve.yaml").read_text())
    assert (
        yaml.safe_load(manifest["spec"]["serveConfigV2"])["applications"] == example["applications"]
    )


@pytest.mark.exhaustive
async def test_the_yaml_example_scales_up_and_down_under_load_across_updates(
    port, llama, retrained, tmp_path
):
    config = yaml.safe_load((ROOT / "docs/examples/serve.yaml").read_text())
    config["http_options"]["port"] = port
    args = config["applications"][0]["args"]
    (tmp_path / "key").write_text("admin\n")
    args |= {"model": llama, "device": "cpu", "max_num_seqs": 2}
    args["admin_key_file"] = str(tmp_path / "key")
    quick = {
        "upscale_delay_s": 0,
        "downscale_delay_s": 1,
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
    }
    args["deployment_config"]["autoscaling_config"] |= quick
    (tmp_path / "serve.yaml").write_text(yaml.dump(config))
    deployed = command("serve", "deploy", tmp_path / "serve.yaml")
    assert deployed.returncode == 0, deployed.stdout + deployed.stderr

    weights, results, users = [llama, retrained, llama], [], 0

    async def user(index):
        while index < users:
            floor = version
            results.append(await whole(client.generate(prompt(20, index), greedy(40))))
            assert results[-1].weights_version >= floor

    async with Client(f"http://127.0.0.1:{port}", "admin") as client, asyncio.TaskGroup() as load:
        async with asyncio.timeout(90):
            while not await is_up(client):
                await asyncio.sleep(0.5)
        for stream in False, True:  # A client's leaving must get through Serve's proxy.
            body = {
                "prompt": [5],
                "n": 100,
                "max_tokens": 500,
                "ignore_eos": True,
                "stream": stream,
            }
            leaver = asyncio.create_task(read_all(client, body))
            await stats_when(client, lambda stats: stats.waiting)
            leaver.cancel()
            await stats_when(client, is_idle, 5)
        version = await client.update_weights(retrained)  # The second replica must catch up.
        users = 4
        for index in range(users):
            load.create_task(user(index))
        two = await stats_when(client, lambda stats: len(stats.shards) == 2, 90)
        assert (two.weights_version, [shard.replica for shard in two.shards]) == (1, [0, 1])
        version = await client.update_weights(llama)
        assert (await client.stats()).weights_version == 2
        assert (await client._get("/metrics")).count(b"\nhocket_weights_version{") == 2
        await asyncio.sleep(2)
        users = 1
        await stats_when(client, lambda stats: len(stats.shards) == 1, 90)
        users = 0
    assert {result.weights_version for result in results} == {1, 2}
    for result in {
        (r.weights_version, *r.prompt_token_ids, *r.token_ids): r for r in results
    }.values():
        reference.assert_greedy(weights[result.weights_version], result)
    await asyncio.to_thread(serve.delete, "hocket")
    await until(lambda: not groups())


async def test_it_composes_by_handle_and_outlives_a_shard(port, llama, retrained):
    from hocket.serve import build_app

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Front:
        def __init__(self, llm):
            self.llm = llm

        async def ask(self, ids, params):
            return [
                chunk async for chunk in self.llm.options(stream=True).generate.remote(ids, params)
            ]

        async def call(self, method, *args):
            return await getattr(self.llm, method).remote(*args)

    await asyncio.to_thread(serve.start, http_options={"port": port})
    app = Front.bind(build_app({"model": llama, "device": "cpu"}))
    front = await asyncio.to_thread(serve.run, app, name="composed", route_prefix=None)
    reference.assert_greedy(llama, Result.of(await front.ask.remote(prompt(9), greedy(5))))
    assert await front.call.remote("update_weights", retrained) == 1
    os.kill((await front.call.remote("stats")).shards[0].pid, signal.SIGKILL)
    (result,) = await front.call.remote("complete", [prompt(9)], greedy(5))
    assert result.weights_version == 1
    reference.assert_greedy(retrained, result)
    await asyncio.to_thread(serve.delete, "composed")
    await until(lambda: not groups())


@pytest.mark.exhaustive
async def test_with_room_to_spare_a_new_setting_stalls_no_request(port, llama):
    from hocket.serve import build_app

    def deploy(**settings):
        app = build_app(settings | {"model": llama, "device": "cpu"})
        return asyncio.to_thread(serve.run, app, name="surged")

    await asyncio.to_thread(serve.start, http_options={"port": port})
    await deploy()
    changing = asyncio.create_task(deploy(max_num_seqs=3))
    async with Client(f"http://127.0.0.1:{port}", max_retries=0) as client:
        while not changing.done():
            replicas = (await asyncio.to_thread(serve.status)).applications["surged"].deployments
            assert replicas["Hocket"].replica_states.get("RUNNING")
            reference.assert_greedy(llama, await whole(client.generate(prompt(9), greedy(2))))
            await asyncio.sleep(0.2)
        await changing
        assert (await client.model())["capacity"] == 3
    await asyncio.to_thread(serve.delete, "surged")


@pytest.mark.exhaustive
@pytest.mark.parametrize("serves_own", [{}, {"max_ongoing_requests": 1, "max_queued_requests": 1}])
async def test_every_429_has_openais_body_and_one_id(port, llama, serves_own):
    from hocket.serve import build_app

    settings = {"model": llama, "device": "cpu", "max_num_seqs": 1, "max_waiting_seqs": 0}
    await asyncio.to_thread(serve.start, http_options={"port": port})
    app = build_app(settings | {"deployment_config": serves_own})
    await asyncio.to_thread(serve.run, app, name="full")

    async def post():
        body = {"prompt": [5], "max_tokens": 400, "ignore_eos": True}
        async with http.post("/v1/completions", json=body) as reply:
            assert len(reply.headers.getall("X-Request-Id")) == 1
            error = (await reply.json()).get("error", {})
            return reply.status, error.get("code"), reply.headers.get("Retry-After")

    pool = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=pool) as http:
        replies = await asyncio.gather(*(post() for _ in range(300)))
    assert set(replies) == {(200, None, None), (429, "overloaded", "1")}
    await asyncio.to_thread(serve.delete, "full")


@pytest.mark.exhaustive
async def test_a_new_setting_waits_for_the_device_of_a_draining_replica(port, llama):
    from hocket.actors.hosts.ray_placement import _CPU_SHARE, GRACE_SECONDS
    from hocket.serve import build_app

    def deploy(**settings):
        settings |= {"model": llama, "device": "cpu", "stuck_timeout": 600}
        options = {"ray_actor_options": {"num_cpus": 0}, "max_constructor_retry_count": 1}
        app = build_app(settings | {"deployment_config": options})
        return asyncio.to_thread(serve.run, app, name="changed", route_prefix=None)

    await asyncio.to_thread(serve.start, http_options={"port": port})
    # This leaves room for one shard.
    rest = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - 1.5 * _CPU_SHARE}])
    try:
        old = await deploy()
        shard = (await old.stats.remote()).shards[0].pid
        os.kill(shard, signal.SIGSTOP)
        try:
            open_request = old.complete.remote([prompt(9)], greedy(5))
            changing = asyncio.create_task(deploy(max_num_seqs=3))
            await until(lambda: any(group["state"] == "PENDING" for group in groups()), 120)
            await asyncio.sleep(GRACE_SECONDS + 3)
        finally:
            os.kill(shard, signal.SIGCONT)
        reference.assert_greedy(llama, (await open_request)[0])
        new = await changing
        assert (await new.stats.remote()).shards[0].pid != shard
        serving = (await new.stats.remote()).shards
        pools = {"prefill_replicas": 1, "decode_replicas": 1}
        for larger in {"tensor_parallel_size": 2}, {"replicas": 2}, pools:
            with pytest.raises(RuntimeError):  # Even the old replica's device would not be enough.
                await deploy(**larger)
            assert (await new.stats.remote()).shards == serving
        with pytest.raises(EngineError, match="no autoscaler can add enough"):  # None is draining.
            await Engine(EngineConfig(llama, device="cpu")).__aenter__()
    finally:
        ray.util.remove_placement_group(rest)
        await asyncio.to_thread(serve.delete, "changed")


@pytest.mark.exhaustive
async def test_a_deployment_that_fails_while_loading_says_why_and_leaves_nothing(
    port, llama, tmp_path
):
    def living():
        return {
            key: a["ActorClassName"]
            for key, a in ray._private.state.actors().items()
            if a["State"] != "DEAD"
        }

    before = living()  # Ray Data keeps some for good.
    broken = edited(llama, tmp_path, num_hidden_layers=3)
    arguments = build_parser().parse_args(["serve", broken, "--device", "cpu", "--port", "0"])
    with pytest.raises(EngineError, match=r"^\S+ lacks the tensor model\.layers\.2\.\S+$"):
        await arguments.run(arguments)
    await until(lambda: not groups())
    assert {name for key, name in living().items() if key not in before} <= {
        "ServeController",
        "ProxyActor",
    }


@pytest.fixture
def recorded_address(shared_ray):
    """As `ray start` leaves it. Without it, a job joins any Ray that runs on this machine."""
    node = ray._private.worker._global_node
    ray._private.utils.write_ray_address(node.gcs_address, node._ray_params.temp_dir)
    yield
    ray._common.utils.reset_ray_address(node._ray_params.temp_dir)


@pytest.mark.exhaustive
def test_a_batch_runs_as_a_ray_job_and_never_writes_where_ray_will_delete(
    recorded_address, llama, tmp_path
):
    row = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "hi"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))

    def submit(output):
        job = [sys.executable, "scripts/batch_job.py", llama, "--device", "cpu"]
        files = ["-i", f"file://{tmp_path}/in.jsonl", "-o", output]
        return command("ray", "job", "submit", "--working-dir", ".", "--", *job, *files)

    lost = submit("out.jsonl")
    assert lost.returncode != 0 and "would be lost" in lost.stdout
    done = submit(tmp_path / "out.jsonl")
    assert done.returncode == 0 and "1 rows: 1 succeeded" in done.stdout, done.stdout
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["status_code"] == 200


@pytest.mark.exhaustive
async def test_adapters_uploads_and_sleep_reach_a_replica_that_starts_later(
    port, llama, retrained, tmp_path
):
    from hocket.serve import build_app

    poet, bard = (adapters.make(retrained, seed=seed) for seed in (0, 1))
    folder = shutil.copytree(poet.folder, tmp_path / "poet")
    (tmp_path / "key").write_text("admin")
    settings = {"model": llama, "device": "cpu", "executor": "local", "enforce_eager": True}
    settings |= {"enable_lora": True, "lora_modules": [f"poet={folder}"]}
    app = build_app({"models": [settings], "admin_key_file": str(tmp_path / "key")})
    await asyncio.to_thread(serve.start, http_options={"port": port})
    await asyncio.to_thread(serve.run, app, name="tuned")
    shutil.rmtree(folder)

    def ask(lora):
        return whole(client.generate(prompt(9), greedy(5, lora=lora, logprobs=0)))

    async with Client(f"http://127.0.0.1:{port}", "admin") as client:
        tensors = load_file(f"{bard.folder}/adapter_model.safetensors")
        config = json.loads(Path(bard.folder, "adapter_config.json").read_text())
        await client.load_lora("bard", tensors, config=config)
        with pytest.raises(InvalidRequestError, match="lora_name: 'bard' is loaded already"):
            await client.post(
                "/v1/load_lora_adapter", {"lora_name": "bard", "lora_path": poet.folder}
            )
        await client.sleep(2)
        assert await client.update_weights(load_file(f"{retrained}/model.safetensors")) == 1
        first = (await client.stats()).shards[0].pid
        os.kill(first, signal.SIGKILL)
        await stats_when(client, lambda s: s.shards and s.shards[0].pid != first, 120)
        assert await client.is_sleeping()
        await client.wake_up()
        for lora, expected in (None, retrained), ("poet", poet.merged), ("bard", bard.merged):
            reference.assert_greedy(expected, await ask(lora))
        listed = json.loads(await client._get("/v1/models"))["data"]
        assert [(card["id"], card["root"], card["parent"]) for card in listed[1:]] == [
            ("poet", str(folder), llama),
            ("bard", None, llama),
        ]
        await client.sleep()
        waiting = asyncio.create_task(ask("poet"))
        await stats_when(client, lambda stats: stats.waiting)
        await asyncio.wait_for(asyncio.to_thread(serve.delete, "tuned"), 60)
        await cancel(waiting)
