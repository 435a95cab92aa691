import asyncio
import shutil
import time

import pytest

from hocket import EngineConfig, EngineError, Result, SamplingParams
from hocket.actors.shard import Shard
from hocket.models.native.decoder import Layer
from hocket.runtime.cache.transfer import Link
from hocket.runtime.execution.runner import Runner
from tests.support import checkpoints, reference
from tests.support.checkpoints import EOS, edited
from tests.support.engines import (
    greedy,
    is_idle,
    kill,
    managed_replica,
    prompt,
    running,
    stats_when,
    until,
    whole,
)

APART = {"prefill_replicas": 1, "decode_replicas": 1, "micro_batching": "off"}
SAMPLED = SamplingParams(max_tokens=40, seed=3, n=2, frequency_penalty=1, logprobs=0, min_tokens=30)


def summary(result):
    return [
        (c.token_ids, c.text, c.finish_reason, c.usage.completion_tokens) for c in result.choices
    ]


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        *(("qwen2", *sizes) for sizes in [(1, 1), (1, 4), (4, 1), (2, 4)]),
        *(
            pytest.param(name, 2, 3, marks=[] if name == "deepseek" else pytest.mark.exhaustive)
            for name in checkpoints.ARCHITECTURES
        ),
    ],
)
async def test_disaggregated_output_equals_one_engines(tiny, device, name, prefill, decode):
    model, prompts = tiny(name), [prompt(length) for length in (1, 16, 17, 70)]
    async with running(model, device=device) as engine:
        expected = await engine.complete(prompts, SAMPLED)
    sizes = {"prefill_tensor_parallel_size": prefill, "tensor_parallel_size": decode}
    small = {"max_num_batched_tokens": 24, "kv_cache_tokens": 128}
    async with running(model, device=device, prefill_overrides=small, **sizes, **APART) as engine:
        results = await engine.complete(prompts, SAMPLED)
        scored = await whole(engine.generate(prompt(40), greedy(5, logprobs=1, prompt_logprobs=0)))
        stats = await engine.stats()
        assert await engine.embed([prompt(9)]) == [reference.embedding(model, prompt(9))]
    assert list(map(summary, results)) == list(map(summary, expected))
    reference.assert_greedy(model, scored)
    assert stats.handoffs == 9
    assert [shard.role for shard in stats.shards] == ["prefill"] * prefill + ["decode"] * decode


async def test_the_decode_side_computes_no_prompt_and_only_one_salt_hits(llama, monkeypatch):
    rows, launch = {"prefill": [], "decode": []}, Runner.launch
    async with running(llama, **APART) as engine:
        monkeypatch.setattr(
            Runner, "launch", lambda r, s: rows[r._settings.role].extend(s.counts) or launch(r, s)
        )
        results = [
            await whole(engine.generate(prompt(41), greedy(3, cache_salt=s)))
            for s in ["A", "A", "B", None]
        ]
    assert [result.usage.cached_tokens for result in results] == [0, 32, 0, 0]
    assert rows == {"prefill": [41, 9, 41, 41], "decode": [1] * 8}


async def test_a_first_token_that_ends_the_request(llama):
    letter = checkpoints.byte_level().token_to_id("a")
    asked = [
        greedy(1),
        SamplingParams(logit_bias={EOS: 100}),
        greedy(9, logit_bias={letter: 100}, stop="a"),
    ]
    outcomes = []
    for settings in {}, APART:
        async with running(llama, **settings) as engine:
            outcomes.append(await engine.complete([prompt(5)] * 3, asked))
    assert outcomes[0] == outcomes[1]
    assert [result.finish_reason for result in outcomes[1]] == ["length", "stop", "stop"]


@pytest.mark.parametrize("ending", ["cancel", "prefill", "decode", "cut"])
async def test_nothing_is_stranded_when_a_transfer_is_cut_short(llama, monkeypatch, ending):
    start, moving, gate = Link.move, asyncio.Event(), asyncio.Event()

    def stalled(link, *args):
        async def finish():
            moving.set()
            await gate.wait()
            if ending != "cancel":
                raise ConnectionError("the link is cut")

        return start(link, *args) if gate.is_set() else finish()

    monkeypatch.setattr(Link, "move", stalled)
    async with running(llama, **APART) as engine:
        reader = asyncio.create_task(whole(engine.generate(prompt(40), greedy(9, logprobs=0))))
        await moving.wait()
        reference.assert_greedy(llama, await whole(engine.generate(prompt(7), greedy(1))))
        if ending in ("prefill", "decode"):
            killed = managed_replica(engine, ending).endpoint
            kill(engine, ending)
            await until(lambda: managed_replica(engine, ending).endpoint is not killed)
        elif ending == "cancel":
            reader.cancel()
        gate.set()
        if ending != "cancel":
            reference.assert_greedy(llama, await reader)
        await stats_when(engine, lambda stats: is_idle(stats) and len(stats.shards) == 2)
        await until(lambda: managed_replica(engine, "decode").endpoint.links)


@pytest.mark.parametrize(
    "settings", [{}, {"replicas": 2}, {"tensor_parallel_size": 2, "micro_batching": "on"}]
)
async def test_a_stream_outlives_its_shard_with_seed_penalties_and_usage_intact(
    llama, device, settings
):
    async with running(llama, device=device, **settings) as engine:
        (expected,) = await engine.complete([prompt(20)], SAMPLED)
        chunks, killed = [], False
        async for chunk in engine.generate(prompt(20), SAMPLED):
            chunks.append(chunk)
            if len(chunks) > 5 and not killed:
                killed = kill(engine, rank=-1) or True
        assert (await engine.stats()).migrations > 0
    assert sum(chunk.prompt_token_ids is not None for chunk in chunks) == 2
    assert summary(Result.of(chunks)) == summary(expected)


async def test_a_stuck_shard_is_replaced_and_a_long_step_is_not(tiny, monkeypatch):
    forward, model = Layer.forward, tiny("deep")

    async def slow(*args):
        time.sleep(0.03)
        for _ in range(8):
            await args[-1].all_reduce(args[1])
            time.sleep(0.025)
        return await forward(*args)

    async with running(model, stuck_timeout=0.4) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Layer, "forward", slow)
            await engine.complete([prompt(9)], greedy(1))
        assert (await engine.stats()).migrations == 0
        managed_replica(engine, "both").replica.placement.shards[0].actor.forward = lambda _: (
            asyncio.sleep(99)
        )
        work = asyncio.create_task(engine.complete([prompt(9)], greedy(4)))
        await stats_when(engine, lambda stats: stats.migrations == 1, 5)  # Asking must not hide it.
        reference.assert_greedy(model, *await work)


async def test_waiting_requests_fail_while_no_replica_can_start(llama, monkeypatch):
    async with running(llama) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Shard, "load", lambda *_: 1 / 0)
            kill(engine)
            with pytest.raises(EngineError, match=r"no replica can serve.*zero"):
                await engine.complete([prompt(9)], greedy(400))
            assert not engine.ready
            with pytest.raises(EngineError):
                engine.check()
        await until(lambda: engine.ready)
        reference.assert_greedy(llama, *await engine.complete([prompt(9)], greedy(4)))


@pytest.mark.parametrize("kind", ["checkpoint", "tensors"])
async def test_later_replicas_get_the_current_weights(llama, retrained, kind):
    async with running(llama, **APART) as engine:
        await engine.update_weights(
            retrained if kind == "checkpoint" else reference.model(retrained).state_dict()
        )
        await engine.remove_replica(0)
        assert await engine.add_replica("prefill") == 2
        kill(engine, "decode")
        (result,) = await engine.complete([prompt(20)], greedy(6, logprobs=0))
    assert result.weights_version == 1
    reference.assert_greedy(retrained, result)


async def test_a_replacement_never_serves_weights_that_were_rewritten_under_it(
    llama, retrained, tmp_path
):
    async with running(edited(llama, tmp_path)) as engine:
        shutil.copy(f"{retrained}/model.safetensors", tmp_path)
        kill(engine)
        with pytest.raises(EngineError, match="has changed"):
            await engine.complete([prompt(9)], greedy(400))
        assert await engine.update_weights(tmp_path) == 1
        reference.assert_greedy(retrained, *await engine.complete([prompt(9)], greedy(4)))


async def test_an_update_revives_an_engine_whose_checkpoint_is_gone(llama, retrained, tmp_path):
    async with running(edited(llama, tmp_path)) as engine:
        (tmp_path / "model.safetensors").unlink()
        kill(engine)
        with pytest.raises(EngineError, match="no replica can serve"):
            await engine.complete([prompt(9)], greedy(400))
        assert await engine.update_weights(retrained) == 1
        reference.assert_greedy(retrained, *await engine.complete([prompt(9)], greedy(4)))


async def test_an_idle_replica_that_is_stuck_is_replaced(llama):
    async with running(llama, stuck_timeout=0.4) as engine:
        managed = managed_replica(engine, "both")
        stuck = managed.endpoint
        managed.replica.placement.shards[0].actor._channel.send = lambda _: None
        await until(lambda: managed.endpoint not in (stuck, None), 5)
        assert (await engine.stats()).migrations == 0


async def test_replicas_share_the_load_and_come_and_go_while_serving(llama):
    async with running(llama, max_num_seqs=4) as engine:
        assert await engine.add_replica() == 1
        work = asyncio.create_task(engine.complete([prompt(9, i) for i in range(40)], greedy(20)))
        await stats_when(engine, lambda stats: stats.running == 8)
        await engine.remove_replica(0)
        for result in await work:
            reference.assert_greedy(llama, result)
        stats = await engine.stats()
        assert ([shard.replica for shard in stats.shards], stats.migrations) == ([1], 0)
        for bad in (
            engine.remove_replica(1),
            engine.remove_replica(7),
            engine.add_replica("prefill"),
        ):
            with pytest.raises(ValueError, match=r"last|no replica|role"):
                await bad


@pytest.mark.parametrize(
    "settings",
    [
        {"prefill_replicas": 1},
        {"replicas": 2, **APART},
        {"prefill_tensor_parallel_size": 2},
        {"prefill_overrides": {"dtype": "float16"}, **APART},
        {"prefill_overrides": {"max_num_seqs": 0}, **APART},
    ],
)
def test_pools_that_make_no_sense_are_refused(settings):
    with pytest.raises(ValueError, match=r"prefill_|max_num_seqs"):
        EngineConfig("model", **settings)
