"""The plainest run of each path, so that a new machine's first failure names its cause."""

import itertools

import pytest

from tests.support import tiny_models
from tests.support.engines import greedy, prompt, running
from tests.support.reference import judged

RUNGS = {
    "eager": {"enforce_eager": True, "overlap_scheduling": False},
    "graphs": {},
    "ranks": {"tensor_parallel_size": 2, "micro_batching": "on"},
}
DTYPES = ["float32", "bfloat16"]
# A window with sinks, the delta rule and Mamba 2 climb every rung. The others run as they serve.
HOSTED = {
    *itertools.product(RUNGS, ["gpt_oss", "qwen3_next", "nemotron_h"], DTYPES),
    *itertools.product(["graphs"], tiny_models.MAIN_TYPES, ["bfloat16"]),
}
# A rounding may send a row to another expert, and a recurrence carries that to every later row.
EVERY_EXPERT = {"num_experts_per_tok": 8, "topk_group": 2}


async def assert_as_in_transformers(model, device, rung, dtype):
    settings = RUNGS[rung] | {"device": device, "dtype": dtype, "max_num_seqs": 2}
    async with running(model, **settings) as engine:
        params = greedy(8, logprobs=3, prompt_logprobs=0)
        results = await engine.complete([prompt(40), prompt(3)], params)
    verdict = judged(engine.config, dtype, results)
    assert verdict.passed, verdict


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek"])
@pytest.mark.parametrize("rung", RUNGS)
async def test_a_prompt_and_its_reply_are_as_in_transformers(tiny, device, rung, name, dtype):
    await assert_as_in_transformers(tiny(name), device, rung, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rung", "model_type", "dtype"), sorted(HOSTED))
async def test_so_are_a_hosted_models(device, rung, model_type, dtype):
    model = tiny_models.checkpoint(model_type, **EVERY_EXPERT if dtype == "bfloat16" else {})
    await assert_as_in_transformers(model, device, rung, dtype)
