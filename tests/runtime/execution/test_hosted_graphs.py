"""Hosted models' decode steps are captured with no read by the host, and replay rightly."""

import logging

import pytest

from hocket.models.native.decoder import Decoder
from hocket.runtime.execution.graph_shapes import Shape
from hocket.runtime.messages import REJECTED, Admission, Drafting, Sampling, Step
from tests.support import reference, tiny_models
from tests.support.engines import prompt
from tests.support.runners import run, runner_for

paper = pytest.importorskip("tests.support.paper_gpu")

QUICK = [("qwen3_next", 2), ("gpt_oss", 1)]
CASES = [
    pytest.param(name, ranks, marks=() if (name, ranks) in QUICK else pytest.mark.exhaustive)
    for name in tiny_models.MAIN_TYPES
    for ranks in (1, 2)
]


@pytest.mark.parametrize(("model_type", "ranks"), CASES)
async def test_a_decode_step_and_a_mixed_step_each_replay(model_type, ranks):
    settings = {"max_num_seqs": 2, "max_model_len": 128, "max_num_batched_tokens": 128}
    folder = tiny_models.checkpoint(model_type)
    with paper.paper_gpu():
        report = await paper.report_steps(folder, "bfloat16", ranks, **settings)
    assert report["prepare"].count("capture") == 3 + 4  # forwards, and heads
    assert any("attend" in entry for entry in report["prepare"])
    assert ("allreduce on communication" in report["prepare"]) == (ranks > 1)
    for step in report["decode"], report["mixed"]:
        assert "replay" in step
        assert not any("attend" in entry or "allreduce" in entry for entry in step)


@pytest.mark.parametrize("split", [0, 2, 5])
async def test_state_survives_a_capture_padding_rejected_drafts_and_a_split_in_a_run(device, split):
    folder = tiny_models.checkpoint("qwen3_next")
    settings = {"speculative_model": "ngram", "num_speculative_tokens": 2, "max_num_seqs": 2}
    mode = "on" if split else "off"
    runner = runner_for(folder, 8, device, True, micro_batching=mode, dtype="float32", **settings)
    texts = [prompt(9), prompt(5)]
    admissions = [
        Admission(slot, text, 0, len(text), Sampling(logprobs=0)) for slot, text in enumerate(texts)
    ]
    pages = [
        (number, slot, index, 1 + 4 * slot + index)
        for number, group in enumerate(runner.store.groups)
        for slot in (0, 1)
        for index in range(group.ring or 2)
    ]
    first = await run(runner, Step(0, admissions, pages, [0, 1], [9, 5], [0, 1], longest=9))
    for text, token in zip(texts, first.tokens, strict=True):
        text.append(token)
    with runner._device.scope():
        runner.model.capture([Shape(16, 2, False), Shape(8, 2, False), Shape(8, 1, False)])
    runner.model._run = None  # Only a graph can run the next steps.

    drafts = [Drafting(0, 2), Drafting(1, 2)]
    rejected = 0
    for number in range(1, 4):
        step = Step(number, [], [], [0, 1], [3, 3], [0, 1], longest=32, split=split, drafts=drafts)
        result = await run(runner, step)
        rejected += result.tokens.count(REJECTED)
        for row, token in enumerate(result.tokens):
            if token != REJECTED:
                text = texts[row // 3]
                expected = reference.logits(folder, text)[-1].log_softmax(0)[token]
                assert result.logprobs[row].logprob == pytest.approx(expected.item(), abs=1e-3)
                text.append(token)
    assert rejected


def test_a_model_that_reads_values_on_the_host_gets_no_graphs(llama, caplog, monkeypatch):
    monkeypatch.setattr(Decoder, "capturable", False)
    with caplog.at_level(logging.WARNING):
        runner = runner_for(llama, 1, graphs=True)
    assert runner.model.graphs is None
    assert "without graphs" in caplog.text
