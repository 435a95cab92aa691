"""What is right: transformers in fp32, and sampling written out plainly."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers

from hocket.check.original import Original
from hocket.check.reference import Reference
from hocket.engine.resolve import describe_model
from hocket.models.weights.checkpoint import Checkpoint
from tests.support.tiny_models import auto_class


@functools.cache
def model(folder):
    """Eager attention, since the others leave out soft caps."""
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logits(folder, ids):
    return model(folder)(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def judged(config, dtype, results):
    """The verdict of `hocket check` on these results."""
    checkpoint = Checkpoint.open(config.model)
    original = Original(config, checkpoint, describe_model(config, checkpoint))
    return Reference(original, dtype, config.kv_cache_dtype, results).judge(results)


def assert_greedy(folder, result, tolerance=2e-4):
    """Every token is the reference's best, and every logprob that was asked for is its own."""
    prompt, tokens = result.prompt_token_ids, result.token_ids
    expected = logits(folder, prompt + tokens).log_softmax(1)
    assert tokens == expected[len(prompt) - 1 : -1].argmax(1).tolist()
    entries = dict(enumerate(result.logprobs or [], len(prompt)))
    if result.prompt_logprobs is not None:
        assert result.prompt_logprobs[0] is None and len(result.prompt_logprobs) == len(prompt)
        entries |= dict(enumerate(result.prompt_logprobs[1:], 1))
    for position, entry in entries.items():
        row = expected[position - 1]
        assert entry.token_id == (prompt + tokens)[position]
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=tolerance)
        best = row.topk(len(entry.top)).values.tolist()
        assert list(entry.top.values()) == pytest.approx(best, abs=tolerance)
        assert row[list(entry.top)].tolist() == pytest.approx(best, abs=tolerance)


def _mix(x):
    x = np.asarray(x, np.uint64) & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


def noise(key, position, vocab):
    a = _mix(key[0] + _mix(position))
    bits = _mix(_mix(np.arange(vocab, dtype=np.uint64) ^ a) + _mix(key[1] ^ a)) >> 9
    return torch.from_numpy(-np.log(-np.log((bits + 0.5) / 2**23)))


def processed(row, sampling, prompt, generated):
    """One row's logits as they are sampled, through transformers' own processors."""
    row, ids = row.double().clone(), torch.tensor([prompt + generated])
    for token, bias in sampling.logit_bias.items():
        row[token] += bias
    if len(generated) < sampling.min_tokens:
        row[list(sampling.stop_ids)] = -math.inf
    repeat = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    row = repeat(ids, row[None])
    for token in set(generated):
        row[0, token] -= sampling.presence_penalty + sampling.frequency_penalty * generated.count(
            token
        )
    if sampling.temperature:
        row = row / sampling.temperature
        if sampling.top_k > 0:
            row = transformers.TopKLogitsWarper(sampling.top_k)(ids, row)
        if sampling.top_p < 1:
            row = transformers.TopPLogitsWarper(sampling.top_p)(ids, row)
        row = transformers.MinPLogitsWarper(sampling.min_p)(ids, row)
    return row[0]


def sample(row, sampling, prompt, generated):
    row = processed(row, sampling, prompt, generated)
    if sampling.temperature:
        row = row + noise(sampling.key, len(prompt) + len(generated), len(row))
    return row.argmax().item()


@torch.no_grad()
def embedding(folder, ids, rows=slice(-1, None)):
    hidden = model(folder).base_model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
    return pytest.approx(
        torch.nn.functional.normalize(hidden[rows].mean(0), dim=0).tolist(), abs=2e-5
    )


def embeds(folder, ids):
    return model(folder).get_input_embeddings()(torch.tensor(ids))
