"""Each device's packed `Matrix` and `Stack` against `Quantised.dequantise`."""

import itertools
from dataclasses import replace
from typing import get_args

import msgspec
import pytest
import torch

from hocket.models.formats import Code, Format, ScaleType
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.cuda.cards import Card
from hocket.models.kernels.quantised import Quantised
from tests.support.kernels import is_interpreted, plain, randn

# Of an output's error, as a share of the size that such an output is expected to have.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
TOLERANCE_OF_16_BIT_INPUTS = 1e-3
TOLERANCE_OF_8_BIT_INPUTS = 5e-2

INPUTS = 384
FORMATS = {
    "int8": Format(code="uint8", group=128, scale_type="bfloat16"),
    "int8 by channel": Format(
        code="uint8", group=INPUTS, scale_type="float32", has_zero_points=True
    ),
    "int4": Format(
        code="uint4", group=64, scale_type="bfloat16", has_zero_points=True, rounds_inputs=True
    ),
    "awq": Format(code="uint4", group=128, scale_type="float16", has_zero_points=True),
    "gptq": Format(code="uint4", group=32, scale_type="float16"),
    "fp8 by channel": Format(code="e4m3", group=INPUTS, scale_type="float32"),
    "fp8 by block": Format(code="e4m3", group=128, scale_type="float32"),
    "mxfp4": Format(code="e2m1", group=32, scale_type="float8_e8m0fnu"),
    "nvfp4": Format(code="e2m1", group=16, scale_type="float8_e4m3fn", has_row_scales=True),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
SPREAD = {"uint8": 100, "uint4": 6, "e4m3": 100, "e2m1": 3}  # of random codes' values


def random_rows(format, outputs, inputs):
    """Any codes but an fp8's NaNs. Weights are about 0.02, as a model's are."""
    groups = inputs // format.group
    codes = torch.randint(2**format.code_bits, (outputs, inputs), dtype=torch.uint8)
    if format.code == "e4m3":
        codes[codes % 128 == 127] -= 1
    scales = torch.rand(outputs, groups).mul(3).exp2() * 0.005 / SPREAD[format.code]
    row_scales = None
    if format.has_row_scales:
        row_scales = (1 + torch.rand(outputs)) * 1e-5
        scales = scales / 1e-5 / 8
    elif format.scale_type == "float8_e4m3fn":
        scales = scales * SPREAD[format.code]  # The least that it holds is 0.002.
    zero_points = None
    if format.has_zero_points:
        zero_points = torch.randint(256, (outputs, groups), dtype=torch.uint8)
    scales = scales.to(getattr(torch, format.scale_type))
    return Quantised(format, codes, scales, zero_points, row_scales)


def part(rows, first, last, device="cpu"):
    tensors = {name: held for name, held in vars(rows).items() if torch.is_tensor(held)}
    return replace(rows, **{name: held[first:last].to(device) for name, held in tensors.items()})


def filled(ops, rows):
    """Written in runs that end inside any panel, out of order, from either side of the bus."""
    outputs, inputs = rows.codes.shape
    matrix = ops.matrix(outputs, inputs, rows.format)
    edge = outputs // 3
    matrix.write(edge, part(rows, edge, outputs))
    matrix.write(0, part(rows, 0, edge, ops.device))
    return matrix


def assert_product(actual, x, weight, tolerance, bias=0):
    """x: [..., inputs]; weight: [outputs, inputs]"""
    x = plain(x).double()
    weight = weight.double()
    expected = x @ weight.T + bias
    size = x.norm(dim=-1, keepdim=True) * weight.square().mean(1).sqrt() + expected.abs()
    assert actual.shape == expected.shape
    errors = (plain(actual) - expected).abs()
    assert (errors <= tolerance * size).all(), (errors / size).max()


def assert_multiplies(ops, rows, counts, tolerance=None):
    matrix = filled(ops, rows)
    weight = rows.dequantise()
    bias = randn(ops, len(rows))
    for count in counts:
        x = randn(ops, count, weight.shape[1])
        actual = matrix.multiply(x, bias)
        assert actual.dtype == ops.dtype
        assert_product(actual, x, weight, tolerance or TOLERANCE[ops.dtype], plain(bias))
    return matrix


def assert_gives_rows(ops, matrix, rows):
    index = torch.randint(len(rows), (5,))
    actual = matrix.rows(index.to(ops.device))
    assert actual.dtype == ops.dtype
    rounding = 2 * torch.finfo(ops.dtype).eps
    least = torch.finfo(ops.dtype).tiny * rounding
    torch.testing.assert_close(plain(actual), rows.dequantise()[index], rtol=rounding, atol=least)


def assert_pairs_meet_their_experts(ops, format, count, fan, held, tolerance=None):
    experts = [random_rows(format, 40, INPUTS) for _ in range(held)]
    stack = ops.stack(held, 40, INPUTS, format)
    for expert, rows in enumerate(experts):
        stack.write(expert, 25, part(rows, 25, 40))
        stack.write(expert, 0, part(rows, 0, 25, ops.device))
    x = randn(ops, count, INPUTS)
    first = 1  # Other ranks hold the experts before and after.
    chosen = torch.tensor([1, 3, 1, 0, 1, 4, 5])[torch.arange(count * fan) % 7]
    by_row = chosen.view(count, fan).to(ops.device)
    pairs = ops.experts.dispatch(by_row, range(first, first + held), 6, None)
    results = ops.experts.multiply(stack, x, pairs)
    actual = plain(results)
    assert actual.shape == (count * fan, 40)
    inputs = plain(x).repeat_interleave(fan, 0)
    for expert, rows in enumerate(experts, first):
        ours = chosen == expert
        weight = rows.dequantise()
        assert_product(actual[ours], inputs[ours], weight, tolerance or TOLERANCE[ops.dtype])
    elsewhere = (by_row < first) | (by_row >= first + held)
    assert not ops.experts.combine(results, pairs, elsewhere.float()).any()


@each_format
def test_a_matrix_gives_the_products_and_rows_of_its_dequantised_values(ops, format):
    rows = random_rows(format, 40, INPUTS)
    matrix = assert_multiplies(ops, rows, [1, 19])
    assert_gives_rows(ops, matrix, rows)


@pytest.mark.exhaustive
@each_format
def test_so_it_does_for_any_count_of_rows(ops, format):
    assert_multiplies(ops, random_rows(format, 136, INPUTS), [2, 3, 5, 16, 33, 70, 300])


@pytest.mark.parametrize("name", ["int4", "fp8 by block", "mxfp4"])
def test_each_pair_meets_its_own_expert(ops, name):
    assert_pairs_meet_their_experts(ops, FORMATS[name], count=3, fan=2, held=3)


@pytest.mark.exhaustive
@each_format
def test_so_it_does_in_any_format_and_number(ops, format):
    for count, fan, held in [(1, 2, 3), (60, 3, 4), (9, 1, 1)]:
        assert_pairs_meet_their_experts(ops, format, count, fan, held)


@each_format
def test_a_cpu_in_16_bits_only_rounds_the_inputs(format):
    torch.manual_seed(0)
    ops = CpuOps(torch.bfloat16)
    tolerance = TOLERANCE_OF_8_BIT_INPUTS if format.rounds_inputs else TOLERANCE_OF_16_BIT_INPUTS
    rows = random_rows(format, 136, INPUTS)
    matrix = assert_multiplies(ops, rows, [1, 2, 3, 5, 16, 33, 300], tolerance)
    assert_gives_rows(ops, matrix, rows)
    assert_pairs_meet_their_experts(ops, format, 60, 3, 4, tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", get_args(Code))
def test_any_group_goes_with_any_scale_type(ops, code):
    shapes = [(8, 8), (8, 72), (16, 48), (24, 120), (40, 40), (96, 192), (256, 512), (520, 520)]
    scale_types = itertools.cycle(get_args(ScaleType))
    for number, (group, inputs) in enumerate(shapes):
        format = Format(
            code=code,
            group=group,
            scale_type=next(scale_types),
            has_zero_points=code.startswith("uint") and number % 2 == 0,
            has_row_scales=number % 3 == 0,
        )
        rows = random_rows(format, 1 + 4 * number, inputs)
        matrix = assert_multiplies(ops, rows, [2])
        assert_gives_rows(ops, matrix, rows)


@pytest.mark.parametrize("code", get_args(Code))
def test_every_code_has_its_exact_value(ops, code):
    format = Format(code=code, group=256, scale_type="float32")
    codes = (torch.arange(256) % 2**format.code_bits).to(torch.uint8).unsqueeze(0)
    if code == "e4m3":
        codes[codes % 128 == 127] = 0
    rows = Quantised(format, codes, torch.ones(1, 1))
    index = torch.zeros(1, dtype=torch.int64, device=ops.device)
    assert plain(filled(ops, rows).rows(index)).equal(rows.dequantise())


@pytest.mark.parametrize(
    ("name", "gain", "loudness"), [("fp8 by block", 1e-2, 1e3), ("fp8 by channel", 1e4, 1e-2)]
)
def test_a_scale_need_not_fit_16_bits(ops, name, gain, loudness):
    """Nor need the sum of inputs times codes."""
    rows = random_rows(FORMATS[name], 8, INPUTS)
    rows = replace(rows, scales=rows.scales * gain)
    x = randn(ops, 2, INPUTS) * loudness
    assert_product(filled(ops, rows).multiply(x), x, rows.dequantise(), TOLERANCE[ops.dtype])


@pytest.mark.parametrize("name", ["int4", "fp8 by block"])
def test_hopper_holds_codes_in_another_order(ops, name):
    if not is_interpreted(ops):
        pytest.skip("only Triton's interpreter stands in for several cards")
    ops.card = Card((9, 0))
    assert_multiplies(ops, random_rows(FORMATS[name], 8, INPUTS), [2])


def test_many_rows_meet_a_gpus_matrix_in_unpacked_pieces(ops, monkeypatch):
    if ops.host_reads_are_free:
        pytest.skip("the CPU unpacks no pieces")
    monkeypatch.setattr("hocket.models.kernels.cuda.quantised._PIECE_BYTES", 4096)
    rows = random_rows(FORMATS["gptq"], 150, 32)
    matrix = assert_multiplies(ops, rows, [300])
    x = randn(ops, 300, 32)
    assert_product(matrix.multiply(x), x, rows.dequantise(), TOLERANCE[ops.dtype])


def test_programs_that_share_out_the_inputs_give_the_same_sum_every_time(ops):
    rows = random_rows(FORMATS["gptq"], 8, 1056)
    matrix = assert_multiplies(ops, rows, [3])
    x = randn(ops, 3, 1056)
    first = matrix.multiply(x)
    assert_product(first, x, rows.dequantise(), TOLERANCE[ops.dtype])
    assert matrix.multiply(x).equal(first)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("count", [1, 40, 300])
def test_a_graph_of_a_large_product_repeats_itself_and_sees_new_weights(count):
    """At this size, hundreds of programs race to finish their tiles."""
    from hocket.models.kernels.cuda.ops import CudaOps

    torch.manual_seed(0)
    ops = CudaOps(torch.device("cuda"), torch.bfloat16)
    matrix = ops.matrix(4096, 4096, FORMATS["int4"])
    x = randn(ops, count, 4096)
    matrix.multiply(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = matrix.multiply(x)
    for _ in range(2):
        rows = random_rows(FORMATS["int4"], 4096, 4096)
        matrix.write(0, rows)
        graph.replay()
        first = out.clone()
        assert_product(first, x, rows.dequantise(), TOLERANCE[ops.dtype])
        for _ in range(100):
            graph.replay()
            assert out.equal(first)


def test_a_matrix_is_zero_at_first_and_is_overwritten_in_place(ops):
    format = FORMATS["gptq"]
    matrix = ops.matrix(12, 64, format)
    x = randn(ops, 2, 64)
    assert not matrix.multiply(x).any()
    weight = torch.zeros(12, 64)
    for first, count in [(1, 9), (3, 2)]:
        rows = random_rows(format, count, 64)
        matrix.write(first, rows)
        weight[first : first + count] = rows.dequantise()
        assert_product(matrix.multiply(x), x, weight, TOLERANCE[ops.dtype])


def test_an_input_has_any_shape_and_strides(ops):
    rows = random_rows(FORMATS["gptq"], 5, 32)
    matrix = filled(ops, rows)
    whole = randn(ops, 40, 40)
    for x in whole[:3, 1:33], whole[:32, :2].T, whole[None, :2, :32], whole[0, :32], whole[:0, :32]:
        assert_product(matrix.multiply(x), x, rows.dequantise(), TOLERANCE[ops.dtype])


@pytest.mark.parametrize("name", ["awq", "nvfp4"])
def test_a_rank_may_hold_nothing(ops, name):
    format = msgspec.structs.replace(FORMATS[name], group=16)
    no_outputs = filled(ops, random_rows(format, 0, 32))
    assert no_outputs.multiply(randn(ops, 3, 32)).shape == (3, 0)
    assert no_outputs.rows(torch.arange(0, device=ops.device)).shape == (0, 32)
    no_inputs = filled(ops, random_rows(format, 5, 0))
    bias = randn(ops, 5)
    assert no_inputs.multiply(randn(ops, 3, 0), bias).equal(bias.expand(3, 5))
    assert_pairs_meet_their_experts(ops, format, count=4, fan=2, held=0)
