"""The head and the sampler in a graph give the tokens that transformers' logits do."""

import random

import pytest
from msgspec.structs import replace

from hocket import SamplingParams
from hocket.runtime.execution.head_graphs import HeadGraphs
from hocket.runtime.execution.step_sampler import StepSampler
from tests.support.engines import cases, prompt, running
from tests.support.random_features import (
    assert_sampled,
    compare_at_random,
    random_params,
    random_settings,
)
from tests.support.runners import pad_as_a_gpu

HOST_FIELDS = ["min_tokens", "regex", "logit_bias", "bad_words", "allowed_token_ids"]


@pytest.fixture
def replays(monkeypatch):
    """The real and the padded rows of each. A CPU is given such graphs too."""
    seen = []
    replay = HeadGraphs.replay

    def counting(graphs, graph, hidden, checksums, count):
        seen.append((count, len(graph.rows)))
        return replay(graphs, graph, hidden, checksums, count)

    monkeypatch.setattr(StepSampler, "_gains_from_graphs", True)
    monkeypatch.setattr(HeadGraphs, "replay", counting)
    return seen


@pytest.mark.parametrize("drafter", [None, "ngram"])
async def test_rows_of_all_settings_share_a_graph_and_leave_it_for_the_host(
    llama, device, monkeypatch, random_drafts, replays, drafter
):
    if device == "cpu":
        pad_as_a_gpu(monkeypatch)
    fields = [
        {"temperature": 0, "max_tokens": 20},
        {"temperature": 0.7, "max_tokens": 20},
        {"top_p": 0.8, "max_tokens": 12},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "max_tokens": 12},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 1, "max_tokens": 12},
        {"logit_bias": {9: 4}, "logprobs": 1, "max_tokens": 3},
    ]
    params = [SamplingParams(seed=seed, **each) for seed, each in enumerate(fields)]
    prompts = [prompt(5 + row) for row in range(len(params))]
    async with running(llama, device=device, speculative_model=drafter) as engine:
        results = await engine.complete(prompts, params)
        for ids, asked, result in zip(prompts, params, results, strict=True):
            await assert_sampled(engine, llama, ids, asked, result)
        assert (await engine.stats()).migrations == 0
    assert len(results[-1].logprobs) == 3
    assert any(count < size for count, size in replays)


@pytest.mark.parametrize("seed", cases(range(3), quick=[]))
async def test_random_features_with_head_graphs(tiny, monkeypatch, random_drafts, replays, seed):
    def seldom_for_the_host(draw):
        params = random_params(draw)
        return params if draw.random() < 0.2 else replace(params, **dict.fromkeys(HOST_FIELDS))

    pad_as_a_gpu(monkeypatch)
    monkeypatch.setattr("tests.support.random_features.random_params", seldom_for_the_host)
    draw = random.Random(f"head {seed}")
    settings = random_settings(draw, tiny("llama", noise=0.005))
    settings["enforce_eager"] = False
    settings["tensor_parallel_size"] = 1 + seed % 2
    await compare_at_random(tiny("llama"), draw, settings)
    assert replays


async def test_a_decode_step_uploads_once_and_a_greedy_one_launches_no_cut(llama):
    pytest.importorskip("triton")
    from scripts.step_counts import Case, count_steps

    kinds = [Case("decode", sampling, sequences=1) for sampling in ("greedy", "top-p")]
    greedy, top_p = await count_steps(str(llama), kinds, max_num_batched_tokens=64)
    for counts in greedy, top_p:
        assert (counts.uploads, counts.replays) == (1, 2)
        assert counts.inside["triton.gumbel_max"] == 1
        assert counts.outside.total() <= 4
    assert "triton.weigh_blocks" in top_p.inside - greedy.inside
    assert "triton.weigh_blocks" not in greedy.inside
