"""Quantising plain rows: how near the result is, and what it may not depend on."""

import pytest
import torch

from hocket.models.formats import Format, format_for
from hocket.models.weights import quantise as module
from hocket.models.weights.quantise import quantise

INT8 = format_for("int8", 256)
INT4 = format_for("int4", 256)
FP8 = format_for("fp8", 256)
# With the most error, relative to normally distributed weights, that each may have.
ERRORS = {
    INT8: 0.007,
    INT4: 0.09,
    FP8: 0.027,
    Format(code="uint8", group=256, scale_type="float32", has_zero_points=True): 0.007,
    Format(code="uint4", group=32, scale_type="float16"): 0.095,
    Format(code="e2m1", group=32, scale_type="float8_e8m0fnu"): 0.12,
    Format(code="e2m1", group=16, scale_type="float8_e4m3fn", has_row_scales=True): 0.11,
}
every_format = pytest.mark.parametrize("format", ERRORS, ids=lambda f: f"{f.code}-{f.group}")
every_default = pytest.mark.parametrize("format", [INT8, INT4, FP8], ids=["int8", "int4", "fp8"])


def normal(rows=64, inputs=256):
    return torch.randn(rows, inputs, generator=torch.Generator().manual_seed(0))


def rounded(rows, format):
    return quantise(rows, format).dequantise()


def relative_error(rows, format):
    return (rounded(rows, format).double() - rows).norm() / rows.double().norm()


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_error_is_what_the_bits_allow_and_the_rows_are_left_alone(format, dtype):
    rows = normal().to(dtype)
    quantised = quantise(rows, format)
    assert rows.equal(normal().to(dtype))
    assert quantised.codes.dtype == torch.uint8
    assert int(quantised.codes.max()) < 2**format.code_bits
    assert quantised.scales.dtype == getattr(torch, format.scale_type)
    assert (quantised.zero_points is not None) == format.has_zero_points
    assert (quantised.row_scales is not None) == format.has_row_scales
    assert relative_error(rows, format) < ERRORS[format]


@every_default
@pytest.mark.parametrize("size", [1e-34, 1e-8, 1e8, 5e37])
def test_tiny_and_huge_weights_lose_no_more(format, size):
    assert relative_error(normal() * size, format) < ERRORS[format]


@pytest.mark.parametrize("size", [1e-6, 1e-5, 1e-4, 1e-3])
def test_a_subnormal_scale_clips_nothing(size):
    rows = normal() * size
    quantised = quantise(rows, Format(code="uint8", group=64, scale_type="float16"))
    steps = quantised.scales.float().repeat_interleave(64, 1)
    assert ((quantised.dequantise() - rows).abs() <= steps * 0.51).all()


@every_format
def test_zeros_stay_exact_alone_and_among_other_weights(format):
    rows = normal() + 1
    rows[0] = 0
    rows[1, :128] = 0
    rows[:, ::7] = 0
    assert (rounded(rows, format)[rows == 0] == 0).all()


@every_default
@pytest.mark.parametrize("value", [0.37, -0.37, 1.0, -1e-20])
def test_a_constant_group_loses_only_the_rounding_of_its_scale(format, value):
    rows = torch.full((2, 256), value)
    torch.testing.assert_close(rounded(rows, format), rows, rtol=2**-8, atol=0)


def test_four_bits_do_not_shrink_the_weights():
    rows = normal(256)
    assert (rounded(rows, INT4) * rows).sum() / rows.square().sum() == pytest.approx(1, abs=0.003)


@every_format
def test_a_group_depends_on_no_other_row_and_on_no_cut(format, monkeypatch):
    rows = normal()
    whole = rounded(rows, format)
    assert torch.cat([rounded(run, format) for run in rows.split([1, 0, 6, 57])]).equal(whole)
    assert rounded(rows.T.contiguous().T, format).equal(whole)
    if not format.has_row_scales:
        assert rounded(rows[:, -format.group :], format).equal(whole[:, -format.group :])
    monkeypatch.setattr(module, "_CPU_WEIGHTS_AT_ONCE", 100)
    assert rounded(rows, format).equal(whole)


def test_the_thread_count_changes_nothing():
    rows = normal(512)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = rounded(rows, INT4)
        torch.set_num_threads(3)
        assert rounded(rows, INT4).equal(alone)
    finally:
        torch.set_num_threads(threads)
