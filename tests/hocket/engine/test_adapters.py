"""Adapters come and go while an engine serves, and each request keeps to its own."""

import asyncio
import json
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hocket import CheckpointError, Engine, EngineConfig, InvalidRequestError, Result
from hocket.api import truncation
from hocket.chat.tools import ChatOptions
from hocket.engine.context import RequestContext
from hocket.runtime.errors import WeightsChangedError
from tests.support import adapters, reference
from tests.support.checkpoints import ARCHITECTURES
from tests.support.engines import across_a_kill, cases, greedy, kill, prompt, running, until, whole
from tests.support.random_features import compare_at_random, random_settings
from tests.support.reference import assert_greedy


@pytest.fixture(scope="module")
def first(llama):
    return adapters.make(llama, 0)


@pytest.fixture(scope="module")
def second(llama):
    return adapters.make(llama, 1)


@pytest.fixture(scope="module")
async def shared(llama):
    settings = {"enable_lora": True, "max_loras": 1, "served_model_name": "tiny"}
    async with running(llama, **settings) as engine:
        yield engine


@pytest.fixture
async def engine(shared):
    """Whatever a test has loaded leaves the shards with its name."""
    yield shared
    for name in shared.loras:
        await shared.unload_lora(name)
    await until(lambda: held(shared) == [0], 5)


def held(engine):
    """How many adapters each shard has."""
    replicas = engine._lifecycle.running.supervisor.replicas
    runners = [shard.actor._runner for each in replicas for shard in each.placement.shards]
    return [sum(number > 0 for number in each.model.adapters._packed) for each in runners]


async def ask(engine, lora, length=40, **params):
    return await whole(engine.generate(prompt(length), greedy(6, logprobs=1, lora=lora, **params)))


async def finish(head, stream):
    return Result.of([head, *[chunk async for chunk in stream]])


async def test_one_prompt_under_two_adapters_shares_no_kv(engine, llama, first, second):
    await engine.load_lora("one", first.folder)
    await engine.load_lora("two", Path(second.folder))
    for cached in 0, 32:
        for lora, model in ("one", first.merged), ("two", second.merged), (None, llama):
            result = await ask(engine, lora)
            assert result.usage.cached_tokens == cached
            assert_greedy(model, result)


async def test_no_salt_of_a_caller_names_an_adapters_kv(engine, first):
    await engine.load_lora("one", first.folder)

    async def salt(**params):
        job = await engine.validator.completion([5], greedy(1, **params))
        return job.request(0, 0).cache_salt

    theirs = await salt(lora="one")
    guesses = {theirs[start:] for start in range(len(theirs))}
    assert theirs not in [await salt(cache_salt=guess) for guess in guesses]


async def test_open_streams_finish_on_theirs_and_the_last_frees_it(engine, first, second):
    await engine.load_lora("one", first.folder)
    old = engine.generate(prompt(40), greedy(60, lora="one"))
    old_head = await anext(old)
    await engine.load_lora("one", second.folder)
    new = engine.generate(prompt(40), greedy(60, lora="one"))
    new_head = await anext(new)
    await engine.unload_lora("one")
    assert engine.loras == {}
    assert held(engine) == [2]
    assert_greedy(first.merged, await finish(old_head, old))
    await until(lambda: held(engine) == [1], 5)
    result = await finish(new_head, new)
    assert_greedy(second.merged, result)
    assert result.usage.cached_tokens == 0


async def test_a_reader_that_leaves_frees_its_adapter_behind_the_steps_in_flight(engine, first):
    for _ in range(5):
        await engine.load_lora("one", first.folder)
        stream = engine.generate(prompt(9), greedy(200, lora="one", n=4))
        await anext(stream)
        await engine.unload_lora("one")
        await stream.aclose()
        await until(lambda: held(engine) == [0], 5)
    assert (await engine.stats()).replica_restarts == 0


async def test_the_same_content_again_keeps_its_kv(engine, first):
    await engine.load_lora("one", first.folder)
    await ask(engine, "one")
    tensors = load_file(Path(first.folder, "adapter_model.safetensors"))
    config = json.loads(Path(first.folder, "adapter_config.json").read_text())
    await engine.load_lora("one", tensors, config=config)
    assert (await ask(engine, "one")).usage.cached_tokens == 32


async def test_all_prompts_of_a_call_have_one_version(engine, first, second):
    await engine.load_lora("one", first.folder)
    prompts = (prompt(3, seed) for seed in range(4 * engine.capacity + 8))
    results = []
    async for _, result in engine.as_completed(prompts, greedy(1, logprobs=1, lora="one")):
        if not results:
            await engine.load_lora("one", second.folder)
        results.append(result)
    assert len({result.choices[0].fingerprint for result in results}) == 1
    assert_greedy(first.merged, results[-1])
    assert_greedy(second.merged, await ask(engine, "one"))


async def test_a_stream_resumes_only_on_the_same_content(engine, first, second):
    await engine.load_lora("one", first.folder)
    await engine.load_lora("twin", await engine.read_lora(first.folder))
    fingerprint = (await ask(engine, "one")).choices[0].fingerprint
    assert fingerprint == engine.fingerprint_of("twin") != engine.fingerprint_of(None)
    assert engine.fingerprint_of(None) == engine.fingerprint

    async def resume():
        job = await engine.validator.completion([5], greedy(2, lora="one"))
        await whole(engine.run([job], context=RequestContext(fingerprint=fingerprint)))

    await resume()
    await engine.load_lora("one", second.folder)
    with pytest.raises(WeightsChangedError):
        await resume()


async def test_an_embedding_has_its_adapter(engine, first):
    await engine.load_lora("one", first.folder)
    (vector,) = await engine.embed([prompt(9)], lora="one")
    assert vector == reference.embedding(first.merged, prompt(9))


async def test_bad_names_and_sources_are_refused_and_change_nothing(engine, llama, first):
    await engine.load_lora("one", first.folder)
    before = engine.loras
    for name in "", "x" * 257, "a\nb", "\x1b[2J", " a", "\udc80", 3, "tiny", llama:
        with pytest.raises(InvalidRequestError, match=r"^name: [ -~]*$"):
            await engine.load_lora(name, first.folder)
    for source in llama, 3, {}:
        with pytest.raises(InvalidRequestError, match=r"^source: "):
            await engine.load_lora("one", source)
    with pytest.raises(
        InvalidRequestError, match=r"^lora: no adapter named 'two'.*load_lora.*'one'"
    ):
        await ask(engine, "two")
    with pytest.raises(InvalidRequestError, match=r"^name: no adapter named 'two'"):
        await engine.unload_lora("two")
    with pytest.raises(InvalidRequestError, match=r"^lora: "):
        await engine.embed(["a"], lora=["one"])
    assert engine.loras == before


def misshapen(made):
    """Its last layer does not fit, which only the last stage of a pipeline can see."""
    tensors = load_file(Path(made.folder, "adapter_model.safetensors"))
    name = max(name for name in tensors if "down_proj.lora_B" in name)
    config = json.loads(Path(made.folder, "adapter_config.json").read_text())
    return tensors | {name: tensors[name][:-1]}, config


async def test_one_shards_refusal_leaves_it_on_none(llama, first, second):
    settings = {"lora_modules": [f"one={first.folder}"], "pipeline_parallel_size": 2}
    async with running(llama, enable_lora=True, **settings) as engine:
        tensors, config = misshapen(second)
        with pytest.raises(InvalidRequestError, match=r"^source: .*down_proj"):
            await engine.load_lora("one", tensors, config=config)
        assert_greedy(first.merged, await ask(engine, "one"))
        await until(lambda: held(engine) == [1, 1], 5)


async def test_a_replacement_gets_all_that_is_needed_without_the_folders(
    llama, first, second, tmp_path
):
    folder = shutil.copytree(first.folder, tmp_path / "adapter")
    async with running(llama, enable_lora=True, lora_modules={"one": folder}) as engine:
        shutil.rmtree(folder)
        stream = engine.generate(prompt(9), greedy(200, lora="one"))
        head = await anext(stream)
        await engine.unload_lora("one")
        kill(engine)
        await engine.load_lora("two", second.folder)
        assert_greedy(first.merged, await finish(head, stream))
        assert (await engine.stats()).migrations == 1
        assert_greedy(second.merged, await ask(engine, "two"))
        await until(lambda: held(engine) == [1], 5)


@pytest.mark.exhaustive
async def test_replicas_keep_each_adapters_prefix_apart_and_fail_over(llama, first, second):
    modules = {"one": first.folder, "two": second.folder}
    async with running(llama, enable_lora=True, lora_modules=modules, replicas=2) as engine:
        for cached in 0, 32:
            results = [await ask(engine, name) for name in modules]
            assert [result.usage.cached_tokens for result in results] == [cached] * 2
        endpoints = engine._lifecycle.running.supervisor.router.endpoints
        assert [endpoint.ranks[0].sent for endpoint in endpoints] == [2, 2]
        stream = engine.generate(prompt(9), greedy(200, lora="two"))
        assert_greedy(second.merged, await across_a_kill(engine, stream))


@pytest.mark.exhaustive
async def test_adapters_outlast_updates_and_sleep(llama, retrained, first):
    """`adapters.make` draws the same factors for any weights."""
    merged = adapters.make(retrained, 0).merged
    async with running(llama, enable_lora=True, lora_modules={"one": first.folder}) as engine:
        stream = engine.generate(prompt(9), greedy(200, lora="one"))
        head = await anext(stream)
        await engine.sleep(mode="keep")
        await engine.unload_lora("one")
        await engine.load_lora("two", first.folder)
        await engine.wake_up()
        assert_greedy(first.merged, await finish(head, stream))
        await engine.update_weights(retrained)
        assert_greedy(merged, await ask(engine, "two"))
        await engine.sleep(2)
        await engine.update_weights(llama)
        await engine.wake_up()
        assert_greedy(first.merged, await ask(engine, "two"))


async def test_a_replacement_takes_an_adapter_that_has_outgrown_the_updated_weights(llama, first):
    """An fp8 cache bounds an adapter by the weights, but only as it is loaded."""
    named = reference.model(llama).named_parameters()
    shrunk = {name: tensor / 100 for name, tensor in named if "v_proj" in name}
    async with running(llama, enable_lora=True, kv_cache_dtype="fp8_e4m3") as engine:
        await engine.load_lora("a", first.folder)
        await engine.update_weights(shrunk)
        before = await ask(engine, "a")
        kill(engine)
        assert (await ask(engine, "a")).token_ids == before.token_ids
        with pytest.raises(InvalidRequestError, match="8 times as large"):
            await engine.load_lora("b", first.folder)


async def test_between_the_parts_of_an_update_the_dropped_weights_judge_an_adapter(llama, first):
    """The matrices are zero then, and would leave an fp8 cache no room for any adapter."""
    named = dict(reference.model(llama).named_parameters())
    values = {name: named.pop(name) for name in list(named) if "v_proj" in name}
    async with running(llama, enable_lora=True, kv_cache_dtype="fp8_e4m3") as engine:
        await engine.load_lora("a", first.folder)
        before = await ask(engine, "a")
        await engine.sleep(2)
        await engine.wake_up()
        await engine.update_weights(named)
        await engine.load_lora("b", first.folder)
        await engine.update_weights(values)
        assert (await ask(engine, "b")).token_ids == before.token_ids
        await engine.update_weights({name: tensor / 100 for name, tensor in values.items()})
        with pytest.raises(InvalidRequestError, match="8 times as large"):
            await engine.load_lora("c", first.folder)


@pytest.mark.exhaustive
async def test_an_adapter_loads_though_the_only_replica_died_asleep(llama, first):
    async with running(llama, enable_lora=True) as engine:
        await engine.sleep()
        kill(engine)
        await until(lambda: not engine.ready)
        async with asyncio.timeout(20):
            await engine.load_lora("one", first.folder)
        await engine.wake_up()
        assert_greedy(first.merged, await ask(engine, "one"))


async def test_what_cannot_work_is_refused_at_the_start(llama, first):
    async def refused(kind, message, **settings):
        with pytest.raises(kind, match=message):
            async with Engine(EngineConfig(llama, executor="local", **settings)):
                pass

    await refused(ValueError, "needs enable_lora", lora_modules={"one": first.folder})
    on = {"enable_lora": True}
    await refused(ValueError, "name of the model", lora_modules={llama: first.folder}, **on)
    await refused(CheckpointError, "lora_modules: 'one': ", lora_modules={"one": llama}, **on)
    bits = {"batch_invariant": True}
    await refused(ValueError, "double_sparsity", double_sparsity={}, **bits)
    pools = {"prefill_replicas": 1, "decode_replicas": 1, "prefill_tensor_parallel_size": 2}
    await refused(ValueError, "prefill_tensor_parallel_size", **pools, **bits)


async def test_adapters_need_enable_lora(llama, first):
    async with running(llama) as engine:
        for asked in ask(engine, "one"), engine.load_lora("one", first.folder):
            with pytest.raises(InvalidRequestError, match="start the engine with enable_lora"):
                await asked


@pytest.mark.parametrize(
    "given",
    [
        {"a": Path("x=1")},
        "a=x=1",
        ["a=x=1"],
        '{"a": "x=1"}',
        '["a=x=1"]',
        ['{"name": "a", "path": "x=1", "base_model_name": "b"}'],
        [{"name": "a", "path": "x=1"}],
        {"name": "a", "path": "x=1"},
    ],
)
def test_lora_modules_has_vllms_spellings(given):
    settings = {"model": "m", "enable_lora": True, "lora_modules": given}
    assert EngineConfig(**settings) == EngineConfig.read(settings)
    assert EngineConfig(**settings).lora_modules == {"a": "x=1"}


@pytest.mark.parametrize(
    "given",
    [["a"], ["a=x", "a=y"], ["=x"], ["a="], ["{"], 3, [{"name": "a"}], [{"name": [], "path": "x"}]],
)
def test_other_lora_modules_are_refused(given):
    with pytest.raises(ValueError, match=r"^lora_modules cannot be "):
        EngineConfig("m", enable_lora=True, lora_modules=given)


@pytest.mark.parametrize("seed", cases(range(8), quick=[0]))
async def test_random_features_with_adapters(tiny, device, random_drafts, seed):
    draw = random.Random(f"adapters {seed}")
    name = draw.choice(ARCHITECTURES)
    settings = random_settings(draw, tiny(name, 0.005)) | {"device": device}
    settings |= {"enable_lora": True, "max_loras": draw.choice([1, 2, 4])}
    if seed % 4 == 3:
        settings |= {"data_parallel_size": 2, "tensor_parallel_size": 1}
    await compare_at_random(tiny(name), draw, settings)


async def test_a_chat_that_is_cut_to_fit_keeps_the_adapter_that_it_first_named(
    llama, first, second, monkeypatch
):
    async with running(llama, enable_lora=True, max_model_len=64) as engine:
        await engine.load_lora("tuned", first.folder)
        named = engine.validator.adapter("tuned")
        count_tokens = truncation.count_tokens

        async def count_after_a_replacement(*arguments):
            await engine.unload_lora("tuned")
            await engine.load_lora("tuned", second.folder)
            return await count_tokens(*arguments)

        monkeypatch.setattr(truncation, "count_tokens", count_after_a_replacement)
        turns = [{"role": "user", "content": text} for text in ("long " * 40, "Hi")]
        params = greedy(4, lora="tuned")
        job = await truncation.fitted_chat(engine.validator, turns, params, ChatOptions(), 64)
        assert job.lora is named is not engine.validator.adapter("tuned")
