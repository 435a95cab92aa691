import random

import numpy as np
import pytest
import torch

from hocket.runtime.devices.device import open_device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Sampling, Step
from hocket.runtime.sampling.sampler import Sampler
from tests.support import reference

VOCAB, ROWS = 5000, 8


def random_sampling(draw):
    return Sampling(
        key=(draw.getrandbits(32), draw.getrandbits(32)),
        temperature=draw.choice([0, 0.5, 1, 1.7]),
        top_k=draw.choice([0, 0, -1, 1, 7, 300, 10**6]),
        top_p=draw.choice([1, 1, 0.1, 0.6, 0.9]),
        min_p=draw.choice([0, 0, 0.05, 1]),
        presence_penalty=draw.choice([0, 0, 1.5]),
        frequency_penalty=draw.choice([0, 0, -0.7]),
        repetition_penalty=draw.choice([1, 1, 1.4]),
        logit_bias=draw.choice([{}, {3: 9.0, 4: -100.0}]),
        min_tokens=draw.choice([0, 4, 5]),
        stop_ids=frozenset([3]),
        logprobs=draw.choice([None, 0, 5]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_sampled_as_if_alone(device, seed):
    draw, opened = random.Random(seed), open_device(device, "float32", None)
    torch.manual_seed(seed)
    logits, processed = torch.randn(ROWS, VOCAB + 9) * draw.choice([0.5, 3]), seed % 2
    logits[:, :8] += 4
    logits[:, VOCAB:] += 5
    admissions = [
        Admission(slot, draw.choices(range(8), k=4 + length), 0, length, random_sampling(draw))
        for slot, length in zip(draw.sample(range(ROWS), ROWS), range(1, ROWS + 1), strict=True)
    ]
    with opened.scope():
        slots = Slots(opened, ROWS, 32)
        slots.tokens.fill_(5)  # left by the slots' last owners
        slots.update(Step(0, admissions))
        sampler = Sampler(opened, slots, VOCAB, processed)
        for admission in admissions:
            sampler.admit(admission)
        which, positions = np.array([(a.slot, len(a.tokens)) for a in admissions]).T.copy()
        tokens, ranking = sampler.sample(
            logits.to(device, copy=True), which, opened.upload(which), opened.upload(positions), 12
        )
        tokens, entries = tokens.tolist(), ranking.entries()
    for row, admission in enumerate(admissions):
        asked, cut = admission.sampling, admission.prompt_len
        arguments = logits[row, :VOCAB], asked, admission.tokens[:cut], admission.tokens[cut:]
        assert tokens[row] == reference.sample(*arguments), asked
        assert (row in entries) == (asked.logprobs is not None)
        if row in entries:
            expected = (reference.processed(*arguments) if processed else logits[row]).log_softmax(
                0
            )
            assert entries[row].logprob == pytest.approx(expected[tokens[row]].item(), abs=1e-3)
            values, ids = expected[:VOCAB].topk(asked.logprobs)
            assert list(entries[row].top) == ids[values.isfinite()].tolist()
