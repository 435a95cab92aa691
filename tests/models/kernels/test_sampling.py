"""Each device's penalties, cuts, likeliest tokens and Gumbel-max sampling."""

import math
import random

import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.sampling import Draws, SlotSettings
from hocket.runtime.messages import Sampling
from tests.support import reference
from tests.support.kernels import plain

VOCAB = 5000


def varied_logits():
    """Flat, usual and steep rows; one with huge values, and one with only ten possible tokens."""
    logits = torch.randn(5, VOCAB) * torch.tensor([[0.02], [3], [50], [3], [3]])
    logits[3, 100:] -= 1e30
    logits[4, 10:] = -torch.inf
    return logits


def draws_for(ops, settings, vocab=VOCAB, positions=None):
    """The rows take the slots from last to first."""
    slots = torch.arange(len(settings)).flip(0)
    positions = slots if positions is None else torch.tensor(positions)
    table = torch.tensor(settings[::-1], dtype=torch.float64)
    return Draws(*(each.to(ops.device) for each in (slots, positions, table)), vocab)


def cut(ops, logits, settings, vocab=VOCAB):
    logits = logits.to(ops.device, copy=True)
    ops.sample(logits, draws_for(ops, settings, vocab), cuts=True, keeps=True)
    return plain(logits)[:, :vocab]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(1, 1, 0), (300, 1, 0), (0, 0.9, 0), (0, 1e-6, 0), (0, 1, 0.05), (70, 0.6, 0.01)],
)
def test_a_cut_keeps_what_transformers_keeps_and_leaves_other_rows_alone(ops, top_k, top_p, min_p):
    asked = Sampling(temperature=1, top_k=top_k, top_p=top_p, min_p=min_p)
    logits = torch.cat([torch.randn(1, VOCAB), varied_logits()])
    expected = [logits[0], *(reference.processed(row, asked, [0], []) for row in logits[1:])]
    log_min_p = math.log(min_p) if min_p else -math.inf
    settings = [SlotSettings(top_k=top_k, top_p=top_p, log_min_p=log_min_p)] * 5
    assert torch.equal(cut(ops, logits, [SlotSettings(), *settings]), torch.stack(expected).float())


def test_tied_logits_are_all_kept(ops):
    logits = (torch.arange(VOCAB) % 3).float().repeat(2, 1)
    expected = logits.masked_fill(logits < 2, -math.inf)
    assert torch.equal(cut(ops, logits, [SlotSettings(top_k=5), SlotSettings(top_p=0.1)]), expected)


def floors_by_sorting(logits, own):
    """The floors for a little more top-p and a little less, since sums round."""
    best = logits.sort(descending=True).values.double()
    best = best[best >= best[own.top_k - 1]]
    chances = best.softmax(0).cumsum(0)
    lasts = [
        (chances < own.top_p + error).sum().clamp(max=len(best) - 1) for error in (2e-6, -2e-6)
    ]
    return best[torch.stack(lasts)] if own.top_p < 1 else best[[-1, -1]]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 4))]
)
def test_a_cut_finds_the_floor_that_a_sort_does(ops, seed):
    """Among bf16's many ties, at any temperature, and before columns that are no tokens."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    vocab = 9001
    logits = torch.randn(6, vocab + 7) * torch.tensor([[1e-4], [0.02], [1], [3], [3], [40]]) + 9
    logits[1::2] = logits[1::2].bfloat16().float()
    logits[:, vocab:] = 1000
    logits[4, 7] += 200
    settings = [
        SlotSettings(
            temperature=draw.choice([0.01, 0.7, 1, 30]),
            top_k=draw.choice([0, 0, 2, 50, 8000]),
            top_p=draw.choice([1, 0.05, 0.5, 0.95, 0.999]),
        )
        for _ in logits
    ]
    for row, own, kept in zip(logits, settings, cut(ops, logits, settings, vocab), strict=True):
        scaled = row[:vocab] / torch.tensor(own.temperature)
        lowest, highest = floors_by_sorting(scaled, own)
        floor = kept[kept.isfinite()].min()
        assert lowest <= floor <= highest, own
        assert torch.equal(kept, scaled.masked_fill(scaled < floor, -math.inf))


def test_a_rows_cut_is_the_same_alone_and_wherever_it_begins(ops):
    logits = varied_logits()[:3, 1:]
    settings = [SlotSettings(temperature=0.7, top_p=0.9)] * 3
    together = cut(ops, logits.contiguous(), settings, VOCAB - 1)
    for row in 0, 1:
        assert cut(ops, logits[row : row + 1], settings[:1], VOCAB - 1)[0].equal(together[row])


def test_penalties_count_only_a_rows_own_tokens(ops):
    vocab = 40
    logits = torch.randn(4, vocab + 3)
    tokens = torch.randint(-1, vocab + 3, (4, 2100), dtype=torch.int32)
    lengths = [2090, 30, 25, 30]
    settings = [
        SlotSettings(presence=0.3, frequency=0.01, repetition=1.3, prompt_len=20),
        SlotSettings(),
        SlotSettings(repetition=0.8, own_start=10, prompt_len=20),
        SlotSettings(presence=-1, frequency=0.7, prompt_len=9),
    ]
    expected = logits.clone()
    for row, own, ids, length in zip(expected, settings, tokens.flip(0), lengths, strict=True):
        for token in set(ids[own.own_start : length].tolist()) & set(range(vocab)):
            count = (ids[own.prompt_len : length] == token).sum().float()
            logit = row[token]
            repetition = torch.tensor(own.repetition)
            logit = logit / repetition if logit > 0 else logit * repetition
            row[token] = logit - own.frequency * count - own.presence * (count > 0)
    logits = logits.to(ops.device)
    ops.penalise(logits, draws_for(ops, settings, vocab, lengths), tokens.to(ops.device))
    assert torch.equal(plain(logits), expected)


@pytest.mark.parametrize("count", [1, 20, VOCAB - 1])
def test_the_likeliest_tokens_come_best_first(ops, count):
    logits = varied_logits()[:, :-1]
    tokens = ops.likeliest(logits.to(ops.device), count).cpu()
    assert torch.equal(logits.gather(1, tokens), logits.topk(count).values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_rows_that_are_not_finite_still_give_real_tokens(ops):
    logits = torch.randn(6, VOCAB)
    for row, bad in enumerate([math.nan, math.inf, -math.inf]):
        logits[row] = bad
        logits[row + 3, ::7] = bad
    logits = logits.to(ops.device)
    likeliest = ops.likeliest(logits, 3)
    settings = [SlotSettings(noisy=True, top_k=50, top_p=0.9, log_min_p=-3)] * 6
    sampled = ops.sample(logits, draws_for(ops, settings), cuts=True)
    assert set(likeliest.flatten().tolist() + sampled.tolist()) <= set(range(VOCAB))


def test_every_device_draws_the_same_noise(ops):
    logits = torch.randn(12, VOCAB)
    logits[:, ::3] = -torch.inf
    keys = torch.randint(1 << 32, (12, 2)).tolist()
    settings = [SlotSettings(*key, noisy=row > 1) for row, key in enumerate(keys)]
    positions = [999 * row for row in range(12)]
    expected = [
        (row + reference.noise(key, position, VOCAB) * own.noisy).argmax().item()
        for row, key, own, position in zip(logits, keys, settings, positions, strict=True)
    ]
    draws = draws_for(ops, settings, positions=positions)
    assert ops.sample(logits.to(ops.device), draws, cuts=False).tolist() == expected


def test_samples_follow_the_distribution_across_positions_and_across_keys():
    ops = CpuOps(torch.float32)
    chances = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01])
    draws = 40_000
    counting = torch.arange(draws)
    for column in range(3):
        keys = torch.zeros(3, draws, dtype=torch.int64)
        keys[column] = counting
        table = torch.tensor(SlotSettings(noisy=True), dtype=torch.float64).repeat(draws, 1)
        table[:, :2] = keys[:2].T
        logits = chances.log().repeat(draws, 1)
        tokens = ops.sample(logits, Draws(counting, keys[2], table, 5), cuts=False)
        pairs = (tokens[::2] * 5 + tokens[1::2]).bincount(minlength=25)
        expected = torch.outer(chances, chances).flatten() * draws / 2
        assert ((pairs - expected) ** 2 / expected).sum() < 52  # chi-squared, 24 degrees, p = 0.001
