"""Each device's cuts, likeliest tokens and Gumbel-max sampling."""

import math

import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps
from hocket.runtime.messages import Sampling
from tests.support import reference

VOCAB = 5000


def varied_logits():
    """Flat, usual and steep rows; one with huge values, and one with only ten possible tokens."""
    logits = torch.randn(5, VOCAB) * torch.tensor([[0.02], [3], [50], [3], [3]])
    logits[3, 100:] -= 1e30
    logits[4, 10:] = -torch.inf
    return logits


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(1, 1, 0), (300, 1, 0), (VOCAB, 0.9, 0), (VOCAB, 1e-6, 0), (VOCAB, 1, 0.05), (70, 0.6, 0.01)],
)
def test_a_cut_keeps_what_transformers_keeps_and_leaves_other_rows_alone(ops, top_k, top_p, min_p):
    asked = Sampling(temperature=1, top_k=top_k, top_p=top_p, min_p=min_p)
    logits = torch.cat([torch.randn(1, VOCAB), varied_logits()])
    expected = [logits[0], *(reference.processed(row, asked, [0], []) for row in logits[1:])]
    cuts = torch.tensor([[top_k, top_p, math.log(min_p) if min_p else -math.inf]] * 5)
    ours = logits.to(ops.device, copy=True)
    ops.cut(ours, torch.arange(1, 6, device=ops.device), cuts.to(ops.device), top_k)
    assert torch.equal(ours.cpu(), torch.stack(expected).float())


def test_tied_logits_are_all_kept(ops):
    logits = (torch.arange(VOCAB, device=ops.device) % 3).float().repeat(2, 1)
    cuts = torch.tensor([[5, 1, -math.inf], [VOCAB, 0.1, -math.inf]], device=ops.device)
    expected = logits.masked_fill(logits < 2, -math.inf)
    ops.cut(logits, torch.arange(2, device=ops.device), cuts, VOCAB)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("count", [1, 20, VOCAB - 1])
def test_the_likeliest_tokens_come_best_first(ops, count):
    logits = varied_logits()[:, :-1]
    tokens = ops.likeliest(logits.to(ops.device), count).cpu()
    assert torch.equal(logits.gather(1, tokens), logits.topk(count).values)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_rows_that_are_not_finite_still_give_real_tokens(bad):
    ops = CpuOps(torch.float32)
    logits = torch.randn(2, VOCAB)
    logits[0] = bad
    logits[1, ::7] = bad
    likeliest = ops.likeliest(logits, 3)
    ops.cut(logits, torch.arange(2), torch.tensor([[50, 0.9, -3]] * 2), 50)
    sampled = ops.gumbel_argmax(logits, torch.ones(2, 3, dtype=torch.int64))
    assert set(likeliest.flatten().tolist() + sampled.tolist()) <= set(range(VOCAB))


def test_every_device_draws_the_same_noise(ops):
    logits = torch.randn(12, 5000)
    logits[:, ::3] = -torch.inf
    keys = torch.cat([torch.randint(1 << 32, (12, 2)), torch.arange(-2, 10)[:, None] * 999], 1)
    expected = [
        (row + reference.noise(key, position, 5000) if position >= 0 else row).argmax().item()
        for row, (*key, position) in zip(logits, keys.tolist(), strict=True)
    ]
    assert ops.gumbel_argmax(logits.to(ops.device), keys.to(ops.device)).tolist() == expected


def test_samples_follow_the_distribution_across_positions_and_across_keys():
    chances = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01])
    draws = 40_000
    for column in range(3):
        keys = torch.zeros(draws, 3, dtype=torch.int64)
        keys[:, column] = torch.arange(draws)
        tokens = CpuOps(torch.float32).gumbel_argmax(chances.log().repeat(draws, 1), keys)
        pairs = (tokens[::2] * 5 + tokens[1::2]).bincount(minlength=25)
        expected = torch.outer(chances, chances).flatten() * draws / 2
        assert ((pairs - expected) ** 2 / expected).sum() < 52  # chi-squared, 24 degrees, p = 0.001
