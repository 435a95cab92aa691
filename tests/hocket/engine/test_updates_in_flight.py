"""Updates that keep the open streams going, or end them."""

import asyncio
import random
import re
import tempfile
from contextlib import nullcontext

import msgspec
import pytest

from hocket import Engine, EngineConfig, EngineError, InvalidRequestError, Result, SamplingParams
from hocket.actors.shard import Shard
from hocket.engine.streams import Streams
from hocket.models.weights.update import Update
from hocket.outputs import Chunk
from hocket.runtime.cache.transfer import Link
from tests.support import checkpoints, reference
from tests.support.engines import cases, greedy, kill, prompt, running, stats_when, until, whole

PATTERN = "[a-f]{60}"
LAYOUTS = {
    "one": {},
    "small": {"kv_cache_tokens": 256, "max_model_len": 128, "max_num_batched_tokens": 24},
    "apart": {"prefill_replicas": 1, "decode_replicas": 1, "micro_batching": "off"},
    "two": {"replicas": 2},
    "sharded": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}


def after_tokens(monkeypatch, count):
    """An update's pause begins while streams are open: they stand still after so many tokens."""
    deliver = Streams.deliver
    paused = Streams.paused
    state = {"left": count}
    reached = asyncio.Event()

    def counting(streams, outputs):
        for output in outputs:
            if state["left"] > 0:
                deliver(streams, [output])
                state["left"] -= 1
        if state["left"] <= 0:
            reached.set()

    def pausing(streams, mode):
        monkeypatch.setattr(Streams, "deliver", deliver)
        return paused(streams, mode)

    monkeypatch.setattr(Streams, "deliver", counting)
    monkeypatch.setattr(Streams, "paused", pausing)
    return reached


def assert_made_by(models, job, choice):
    """Each token and logprob is what its version gives after all the tokens before it."""
    sampling = job.request(0, choice.index).sampling
    tokens = choice.token_ids
    versions = choice.token_versions
    assert versions == sorted(versions) and len(versions) == len(tokens) == len(choice.logprobs)
    logits = {
        version: reference.logits(models[version], job.prompt + tokens)
        for version in {choice.weights_version, *versions}
    }
    for place, (token, version) in enumerate(zip(tokens, versions, strict=True)):
        row = logits[version][len(job.prompt) + place - 1]
        if job.grammar is None:
            assert token == reference.sample(row, sampling, job.prompt, tokens[:place])
            expected = row.log_softmax(0)[token].item()
            assert choice.logprobs[place].logprob == pytest.approx(expected, abs=2e-4)
    if job.prompt_logprobs is not None and tokens:
        rows = logits[choice.weights_version].log_softmax(1)
        expected = [rows[place, token].item() for place, token in enumerate(job.prompt[1:])]
        found = [each.logprob for each in choice.prompt_logprobs[1:]]
        assert found == pytest.approx(expected, abs=2e-4)


def random_params(draw):
    params = SamplingParams(
        max_tokens=draw.randint(30, 60),
        ignore_eos=True,
        seed=draw.getrandbits(30),
        temperature=draw.choice([0, 1]),
        n=draw.choice([1, 1, 3]),
        frequency_penalty=draw.choice([0, 0.5]),
        logprobs=0,
        prompt_logprobs=draw.choice([None, 0]),
    )
    if draw.random() < 0.2:
        return msgspec.structs.replace(params, regex=PATTERN, ignore_eos=None, max_tokens=70)
    return params


@pytest.mark.parametrize(
    ("layout", "seed"),
    cases([(name, seed) for name in LAYOUTS for seed in range(2)], quick=[("small", 0)]),
)
async def test_every_token_is_its_versions_own_under_a_random_schedule(
    llama, retrained, layout, seed
):
    draw = random.Random(f"{layout} {seed}")
    models = [llama]
    jobs = []
    readers = []

    async def read(job, is_slow):
        stream = engine.run([job], patient=True)
        chunks = [await anext(stream)]
        if is_slow:
            await finished.wait()
        return Result.of(chunks + [chunk async for chunk in stream])

    finished = asyncio.Event()
    async with running(llama, max_num_seqs=6, **LAYOUTS[layout]) as engine:
        streams = engine._lifecycle.running.streams
        for mode in "keep", "keep", "abort", "keep", "wait", "keep":
            for _ in range(3):
                ids = prompt(draw.choice([5, 40]), draw.randrange(2))  # Prefixes are shared.
                jobs.append(await engine.validator.completion(ids, random_params(draw)))
                readers.append(asyncio.create_task(read(jobs[-1], draw.random() < 0.5)))
            enough = streams.stats.completion_tokens + draw.randint(1, 25)
            while streams.stats.completion_tokens < enough:
                await asyncio.sleep(0)
            models.append(retrained if models[-1] == llama else llama)
            source = draw.choice([models[-1], reference.model(models[-1]).state_dict()])
            assert await engine.update_weights(source, mode) == len(models) - 1
        finished.set()
        results = await asyncio.gather(*readers)
        decode = engine.validator.tokenizer.continuation
    choices = [(job, c) for job, result in zip(jobs, results, strict=True) for c in result.choices]
    for job, choice in choices:
        assert_made_by(models, job, choice)
        assert choice.usage.completion_tokens == len(choice.token_ids)
        assert choice.prompt_token_ids == job.prompt
        if choice.finish_reason == "length":
            assert len(choice.token_ids) == job.max_tokens
        if job.grammar:
            assert re.fullmatch(
                PATTERN if choice.finish_reason == "stop" else "[a-f]*", choice.text
            )
            assert choice.text == decode(choice.token_ids[:60], False)
    assert len(choices) == sum(job.n for job in jobs)
    assert any(choice.later_versions for _, choice in choices)
    assert any(choice.finish_reason == "abort" for _, choice in choices)


async def test_unread_chunks_of_two_versions_stay_apart_though_a_shard_dies_in_the_write(
    llama, retrained, monkeypatch
):
    async with running(llama) as engine:
        reached = after_tokens(monkeypatch, 5)
        job = await engine.validator.completion(prompt(40), greedy(200, logprobs=0))
        stream = engine.run([job])
        first = asyncio.create_task(anext(stream))
        await reached.wait()
        monkeypatch.setattr(Update, "write", lambda _: 1 / 0)
        await engine.update_weights(retrained, "keep")
        await stats_when(engine, lambda stats: stats.finished)
        chunks = [await first, *[chunk async for chunk in stream]]
        assert (await engine.stats()).replica_restarts == 1
        assert [c.fingerprint for c in chunks if c.weights_version] == [engine.fingerprint]
    result = Result.of(chunks)
    assert result.token_versions == [0] * 5 + [1] * 195
    assert_made_by([llama, retrained], job, result)


@pytest.mark.parametrize(
    ("mode", "text", "reason"), [("abort", "aaa", "abort"), ("keep", "", "stop")]
)
async def test_text_that_is_held_back_is_flushed_or_still_completes_its_stop_string(
    llama, retrained, monkeypatch, mode, text, reason
):
    letter = checkpoints.byte_level().token_to_id("a")
    params = greedy(250, logit_bias={letter: 100}, stop="a" * 60)
    async with running(llama, max_num_seqs=1) as engine:
        reached = after_tokens(monkeypatch, 3)
        begun = asyncio.create_task(whole(engine.generate(prompt(5), params)))
        await reached.wait()
        await engine.update_weights(retrained, mode)
        result = await begun
    assert (result.text, result.finish_reason) == (text, reason)
    assert result.token_versions == [0] * 3 + [1] * (57 if mode == "keep" else 0)


async def test_a_hand_off_that_is_moving_ends_before_the_write_and_is_not_used(
    llama, retrained, monkeypatch
):
    move = Link.move
    moving = asyncio.Event()
    gate = asyncio.Event()

    async def stalled(link, *args):
        moving.set()
        await gate.wait()
        await move(link, *args)

    monkeypatch.setattr(Link, "move", stalled)
    async with running(llama, **LAYOUTS["apart"]) as engine:
        job = await engine.validator.completion(prompt(40), greedy(9, logprobs=0))
        reader = asyncio.create_task(whole(engine.run([job])))
        await moving.wait()
        update = asyncio.create_task(engine.update_weights(retrained, "keep"))
        await until(lambda: engine._lifecycle.running.streams._withdrawn)
        assert engine.weights.number == 0
        gate.set()
        await update
        result = await reader
    assert result.token_versions == [0] + [1] * 8
    assert_made_by([llama, retrained], job, result)


@pytest.mark.parametrize("mode", ["keep", "abort"])
async def test_vectors_of_one_call_are_whole_and_of_one_version(llama, retrained, mode):
    inputs = [prompt(30, seed) for seed in range(12)]
    async with running(llama, max_num_seqs=1) as engine:
        streams = engine._lifecycle.running.streams
        jobs = [await engine.validator.vectors.embedding(ids, None, None, None) for ids in inputs]
        listed = asyncio.create_task(engine.embed(inputs))
        streamed = asyncio.create_task(whole(engine.run(jobs)))
        while not streams._pins:
            await asyncio.sleep(0)
        async with streams.paused(mode):
            assert streams.stats.finished == {"stop": 24}
        expected = [reference.embedding(llama, ids) for ids in inputs]
        assert await listed == expected
        assert [choice.embedding for choice in (await streamed).choices] == expected


async def test_pauses_nest_and_a_reader_may_leave_or_a_shard_die_in_one(llama, retrained):
    async with running(llama) as engine:
        job = await engine.validator.completion(prompt(40), greedy(200, logprobs=0))
        kept = engine.run([job])
        left = engine.run([job])
        first = await anext(kept)
        await anext(left)
        async with engine._lifecycle.running.streams.paused("keep"):
            await left.aclose()
            kill(engine)
            await stats_when(engine, lambda stats: stats.replica_restarts)
            await engine.update_weights(retrained)
            assert (await engine.stats()).running == 0
        result = Result.of([first, *[chunk async for chunk in kept]])
    assert set(result.token_versions) == {0, 1}
    assert_made_by([llama, retrained], job, result)


@pytest.mark.parametrize("deaths", [1, 2])
async def test_a_replacement_gets_the_parts_that_the_last_replica_died_with(
    llama, retrained, monkeypatch, deaths
):
    stage = Shard.stage_weights
    dead = []

    async def dying(shard, part):
        if part is None and len(dead) < deaths:
            dead.append(shard)
            shard._channel.close()
            raise EngineError("shard 0 died")
        return await stage(shard, part)

    monkeypatch.setattr(Shard, "stage_weights", dying)
    async with running(llama) as engine:
        with pytest.raises(EngineError, match="died") if deaths == 2 else nullcontext():
            await engine.update_weights(reference.model(retrained).named_parameters())
        result = await whole(engine.generate(prompt(20), greedy(4, logprobs=0)))
        reference.assert_greedy(llama if deaths == 2 else retrained, result)


@pytest.mark.parametrize("by_tensors", [False, True])
async def test_a_replica_that_joins_during_the_check_takes_the_update(
    llama, retrained, monkeypatch, by_tensors
):
    stage = Shard.stage_weights
    source = reference.model(retrained).named_parameters() if by_tensors else retrained

    async def joined_by_another(shard, part):
        if part is None:
            await engine.add_replica()
        return await stage(shard, part)

    async with running(llama) as engine:
        monkeypatch.setattr(Shard, "stage_weights", joined_by_another)
        await engine.update_weights(source)
        await engine.remove_replica(0)
        result = await whole(engine.generate(prompt(20), greedy(4, logprobs=0)))
        reference.assert_greedy(retrained, result)
        assert (await engine.stats()).replica_restarts == 0


@pytest.mark.parametrize("earlier_updates", [0, 1])
async def test_closing_ends_an_update_and_leaves_no_files(
    llama, tmp_path, monkeypatch, earlier_updates
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    named = list(reference.model(llama).named_parameters())
    loop = asyncio.get_running_loop()

    def closing():
        yield from named
        asyncio.run_coroutine_threadsafe(engine.close(), loop).result()

    async with Engine(EngineConfig(model=llama, executor="local", device="cpu")) as engine:
        for _ in range(earlier_updates):
            await engine.update_weights(named)
        with pytest.raises(EngineError, match="closed"):
            await engine.update_weights(closing())
    assert not list(tmp_path.glob("hocket-*"))


async def test_a_bad_mode_is_refused_before_the_source_is_read(llama):
    tensors = iter(reference.model(llama).state_dict().items())
    async with running(llama) as engine:
        for mode in "Keep", None, []:
            with pytest.raises(InvalidRequestError, match="mode"):
                await engine.update_weights(tensors, mode=mode)
    assert next(tensors)[0] == "model.embed_tokens.weight"


def test_joined_chunks_keep_each_tokens_version():
    def joined(*runs):
        return Result.of([Chunk(token_ids=[7] * n, weights_version=v) for n, v in runs])

    result = joined((2, 3), (1, 3), (2, 4), (0, 5))
    result.extend(joined((1, 4), (1, 6)))
    assert result.token_versions == [3, 3, 3, 4, 4, 4, 6]
    assert result.later_versions == ((3, 4), (6, 6))
