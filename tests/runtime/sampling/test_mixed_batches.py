"""Rows that share a step cost about what they cost apart: none is padded to the largest."""

import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hocket import SamplingParams
from hocket.runtime.devices.device import open_device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Drafting, Sampling, Step
from hocket.runtime.sampling.drafts import DraftPlan, NgramDrafter
from hocket.runtime.sampling.sampler import Sampler
from tests.support import reference
from tests.support.engines import prompt, running


class Work(TorchDispatchMode):
    """Counts the elements of the tensors that are made."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and not op._schema.is_mutable:
            tensors = result if isinstance(result, tuple) else [result]
            self.elements += sum(t.numel() for t in tensors if torch.is_tensor(t))
        return result


def admitted(texts, samplings, decoding=False):
    device = open_device("cpu", "float32", None)
    slots = Slots(device, len(texts), max(map(len, texts)) + 3)
    slots.tokens.fill_(5)  # left by the slots' last owners
    admissions = [
        Admission(slot, text, len(text) - decoding, len(text) // 2, sampling)
        for slot, (text, sampling) in enumerate(zip(texts, samplings, strict=True))
    ]
    slots.update(Step(0, admissions))
    return device, slots, admissions


def sample(texts, samplings, logits):
    device, slots, admissions = admitted(texts, samplings)
    sampler = Sampler(device, slots, logits.shape[1], False)
    for admission in admissions:
        sampler.admit(admission)
    which = np.arange(len(texts))
    lengths = torch.tensor([len(text) for text in texts])
    logits = logits.clone()
    with Work() as work:
        tokens, _ = sampler.sample(logits, which, torch.tensor(which), lengths, int(lengths.max()))
    return tokens.tolist(), work.elements


def text(length, vocab=50):
    return random.Random(length).choices(range(vocab), k=length)


def test_a_long_sequence_does_not_lengthen_the_others_penalties():
    texts = [text(20_000), *(text(length) for length in range(100, 150))]
    asked = Sampling(frequency_penalty=0.3, presence_penalty=0.2, repetition_penalty=1.3)
    logits = torch.randn(len(texts), 50, generator=torch.Generator().manual_seed(0))
    tokens, together = sample(texts, [asked] * len(texts), logits)
    _, long = sample(texts[:1], [asked], logits[:1])
    _, short = sample(texts[1:], [asked] * 50, logits[1:])
    assert together <= 1.1 * (long + short)
    for token, row, ids in zip(tokens, logits, texts, strict=True):
        assert token == reference.sample(row, asked, ids[: len(ids) // 2], ids[len(ids) // 2 :])


@pytest.mark.parametrize(
    "costly",
    [
        Sampling(temperature=2, top_p=0.99),
        Sampling(temperature=1, top_k=9000),
        Sampling(temperature=1, top_k=5, logprobs=20),
    ],
)
def test_one_rows_cut_or_logprobs_are_not_done_for_all(costly):
    samplings = [costly, *[Sampling(temperature=1, top_k=5)] * 20]
    texts = [[1, 2]] * len(samplings)
    logits = torch.randn(len(texts), 10_000, generator=torch.Generator().manual_seed(0))
    tokens, together = sample(texts, samplings, logits)
    first, alone = sample(texts[:1], samplings[:1], logits[:1])
    rest, others = sample(texts[1:], samplings[1:], logits[1:])
    assert tokens == first + rest
    assert together <= alone + others + 2 * logits.shape[1]  # Its own row may be copied.


async def test_a_large_step_is_sampled_in_blocks_with_the_same_results(llama, monkeypatch):
    params = [
        SamplingParams(
            max_tokens=5,
            seed=row,
            top_p=0.9,
            frequency_penalty=0.5,
            logprobs=row if row % 3 else None,
            prompt_logprobs=1,
            regex="[a-f]{9}" if row in (1, 4) else None,
        )
        for row in range(7)
    ]
    prompts = [prompt(3 + row) for row in range(7)]
    async with running(llama) as engine:
        expected = await engine.complete(prompts, params)
        monkeypatch.setattr("hocket.runtime.sampling.logprobs._CPU_LOGITS", 2 * 258)
        results = await engine.complete(prompts, params)
        assert (await engine.stats()).migrations == 0  # A new replica would hide a crash.
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        entries = [[*each.prompt_logprobs[1:], *(each.logprobs or [])] for each in (ours, theirs)]
        for a, b in zip(*entries, strict=True):
            assert a.logprob == pytest.approx(b.logprob, abs=1e-4)
            assert a.top == pytest.approx(b.top, abs=1e-4)


async def draft(texts):
    device, slots, _ = admitted(texts, [Sampling()] * len(texts), decoding=True)
    runs = list(range(len(texts)))
    drafts = [Drafting(run, 3) for run in runs]
    step = Step(0, slots=runs, longest=max(map(len, texts)) + 3, drafts=drafts)
    drafter = NgramDrafter(device, slots, 50)
    with Work() as work:
        await drafter.draft(DraftPlan.of(step))
    return [slots.tokens[run, len(texts[run]) :][:3].tolist() for run in runs], work.elements


def continuation(ids):
    def merit(end):
        backs = [back for back in range(min(6, end + 1)) if ids[end - back] == ids[-1 - back]]
        return sum(32 >> back for back in backs), end

    loop = ids[max(range(len(ids) - 1), key=merit) + 1 :]
    return (loop * 3)[:3]


async def test_a_long_sequence_does_not_lengthen_the_others_search_for_drafts():
    texts = [text(20_000, 9), *(text(length, 3) for length in range(7, 400, 8))]
    drafts, together = await draft(texts)
    _, long = await draft(texts[:1])
    _, short = await draft(texts[1:])
    assert together <= 1.1 * (long + short)
    assert drafts == [continuation(ids) for ids in texts]
