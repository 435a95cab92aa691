"""Attention ranks have their own sequences, and share the experts."""

import asyncio
import json
import random

import pytest

from hocket import EngineConfig, Result
from hocket.models.native.experts import Router
from hocket.runtime.comms.mesh import MeshGroup
from hocket.runtime.devices.device import CpuDevice, CudaDevice
from hocket.runtime.execution.graphs import Graphs
from hocket.runtime.execution.runner import Runner
from tests.support import reference
from tests.support.checkpoints import INDEXED, edited
from tests.support.comparison import SETTINGS, assert_exact, faults, scored, scored_replies
from tests.support.engines import across_a_kill, cases, greedy, prompt, runners, running, whole
from tests.support.quantised import quantised
from tests.support.random_features import compare_at_random, random_settings
from tests.support.rewrites import with_tensors
from tests.support.runners import settings_for
from tests.support.tiny_models import checkpoint

NATIVE = ["qwen3_moe", "mixtral", "deepseek", *INDEXED]
HOSTED = ["granitemoe", "gpt_oss", "glm4_moe", "nemotron_h", "qwen3_next", "llama4_text"]


@pytest.fixture
def model_named(tiny):
    return lambda name: tiny(name) if name in NATIVE else checkpoint(name)


@pytest.fixture
def steps(monkeypatch):
    """Each served step's counts of rows, by its number and then by attention rank."""
    seen = {}
    launch = Runner.launch

    def recording(runner, step):
        if step.number >= 0:
            seen.setdefault(step.number, {})[runner._groups.exchange.rank] = step.counts
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", recording)
    return seen


@pytest.mark.parametrize(
    ("name", "ranks", "split"),
    cases(
        [(name, n, split) for name in NATIVE + HOSTED for n in (2, 4) for split in ("on", "off")],
        quick=[
            ("qwen3_moe", 2, "on"),
            ("mixtral", 4, "off"),
            ("glm5", 2, "on"),
            ("granitemoe", 2, "on"),
        ],
    ),
)
async def test_attention_ranks_agree_with_transformers(model_named, device, name, ranks, split):
    model = model_named(name)
    layout = {"data_parallel_size": ranks, "micro_batching": split, "device": device}
    async with running(model, **layout, **SETTINGS) as engine:
        assert await faults(engine, model) == []
        stats = await engine.stats()
    assert (stats.split_steps > 0) == (split == "on")
    assert len(stats.shards) == ranks


@pytest.mark.parametrize("split", ["on", "off"])
async def test_one_rank_is_idle_one_prefills_and_one_decodes(tiny, device, steps, split):
    model = tiny("deepseek")
    layout = {"data_parallel_size": 3, "micro_batching": split, "device": device}
    async with running(model, **layout, **SETTINGS) as engine:
        decoding = engine.generate(prompt(5), scored(60))
        first = await anext(decoding)
        prefilled = await whole(engine.generate(prompt(100), scored(2, prompt_logprobs=1)))
        assert_exact(model, prefilled, Result.of([first] + [chunk async for chunk in decoding]))
    assert {0: [1], 1: [40], 2: []} in steps.values()


async def test_no_token_is_dropped_when_all_go_to_one_expert(tiny, tmp_path, monkeypatch):
    def favour_one(tensors):
        for name, bias in tensors.items():
            if name.endswith("e_score_correction_bias"):
                bias[-1] = 100

    model = edited(tiny("deepseek"), tmp_path, num_experts_per_tok=1)
    with_tensors(model, favour_one)
    used = set()
    route = Router.__call__

    def recording(router, x, adapters):
        chosen, shares = route(router, x, adapters)
        used.update(chosen.flatten().tolist())
        return chosen, shares

    monkeypatch.setattr(Router, "__call__", recording)
    async with running(model, data_parallel_size=4, micro_batching="on") as engine:
        results = await engine.complete([prompt(90 + rank) for rank in range(4)], scored(3))
    assert used == {11}
    assert_exact(model, *results)


async def test_each_rank_has_its_own_latents_and_its_share_of_the_experts(tiny, steps):
    async with running(tiny("deepseek"), data_parallel_size=2, kv_cache_tokens=64) as engine:
        # Each fills a whole pool, and neither gives way.
        await engine.complete([prompt(40), prompt(41)], greedy(20))
        stats = await engine.stats()
        held = [runner.model.part.experts(12) for runner in runners(engine)]
        assert engine.capacity == 2 * 16
    assert (stats.preemptions, stats.kv_tokens_total) == (0, 128)
    assert stats.steps == len(steps) < 30
    assert held == [range(6), range(6, 12)]


async def test_a_request_goes_to_the_rank_that_has_its_prefix(tiny):
    stems = [prompt(48, seed) for seed in range(3)]
    async with running(tiny("mixtral"), data_parallel_size=3) as engine:
        await engine.complete(stems, greedy(1))
        results = await engine.complete([stem + prompt(5) for stem in stems[::-1]], greedy(1))
    assert [result.usage.cached_tokens for result in results] == [48] * 3


@pytest.mark.parametrize("shard", cases(range(4), quick=[3]))
async def test_a_stream_survives_any_shard(tiny, shard):
    model = tiny("qwen3_moe")
    async with running(model, data_parallel_size=2, tensor_parallel_size=2) as engine:
        result = await across_a_kill(engine, engine.generate(prompt(9), greedy(60)), shard)
    assert len(result.token_ids) == 60
    reference.assert_greedy(model, result)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    cases([((2, 1), (3, 1)), ((1, 2), (2, 1)), ((2, 2), (1, 1))], quick=[((2, 1), (3, 1))]),
)
async def test_kv_moves_between_any_two_ranks(tiny, device, steps, prefill, decode):
    model = tiny("qwen3_moe")
    layout = {
        "prefill_data_parallel_size": prefill[0],
        "prefill_tensor_parallel_size": prefill[1],
        "data_parallel_size": decode[0],
        "tensor_parallel_size": decode[1],
    }
    async with running(model, device=device, prefill_replicas=1, decode_replicas=1, **layout) as e:
        results = await e.complete([prompt(20 + index) for index in range(7)], scored(9))
        assert (await e.stats()).handoffs == 7
    assert_exact(model, *results)


@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "fp8_block"), ("gpt_oss", "mxfp4")])
@pytest.mark.exhaustive
async def test_quantised_experts_are_spread_too(device, name, format):
    folder, twin = quantised(name, format)
    async with running(folder, device=device, data_parallel_size=2, micro_batching="on") as engine:
        assert_exact(twin, *await scored_replies(engine))


async def test_an_update_reaches_every_rank(tiny):
    async with running(tiny("mixtral"), data_parallel_size=2) as engine:
        await engine.update_weights(tiny("mixtral", 0.05))
        assert_exact(tiny("mixtral", 0.05), *await scored_replies(engine))


async def test_a_dense_model_gets_so_many_replicas(llama):
    async with running(llama, data_parallel_size=2, replicas=2) as engine:
        assert_exact(llama, *await scored_replies(engine))
        assert [shard.replica for shard in (await engine.stats()).shards] == [0, 1, 2, 3]
        assert engine.capacity == 4 * 16


def test_a_dense_models_pools_grow_likewise():
    pools = {"prefill_replicas": 2, "decode_replicas": 1, "prefill_data_parallel_size": 2}
    config = EngineConfig("dense", data_parallel_size=3, **pools).without_attention_ranks()
    assert (config.roles, config.shards) == ({"prefill": 4, "decode": 3}, 1)


async def test_auto_measures_the_exchange_and_a_trace_shows_it(tiny, tmp_path, monkeypatch):
    async def simulated(runner, model, step, layers):
        return 0.5 if step.split else 1.0

    monkeypatch.setattr(Runner, "time_forward", simulated)
    trace = tmp_path / "trace.json"
    async with running(tiny("mixtral"), data_parallel_size=2, trace=trace) as engine:
        await engine.complete([prompt(50), prompt(60)], greedy(1))
        assert (await engine.stats()).split_steps > 0
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"to the experts", "from the experts"} <= names


@pytest.fixture
def padded_as_graphs(monkeypatch):
    """Decode steps are padded as a GPU's. A CPU cannot record an exchange, so they run anew."""
    monkeypatch.setattr(CpuDevice, "graph_sizes", CudaDevice.graph_sizes)
    monkeypatch.setattr(CpuDevice, "capture", lambda device, work: work)
    monkeypatch.setattr(MeshGroup, "capturable", True)


@pytest.mark.parametrize("split", ["on", "off"])
async def test_all_ranks_replay_one_graph_whatever_their_own_rows(
    tiny, monkeypatch, padded_as_graphs, split
):
    model = tiny("qwen3_moe")
    replayed = []
    replay = Graphs.replay

    async def recording(graphs, rows, split, entering, ranks, changes):
        hidden = await replay(graphs, rows, split, entering, ranks, changes)
        if hidden is not None and ranks:
            replayed.append(tuple(ranks.totals()))
        return hidden

    monkeypatch.setattr(Graphs, "replay", recording)
    async with running(model, data_parallel_size=2, micro_batching=split) as engine:
        streams = [engine.generate(prompt(9, i), scored(4 + 20 * (i % 2))) for i in range(10)]
        assert_exact(model, *await asyncio.gather(*map(whole, streams)))
    assert (5, 5) in replayed
    assert ((2, 5) if split == "on" else (1, 5)) in replayed


@pytest.mark.parametrize("seed", cases(range(22), quick=[1]))
async def test_random_features_on_attention_ranks(
    tiny, model_named, device, random_drafts, padded_as_graphs, seed
):
    draw = random.Random(f"ranks {seed}")
    name = [*NATIVE, *HOSTED][seed % len(NATIVE + HOSTED)]
    draft = tiny(name, 0.005) if name in NATIVE else checkpoint(name, noise=0.005)
    settings = random_settings(draw, draft) | {"device": device}
    settings["data_parallel_size"] = draw.choice([2, 3])
    settings["tensor_parallel_size"] = draw.choice([1, 2])
    await compare_at_random(model_named(name), draw, settings)


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 8192), (4, 2048), (32, 1024)])
def test_attention_ranks_share_a_gpus_step_since_each_shards_experts_take_it_all(
    tiny, ranks, tokens
):
    assert settings_for(tiny("mixtral"), "cuda", data_parallel_size=ranks).max_step_tokens == tokens
