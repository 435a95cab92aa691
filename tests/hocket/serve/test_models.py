"""Several models behind one URL."""

import asyncio
import json
import os
import shutil
import signal

import aiohttp
import openai
import pytest
import ray
import yaml
from ray import serve

from hocket import Client, EngineError, InvalidRequestError, Result, SamplingParams
from hocket.bench.server import free_port
from hocket.cli.main import build_parser, main
from hocket.cli.serve import model_configs
from hocket.serve import build_app
from hocket.serve.arguments import read_models, read_origins
from tests.support import reference
from tests.support.checkpoints import edited
from tests.support.clusters import ROOT, command, groups, is_up
from tests.support.engines import greedy, is_idle, prompt, running, stats_when, until, whole
from tests.support.servers import serving
from tests.support.sites import listening


def test_the_other_arguments_are_each_models_defaults():
    listed = [{"model": "a"}, {"model": "b", "dtype": "auto", "deployment_config": {"y": 3}}]
    shared = {"dtype": "float32", "deployment_config": {"x": 1, "y": 2}}
    for models in listed, json.dumps(listed):
        first, second = read_models(shared | {"models": models})
        assert (first.config.dtype, first.deployment) == ("float32", {"x": 1, "y": 2})
        assert (second.config.dtype, second.deployment) == ("auto", {"x": 1, "y": 3})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": []}, "must not be empty"),
        ({"models": ["a"]}, "models: Expected `object`"),
        ({"models": [{"model": "a"}], "model": "b"}, "model belongs in an item"),
        ({"models": [{"model": "a"}, {"model": "a"}]}, "two models are named 'a'"),
        ({"models": [{"model": "a"}, {"model": "b", "typo": 1}]}, r"typo.*models\[1\]"),
        ({"models": [{"model": "a", "api_key": "sk-1"}]}, "api_key"),
        ({"model": "a", "log_level": "loud"}, "log_level"),
        ({"model": "a", "allowed_origins": ["example.com"]}, "allowed_origins"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(ValueError, match=message) as refusal:
        build_app(args)
    assert "sk-1" not in str(refusal.value)


def test_origins_are_words_or_vllms_json():
    for given in ["http://a", "http://b/"], ['["http://a", "http://b"]'], '["http://a","http://b"]':
        assert read_origins(given) == ("http://a", "http://b")


def test_the_command_takes_models_as_words_as_json_and_from_a_file(tmp_path):
    def names(*words):
        configs = model_configs(build_parser().parse_args(["serve", *words, "--max-num-seqs", "3"]))
        return [(config.name, config.max_num_seqs) for config in configs]

    assert names("a", "b") == [("a", 3), ("b", 3)]
    assert names("a", "--models", '[{"model": "b", "max_num_seqs": 5}]') == [("a", 3), ("b", 5)]
    file = tmp_path / "models.yaml"
    for text in "- model: a\r\n\r\n- model: b\r\n", "models:\n- model: a\n- model: b":
        file.write_text(text, "utf-8-sig")
        assert names("--models", str(file)) == [("a", 3), ("b", 3)]
    for text, message in [
        ("a: [", "neither YAML"),
        ("", "must be a list"),
        ("- {model: a, deployment_config: {num_replicas: 2}}", "give a model `replicas`"),
    ]:
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            names("--models", str(file))
    with pytest.raises(ValueError, match="name a MODEL"):
        names()


async def test_a_request_goes_to_the_model_that_it_names(llama, retrained):
    async with (
        running(llama, served_model_name="org/a") as first,
        running(retrained, served_model_name="b") as second,
        listening(first, second) as site,
        openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="-") as api,
    ):
        assert [model.id async for model in api.models.list()] == ["org/a", "b"]
        assert (await api.models.retrieve("org/a")).fingerprint == first.fingerprint
        for count, (name, weights) in enumerate([("org/a", llama), ("b", retrained)], 1):
            async with Client(site.url, model=name) as client:
                for result in await client.complete([prompt(9)] * count, greedy(5)):
                    reference.assert_greedy(weights, result)
                stats = await client.stats()
                assert (stats.completion_tokens, stats.requests) == (5 * count, {"200": count})
        assert (await api.embeddings.create(model=retrained, input="hi")).model == "b"
        with pytest.raises(openai.NotFoundError, match=r"only .*org/a.*b"):
            await api.embeddings.create(model="c", input="hi")
        async with Client(site.url) as client:
            assert (await client.stats()).completion_tokens == 15
            with pytest.raises(InvalidRequestError, match="model: is required"):
                await client.complete(["hi"])


@pytest.mark.exhaustive
async def test_under_the_command_a_model_that_fails_harms_no_other_and_is_tried_again(
    llama, retrained, tmp_path
):
    late = tmp_path / "late"
    log = tmp_path / "log"
    with serving(llama, log, "--models", json.dumps([{"model": str(late)}]), "--device", "cpu") as (
        _,
        url,
    ):
        async with (
            Client(url, model=llama) as good,
            Client(url, model=str(late), max_retries=0) as bad,
        ):
            reference.assert_greedy(llama, await whole(good.generate(prompt(9), greedy(5))))
            with pytest.raises(EngineError, match=r"late is not loaded: .*does not exist"):
                await bad.complete([[5]])
            shutil.copytree(retrained, late)
            await until(lambda: "late serves again" in log.read_text(), 120)
            reference.assert_greedy(retrained, await whole(bad.generate(prompt(9), greedy(5))))
    assert "has died" not in log.read_text()


@pytest.mark.exhaustive
def test_if_no_model_loads_the_command_says_why(shared_ray, capsys):
    assert main(["serve", "/no/a", "/no/b", "--port", "0"]) == 1
    printed = capsys.readouterr().err
    assert "hocket: no model could be loaded: '/no/a'" in printed and "has died" not in printed


async def listed(http):
    async with http.get("/v1/models") as reply:
        return {card["id"]: card for card in (await reply.json())["data"]}


@pytest.mark.exhaustive
async def test_the_yaml_example_scales_each_model_by_itself(shared_ray, llama, retrained, tmp_path):
    config = yaml.safe_load((ROOT / "docs/examples/models.yaml").read_text())
    port = config["http_options"]["port"] = free_port()
    args = config["applications"][0]["args"]
    for name in "api", "admin":
        (tmp_path / name).write_text(name)
        args[f"{name}_key_file"] = str(tmp_path / name)
    args["device"] = "cpu"
    chat, embedder = args["models"]
    chat["model"] = edited(llama, tmp_path / "long", max_position_embeddings=65536)
    embedder["model"] = retrained
    quick = {"downscale_delay_s": 3, "downscale_to_zero_delay_s": 3, "look_back_period_s": 2}
    embedder["deployment_config"]["autoscaling_config"] |= quick | {"metrics_interval_s": 0.5}
    args["models"].append({"model": edited(llama, tmp_path / "broken", num_hidden_layers=3)})
    broken = args["models"][-1]["model"]
    (tmp_path / "models.yaml").write_text(yaml.dump(config))
    deployed = command("serve", "deploy", tmp_path / "models.yaml")
    assert deployed.returncode == 0, deployed.stdout + deployed.stderr

    url = f"http://127.0.0.1:{port}"
    try:
        async with (
            Client(url, "admin", model="smol") as smol,
            Client(url, "api", model="embedder") as vectors,
            Client(url, "api", model=broken, max_retries=0) as failing,
            aiohttp.ClientSession(url, headers={"Authorization": "Bearer api"}) as http,
        ):
            await until(lambda: serve.status().applications["hocket"].status == "RUNNING", 180)
            assert await is_up(smol)
            cards = await listed(http)
            assert [card.get("capacity") for card in cards.values()] == [64, None, None]
            assert ["error" in card for card in cards.values()] == [False, False, True]
            with pytest.raises(EngineError, match=r"^\S+ is not loaded: .* lacks the tensor"):
                await failing.complete([[5]])
            async with http.get("/health", headers={"Authorization": ""}) as reply:
                assert reply.status == 200
            async with http.get("/v1/models", headers={"Authorization": ""}) as reply:
                assert reply.status == 401

            assert await vectors.embed([prompt(9)]) == [reference.embedding(retrained, prompt(9))]
            assert (await listed(http))["embedder"]["capacity"] == 128
            await stats_when(vectors, lambda stats: not stats.shards, 60)  # Asking is no load.

            endless = smol.generate([5], greedy(60_000))
            await anext(endless)
            await endless.aclose()
            stats = await stats_when(smol, lambda s: is_idle(s) and s.requests.get("499"), 10)
            assert stats.finished == {"abort": 1}

            params = SamplingParams(seed=1, max_tokens=3000, ignore_eos=True)
            expected = await whole(smol.generate([5], params))
            stream = smol.generate([5], params)
            first = await anext(stream)
            (replica,) = (a for a in living_actors() if "#Hocket-smol#" in a["Name"])
            os.kill(replica["Pid"], signal.SIGKILL)
            resumed = Result.of([first, *[chunk async for chunk in stream]])
            assert resumed.token_ids == expected.token_ids

            with pytest.raises(PermissionError):
                await vectors.update_weights(llama)
            assert await smol.update_weights(retrained) == 1
            handle = serve.get_app_handle("hocket")
            (result,) = await handle.complete.remote([prompt(9)], greedy(5), model="smol")
            reference.assert_greedy(retrained, result)
            chunks = handle.options(stream=True).generate.remote(prompt(9), greedy(5), model="smol")
            assert Result.of([chunk async for chunk in chunks]).token_ids == result.token_ids
            async with http.get("/metrics") as reply:
                metrics = await reply.text()
            assert f'hocket_up{{model="{broken}"}} 0' in metrics
            assert 'hocket_weights_version{model="smol"' in metrics
    finally:
        await serve.shutdown_async()
    await until(lambda: not groups())


@pytest.mark.exhaustive
async def test_models_that_fill_the_cluster_all_come_back_from_a_change(shared_ray, llama):
    from hocket.actors.hosts.ray_placement import _CPU_SHARE

    free = {"ray_actor_options": {"num_cpus": 0}}
    models = [{"model": llama, "served_model_name": name} for name in "ab"]
    shared = {"models": models, "device": "cpu", "deployment_config": free, "gateway_config": free}
    port = free_port()
    await asyncio.to_thread(serve.start, http_options={"port": port})
    rest = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - 2.5 * _CPU_SHARE}])
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            for size in 2, 3:
                await asyncio.to_thread(serve.run, build_app(shared | {"max_num_seqs": size}))
                assert [card.get("capacity") for card in (await listed(http)).values()] == [
                    size
                ] * 2
    finally:
        ray.util.remove_placement_group(rest)
        await serve.shutdown_async()


@pytest.mark.exhaustive
async def test_a_gateway_whose_only_model_has_failed_is_not_healthy(shared_ray):
    options = {"max_queued_requests": 5, "max_constructor_retry_count": 1}
    port = free_port()
    await asyncio.to_thread(serve.start, http_options={"port": port})
    try:
        with pytest.raises(RuntimeError):
            app = build_app({"model": "/no/such", "deployment_config": options})
            await asyncio.to_thread(serve.run, app)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            async with http.get("/health") as reply:
                assert reply.status == 503
            assert "have failed" in (await listed(http))["/no/such"]["error"]
    finally:
        await serve.shutdown_async()


def living_actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
