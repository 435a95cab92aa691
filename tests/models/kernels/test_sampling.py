"""Each device's Gumbel-max sampling."""

import torch

from hocket.models.kernels.cpu.ops import CpuOps
from tests.support import reference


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
