"""The CPU's product for adapters."""

import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps
from tests.support.engines import cases
from tests.support.low_rank import added

_TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 1e-2, torch.float16: 1e-3}
_DTYPES = cases(list(_TOLERANCES), quick=[torch.float32, torch.bfloat16])


def filled(dtype, widths, inputs, rank):
    """Five pairs. The last is cleared, and the first has no last part."""
    torch.manual_seed(0)
    a = torch.randn(5, len(widths), rank, inputs)
    b = torch.randn(5, sum(widths), rank)
    b[0, -widths[-1] :] = 0
    pairs = CpuOps(dtype).low_rank(5, widths, inputs, 40)
    pairs.write(
        0, pairs.pack(torch.randn(5, len(widths), 40, inputs), torch.ones(5, len(b[0]), 40))
    )
    pairs.write(0, pairs.pack(a, b))
    pairs.clear(4, 1)
    b[4] = 0
    return pairs, a, b


@pytest.mark.parametrize("dtype", _DTYPES)
@pytest.mark.parametrize(
    ("widths", "inputs", "rank"), [([40, 7, 33], 37, 5), ([640], 64, 16), ([600, 0, 5], 9, 33)]
)
def test_each_row_gets_its_pairs_product(dtype, widths, inputs, rank):
    pairs, a, b = filled(dtype, widths, inputs, rank)
    x = torch.randn(35, inputs)
    out = torch.randn(70, sum(widths))
    chosen = torch.randint(-1, 5, [70])
    chosen[10:45] = 2
    expected = added(out, x, chosen, a, b, widths)
    pairs.add(out, x, chosen)
    assert (out - expected).abs().max() < _TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.parametrize("dtype", _DTYPES)
def test_a_row_has_the_same_bits_among_any_others(dtype):
    pairs, _, _ = filled(dtype, [70, 30], 75, 11)
    x = torch.randn(60, 75)
    x[3] = torch.nan
    before = torch.randn(60, 100)
    chosen = torch.randint(-1, 3, [60])
    together = before.clone()
    pairs.add(together, x, chosen)
    for row in set(range(60)) - {3}:
        alone = before[row : row + 1].clone()
        pairs.add(alone, x[row : row + 1], chosen[row : row + 1])
        assert torch.equal(alone[0], together[row])
