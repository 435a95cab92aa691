"""Which input columns are scaled before a matrix is quantised."""

import pytest
import torch

from hocket.models.formats import format_for
from hocket.models.weights.column_scales import column_scales
from hocket.models.weights.quantise import quantise


def normal(rows, inputs=256):
    return torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows))


def test_small_weights_that_meet_large_inputs_are_not_rounded_away():
    weights = normal(600)
    weights[:, 5] /= 16
    inputs = normal(32)
    inputs[:, 5] *= 100
    scales = column_scales([weights])
    assert scales[5] == 1 / 16
    assert (scales == 1).sum() == 255

    def error(scales):
        held = quantise(weights / scales, format_for("int4", 256)).dequantise()
        return ((inputs * scales) @ held.T - inputs @ weights.T).norm()

    assert error(scales) < error(1) / 3


@pytest.mark.parametrize("rows", [1, 8, 32, 64, 1000])
def test_chance_scales_nothing(rows):
    assert (column_scales([normal(rows)]) == 1).all()


def test_zeros_scale_nothing():
    weights = normal(300)
    weights[:290, 0] = 0
    weights[:, 1] = 0
    weights[7] = 0
    assert (column_scales([weights]) == 1).all()
    assert (column_scales([torch.zeros(4, 8)]) == 1).all()


def test_fused_tensors_have_the_same_say():
    short = normal(128)
    short[:, 5] /= 16
    assert column_scales([normal(2048), short])[5] == 1 / 4
