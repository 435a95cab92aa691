"""With vLLM as the engine, its extra request fields and `vllm_args` reach it."""

import importlib.util

import pytest

from hocket import EngineConfig, EngineError, InvalidRequestError, SamplingParams
from hocket.actors.vllm import check_settings
from tests.support.checkpoints import REAL_MODEL
from tests.support.engines import greedy, managed_replica, running

needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="needs vLLM: run scripts/test-vllm"
)
VLLM = {"engine": "vllm", "enforce_eager": True, "max_model_len": 128}
PROMPT = "One, two, three,"
ASKED = [
    greedy(12),
    greedy(12, bad_words=["four"], prompt_logprobs=0),
    greedy(12, bad_words=["five, six", "seven"], n=2),
    greedy(12, allowed_token_ids=list(range(500, 1500)), bad_words=["four"]),
    greedy(12, stop=" six", include_stop_str_in_output=True),
    greedy(12, stop_token_ids=[28], include_stop_str_in_output=True),
    greedy(12, allowed_token_ids=[1], skip_special_tokens=False),
    greedy(12, truncate_prompt_tokens=2),
]


def comparable(result):
    ranks = [entry and entry.rank for entry in result.prompt_logprobs or []]
    choices = [(each.token_ids, each.text, each.stop_reason) for each in result.choices]
    return result.prompt_token_ids, ranks, choices


@pytest.mark.parametrize("name", ["max_num_seqs", "--max-num-seqs", "scheduling_policy"])
async def test_an_argument_that_hocket_sets_is_refused(llama, name):
    with pytest.raises(ValueError, match="vllm_args cannot set"):
        async with running(llama, engine="vllm", vllm_args={name: 1}):
            pass


def test_a_value_that_only_vllm_has_passes_unless_hockets_setting_is_given(llama):
    passed = {"engine": "vllm", "vllm_args": {"load_format": "mistral"}}
    check_settings(EngineConfig(llama, **passed))
    with pytest.raises(ValueError, match="vllm_args cannot set load_format"):
        check_settings(EngineConfig(llama, **passed, load_format="dummy"))


@needs_vllm
@pytest.mark.timeout(900)
async def test_an_argument_that_vllm_lacks_is_named(llama):
    with pytest.raises(EngineError, match="vLLM has no engine argument blok_size"):
        async with running(llama, **VLLM, vllm_args={"blok_size": 64}):
            pass


@needs_vllm
@pytest.mark.timeout(900)
async def test_both_engines_give_the_same():
    prompts = [PROMPT] * len(ASKED)
    async with running(REAL_MODEL, max_model_len=128) as engine:
        expected = await engine.complete(prompts, ASKED)
    assert len({result.text for result in expected}) == len(ASKED)
    async with running(REAL_MODEL, **VLLM, vllm_args={"--block-size": 64}) as engine:
        llm = managed_replica(engine, "both").replica.placement.scheduler.actor._llm
        assert llm.vllm_config.cache_config.block_size == 64
        results = await engine.complete(prompts, ASKED)
        for refused in (
            {"allowed_token_ids": list(range(1025))},
            {"bad_words": [str(number) for number in range(129)]},
            {"bad_words": ["a"], "regex": "b"},
        ):
            with pytest.raises(InvalidRequestError, match=f"^{next(iter(refused))}: "):
                await engine.complete([PROMPT], SamplingParams(**refused))
    assert list(map(comparable, results)) == list(map(comparable, expected))
