"""Rows that are packed into strips read back as they were."""

import pytest
import torch

from hocket.models.kernels.cpu.arena import Arena
from hocket.models.kernels.cpu.strips import STRIPS, read_outputs, write_outputs
from hocket.models.kernels.cpu.tiles import LANES, PAIR


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.int16])
@pytest.mark.parametrize("depth", [1, LANES, 2 * LANES + 5])
def test_only_the_given_outputs_change(dtype, depth):
    strips = Arena().zeros((STRIPS, 4, depth, LANES), dtype)
    expected = torch.zeros(4 * PAIR, depth, dtype=dtype)
    for first, count in (0, PAIR), (PAIR - 3, 2 * PAIR + 7), (5, 2), (3 * PAIR, PAIR):
        rows = torch.arange(first, first + count * depth).view(count, depth).to(dtype)
        write_outputs(strips, first, rows)
        expected[first : first + count] = rows
        assert read_outputs(strips, torch.arange(4 * PAIR)).equal(expected)
