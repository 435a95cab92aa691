"""Each device's `Matrix` and `Stack` against plain torch."""

import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps
from tests.support.kernels import assert_close, plain, randn

ODD_SHAPES = [(1, 7), (33, 1), (0, 8), (5, 0), (3, 6)]


def assert_takes_any_shape_and_strides(ops, outputs, inputs):
    """Small integers are exact in every dtype."""
    weight = torch.randint(-3, 4, (inputs, outputs)).float().T
    matrix = ops.matrix(outputs, inputs)
    matrix.write(0, weight)
    stack = ops.stack(1, outputs, inputs)
    stack.write(0, 0, weight)
    whole = torch.randint(-3, 4, (9, 9)).to(ops.device, ops.dtype)
    for x in whole[:3, :inputs], whole[:inputs].T, whole[:0, :inputs]:
        expected = plain(x) @ weight.T
        assert plain(matrix.multiply(x)).equal(expected)
        assert plain(matrix.multiply(x.unsqueeze(0))).equal(expected.unsqueeze(0))
        pairs = ops.experts.dispatch(x.new_zeros(len(x), 1, dtype=torch.int64), range(1), 1, None)
        assert plain(ops.experts.multiply(stack, x, pairs)).equal(expected)


@pytest.mark.parametrize(("outputs", "inputs"), ODD_SHAPES)
def test_a_matrix_has_any_shape_and_its_input_any_strides(ops, outputs, inputs):
    assert_takes_any_shape_and_strides(ops, outputs, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_has_one_that_the_cpu_packs_in_16_bits(dtype):
    for outputs, inputs in ODD_SHAPES:
        assert_takes_any_shape_and_strides(CpuOps(dtype), outputs, inputs)


@pytest.mark.parametrize(("rows", "fan", "held"), [(1, 2, 3), (150, 3, 5), (9, 1, 1), (4, 2, 0)])
def test_each_pair_meets_its_own_expert(ops, rows, fan, held):
    weights = randn(ops, 7, 136, 72) / 8
    x = randn(ops, rows, 72)
    stack = ops.stack(held, 136, 72)
    first = 1
    for expert in range(held):
        stack.write(expert, 100, weights[first + expert, 100:])
        stack.write(expert, 0, weights[first + expert, :100])
    chosen = torch.tensor([0, 1, 1, 1, 2, 4, 5, 6])[torch.randint(8, (rows * fan,))]
    by_row = chosen.view(rows, fan).to(ops.device)
    pairs = ops.experts.dispatch(by_row, range(first, first + held), 7, None)
    expected = (plain(weights)[chosen] @ plain(x).repeat_interleave(fan, 0).unsqueeze(2)).squeeze(2)
    ours = (first <= chosen) & (chosen < first + held)
    results = ops.experts.multiply(stack, x, pairs)
    assert_close(ops, plain(results)[ours], expected[ours])
    sums = ops.experts.combine(results, pairs, x.new_ones(rows, fan))
    assert_close(ops, sums, (expected * ours.unsqueeze(1)).view(rows, fan, -1).sum(1))
