"""The plainest run of each path, so that a new machine's first failure names its cause."""

import pytest

from hocket.check.reference import Reference
from tests.support.engines import greedy, prompt, running

RUNGS = {
    "eager": {"enforce_eager": True, "overlap_scheduling": False},
    "graphs": {},
    "ranks": {"tensor_parallel_size": 2, "micro_batching": "on"},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek"])
@pytest.mark.parametrize("rung", RUNGS)
async def test_a_prompt_and_its_reply_are_as_in_transformers(tiny, device, rung, name, dtype):
    settings = RUNGS[rung] | {"device": device, "dtype": dtype, "max_num_seqs": 2}
    async with running(tiny(name), **settings) as engine:
        params = greedy(8, logprobs=3, prompt_logprobs=0)
        results = await engine.complete([prompt(40), prompt(3)], params)
    verdict = Reference(engine.config, dtype, results).judge(results)
    assert verdict.passed, verdict
