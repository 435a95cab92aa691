"""Each device's norms and activation against plain torch."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from hocket.models.kernels.ops import GELU_TANH
from tests.support.kernels import EPS, assert_close, is_interpreted, plain, randn, rms_norm


def row_counts(ops):
    """The CPU shares many rows among its threads."""
    return [3] if is_interpreted(ops) else [1, 3, 70]


@pytest.mark.parametrize("width", [72, 4096])
def test_add_norm_leaves_the_sum_in_the_residual(ops, width):
    weight = randn(ops, width)
    for rows in row_counts(ops):
        x = randn(ops, rows, width)
        residual = randn(ops, rows, width)
        total = plain(x) + plain(residual)
        assert_close(ops, ops.add_norm(x, residual, weight, EPS), rms_norm(total, plain(weight)))
        assert_close(ops, residual, total)


def test_rms_norm_takes_any_shape_and_strides_and_an_fp32_weight(ops):
    weight = torch.randn(13)
    for rows in row_counts(ops):
        whole = randn(ops, 1, rows, 2, 20)
        for x in whole[..., 4:17].transpose(1, 2), whole[0, 0, 0, :13]:
            before = plain(x)
            assert_close(ops, ops.rms_norm(x, weight.to(ops.device), EPS), rms_norm(before, weight))
            assert plain(x).equal(before)


def test_a_tensor_that_changed_in_place_is_read_again(ops):
    weight = randn(ops, 8)
    for x in randn(ops, 2, 8), randn(ops, 8, 2).T:
        ops.rms_norm(x, weight, EPS)
        x.add_(1)
        weight.neg_()
        assert_close(ops, ops.rms_norm(x, weight, EPS), rms_norm(plain(x), plain(weight)))


@pytest.mark.parametrize(("dim", "width"), [(16, 16), (80, 20)])
def test_rotate_turns_the_first_channels_half_against_half(ops, dim, width):
    for rows in row_counts(ops):
        x = randn(ops, 3, rows, dim).transpose(0, 1)
        cos, sin = randn(ops, 2, rows, width)
        low, high, rest = plain(x).split([width // 2, width // 2, dim - width], -1)
        turned = torch.cat([low, high], -1) * plain(cos).unsqueeze(1)
        turned += torch.cat([-high, low], -1) * plain(sin).unsqueeze(1)
        assert_close(ops, ops.rotate(x, cos, sin), torch.cat([turned, rest], -1))


def test_gate(ops):
    for rows in row_counts(ops):
        x = randn(ops, rows, 2 * 1100)
        x[0, :4] = torch.tensor([-10.0, 10.0, -80.0, 200.0])
        gate, up = plain(x).chunk(2, 1)
        assert_close(ops, ops.gate(x), silu(gate) * up)
        assert_close(ops, ops.gate(x, GELU_TANH), gelu(gate, approximate="tanh") * up)


def test_gelu_tanh(ops):
    x = randn(ops, 2, 60, 37) * 4
    assert_close(ops, ops.gelu_tanh(x), torch.nn.functional.gelu(plain(x), approximate="tanh"))
