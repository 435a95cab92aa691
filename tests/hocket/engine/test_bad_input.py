import asyncio
import math

import numpy as np
import pytest

from hocket import EngineConfig, InvalidRequestError, SamplingParams
from tests.support.engines import greedy, prompt, running, whole
from tests.support.reference import assert_greedy

BAD_IDS = [-1, 258, 2**63, 1.5, None]
# This one overflows llguidance's stack.
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {f"{i}": {"allOf": [{"$ref": f"#/$defs/{i + 1}"}]} for i in range(9000)}
    | {"9000": {}},
}
BAD_PARAMS = {
    "max_tokens": [-1, 510, 2**63, 1.5, "many", True],
    "min_tokens": [-1, 600],
    "temperature": [-1, math.nan, math.inf, "hot"],
    "top_p": [-0.1, 1.1, math.nan],
    "top_k": [-2, 2**63],
    "min_p": [2],
    "seed": [1.5],
    "n": [0, 129],
    "stop": ["", [""], [1], ["x"] * 65, "x" * 2049, ["x" * 1025] * 2],
    "stop_token_ids": [[bad] for bad in BAD_IDS],
    "ignore_eos": ["yes"],
    "presence_penalty": [3],
    "frequency_penalty": [math.nan],
    "repetition_penalty": [0, 1e-45, math.inf],
    "logit_bias": [*({bad: 1} for bad in BAD_IDS), {5: 101}, {5: math.nan}, {"five": 1}],
    "logprobs": [-1, 21],
    "prompt_logprobs": [21],
    "cache_salt": [5, "\ud800"],
    "json_schema": [
        *("{", "[]", 5, {"type": "thing"}, {"$ref": "#/nowhere"}, {"const": math.nan}),
        {"type": "array", "uniqueItems": True},
        {"$ref": "file:///schema.json"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": ["x" * 600_000]},
        {"enum": [{1, 2}]},
        {"items": {"enum": [[2**60 + 1]]}},
        {"properties": {"a": {"minProperties": 2}}},
        {"properties": {"a\n": {"type": "integer"}}},
        CHAIN,
    ],
    "regex": ["(", "a\\", r"(a)\1", "(?=a)b", "\ud800", "a" * 600_000, 5],
}


@pytest.fixture(scope="module")
async def engine(llama):
    async with running(llama) as engine:
        yield engine


async def assert_refused(engine, llama, field, streams):
    neighbour = asyncio.create_task(whole(engine.generate(prompt(5), greedy(8))))
    for stream in streams:
        with pytest.raises(InvalidRequestError, match=f"^{field}: "):
            await anext(stream)
        await asyncio.sleep(0)
    assert_greedy(llama, await neighbour)


@pytest.mark.parametrize("field", BAD_PARAMS)
async def test_a_bad_param_is_named_and_harms_no_neighbour(engine, llama, field):
    streams = [
        engine.generate([5] * 3, SamplingParams(**{field: bad})) for bad in BAD_PARAMS[field]
    ]
    await assert_refused(engine, llama, field, streams)


async def test_a_bad_prompt_is_named(engine, llama):
    prompts = [
        *([5, bad] for bad in BAD_IDS),
        [],
        None,
        b"bytes",
        5,
        np.array(5),
        ["text"],
        "\ud800",
    ]
    too_long = [[5] * 512, [5] * 513, "x" * 600, "x" * 10**8]
    await assert_refused(engine, llama, "prompt", map(engine.generate, prompts + too_long))


async def test_bad_messages_are_named(engine, llama):
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    bad = [[], "hi", [{"content": "hi"}], [{"role": "king"}], [{"role": "user", "content": image}]]
    long = [{"role": "user", "content": "x" * 600}]
    await assert_refused(engine, llama, "messages", map(engine.chat, [*bad, long]))


async def test_a_request_whose_choices_would_fill_memory_is_refused(engine):
    job = await engine.validator.completion([5] * 500, greedy(0, n=128, prompt_logprobs=20))
    with pytest.raises(InvalidRequestError, match=r"^prompt_logprobs: "):
        engine.run([job] * 4, patient=True)
    with pytest.raises(InvalidRequestError, match=r"^messages: .*\(1000000 messages cannot fit"):
        await anext(engine.chat([{"role": "user"}] * 10**6))


async def test_complete_names_the_bad_prompt_before_running_any(engine):
    steps = (await engine.stats()).steps
    with pytest.raises(InvalidRequestError, match=r"prompts\[2\]"):
        await engine.complete([[5], [6], [-1]])
    with pytest.raises(InvalidRequestError, match="prompts"):
        await engine.complete("one string")
    assert (await engine.stats()).steps == steps


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-45},
        {"top_p": 1e-9},
        {"top_p": 0},
        {"top_k": 1},
        {"min_p": 1},
        {"temperature": 1e-5},
    ],
)
async def test_an_extreme_setting_is_greedy(llama, device, extreme):
    params = SamplingParams(max_tokens=9, seed=-(2**70), **extreme)
    async with running(llama, device=device) as engine:
        for result in await engine.complete([prompt(5), prompt(6)], [params, greedy(9)]):
            assert_greedy(llama, result)


async def test_numpy_values_and_a_full_context_are_fine(engine, llama):
    (result,) = await engine.complete([np.array(prompt(509))], greedy(np.int64(3)))
    assert_greedy(llama, result)
    (result,) = await engine.complete([prompt(512)], greedy(0, prompt_logprobs=0))
    assert_greedy(llama, result)


@pytest.mark.parametrize(
    "setting",
    [
        {"tensor_parallel_size": 0},
        {"dtype": "int8"},
        {"gpu_memory_utilization": 2},
        {"enforce_eager": "no"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        EngineConfig(model="model", **setting)


@pytest.mark.parametrize(
    "setting",
    [{"tensor_parallel_size": 10}, {"max_model_len": 513}, {"chat_template": "no/such.jinja"}],
)
async def test_a_setting_that_the_model_cannot_meet_is_named(llama, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        async with running(llama, **setting):
            pass
