"""CUDA's `LowRank` against plain torch, where its tiles, teams and splits have their edges."""

import pytest
import torch

from tests.support.kernels import assert_close, plain, randn
from tests.support.low_rank import added

COUNT = 5


@pytest.fixture
def gpu(ops):
    if ops.host_reads_are_free:
        pytest.skip("the CPU has other edges")
    return ops


def factors(ops, widths, inputs, rank):
    a = plain(randn(ops, COUNT, len(widths), rank, inputs) / inputs**0.5)
    return a, plain(randn(ops, COUNT, sum(widths), rank) / rank**0.5)


@pytest.mark.parametrize(
    ("widths", "inputs", "rank", "fan"),
    [([260, 0, 7], 40, 3, 1), pytest.param([9], 1100, 20, 2, marks=pytest.mark.exhaustive)],
)
def test_each_row_gets_its_own_pairs_product_whatever_the_others(gpu, widths, inputs, rank, fan):
    low_rank = gpu.low_rank(COUNT, widths, inputs, rank + 1)
    a, b = factors(gpu, widths, inputs, rank)
    low_rank.write(0, low_rank.pack(a, b))
    pairs = torch.tensor([4, 0, -1, 4, *[2] * 14, 0, 3])
    x = randn(gpu, inputs, len(pairs) // fan).T
    before = randn(gpu, len(pairs), sum(widths))
    out = before.clone()
    low_rank.add(out, x, pairs.to(gpu.device))
    assert_close(gpu, out, added(plain(before), plain(x), pairs, a, b, widths).float())
    alone = before[-fan:].clone()
    low_rank.add(alone, x[-1:], pairs.to(gpu.device)[-fan:])
    assert alone.equal(out[-fan:])


def test_what_a_pair_held_before_is_never_read(gpu):
    widths = [8, 8]
    low_rank = gpu.low_rank(COUNT, widths, 16, 18)
    stale = (each * torch.nan for each in factors(gpu, widths, 16, 18))
    low_rank.write(0, low_rank.pack(*stale))
    low_rank.clear(0, 1)
    a, b = factors(gpu, widths, 16, 2)
    a[0] = 0
    a[1, 1] = 0  # An adapter need not have every part.
    low_rank.write(1, low_rank.pack(a[1:3], b[1:3]))
    pairs = torch.tensor([0, 1, 2])
    x = randn(gpu, 3, 16)
    out = x.new_ones(3, 16, dtype=torch.float32)
    low_rank.add(out, x, pairs.to(gpu.device))
    assert_close(gpu, out, added(torch.ones(3, 16), plain(x), pairs, a, b, widths).float())
