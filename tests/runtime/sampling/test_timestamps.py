"""The sampler bans what transformers' processor for Whisper's timestamps bans."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from hocket.runtime.devices.device import open_device
from hocket.runtime.devices.slots import Slots
from hocket.runtime.messages import Admission, Sampling, Step, Timestamps
from hocket.runtime.sampling.sampler import Sampler

VOCAB, END, FIRST, ROWS = 60, 20, 24, 24
TIMED = Sampling(logit_bias={FIRST - 1: -np.inf}, timestamps=Timestamps(END, FIRST, 5))
KEYS = SimpleNamespace(
    no_timestamps_token_id=FIRST - 1, eos_token_id=END, max_initial_timestamp_index=5
)


def random_logits(draw):
    logits = torch.randn(1, VOCAB)
    logits[:, :FIRST] += draw.choice([0, 3])
    return logits


@pytest.mark.parametrize("seed", range(4))
def test_rows_at_any_point_of_their_replies_beside_rows_without_times(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    admissions = []
    logits = []
    expected = []
    for slot in range(ROWS):
        tokens = draw.choices(range(VOCAB), k=draw.choice([1, 3, 600]))  # Its times do not count.
        prompt_len = len(tokens)
        rules = WhisperTimeStampLogitsProcessor(KEYS, prompt_len)
        for _ in range(slot % 8):
            tokens.append(rules(torch.tensor([tokens]), random_logits(draw)).argmax().item())
        sampling = TIMED if slot % 5 else Sampling()
        admissions.append(Admission(slot, tokens, 0, prompt_len, sampling))
        logits.append(row := random_logits(draw))
        expected.append(rules(torch.tensor([tokens]), row) if sampling.timestamps else row)

    opened = open_device(device, "float32", None)
    with opened.scope():
        slots = Slots(opened, ROWS, 640)
        slots.tokens.fill_(VOCAB - 1)  # left by the slots' last owners
        slots.update(Step(0, admissions))
        sampler = Sampler(opened, slots, VOCAB, True)
        for admission in admissions:
            sampler.admit(admission)
        which = np.arange(ROWS)
        lengths = opened.upload(np.array([len(each.tokens) for each in admissions]))
        altered = torch.cat(logits).to(device)
        tokens, _ = sampler.sample(altered, which, opened.upload(which), lengths, 640)
        assert torch.equal(altered.cpu(), torch.cat(expected))
        assert tokens.tolist() == torch.cat(expected).argmax(1).tolist()
