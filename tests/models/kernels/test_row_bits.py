"""No bit of a row's result depends on the rows beside it: in the CPU's kernels, and in torch's."""

import random

import pytest
import torch
from torch.nn import functional

from hocket.models.formats import format_for
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.ops import Attending
from hocket.models.kernels.same_bits import same_bits
from hocket.models.weights.quantise import quantise
from tests.support.paging import Sequences
from tests.support.same_bits import threads

PIECES = [1, 2, 3, 5, 9, 17, 33, 100]  # rows, on both sides of every count at which a kernel turns
ROWS = sum(PIECES)
WIDTH = 404  # With all the rows, threads share the values. It is no count of whole vectors.
GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(37, WIDTH, generator=GENERATOR)
BY_HEAD = torch.randn(4, WIDTH // 4, 50, generator=GENERATOR)


def complex_rope(x):
    """As Llama 4 has it."""
    pairs = torch.view_as_complex(x.clone().view(len(x), -1, 2))
    turns = torch.polar(torch.ones_like(x[:, ::2]), x[:, ::2])
    return torch.view_as_real(pairs * turns).flatten(1).type_as(x)


OPERATIONS = {
    "complex rope": complex_rope,
    "selu": functional.selu,
    "router": lambda x: x @ WEIGHT.T,
    "linear": lambda x: functional.linear(x, WEIGHT, WEIGHT[:, 0]),
    "one output": lambda x: x @ WEIGHT[0],
    "by head": lambda x: torch.einsum("rhi,hio->rho", x.view(-1, 4, WIDTH // 4), BY_HEAD),
    "a row by itself": lambda x: x[:, None, :4] @ x.view(len(x), 4, -1),
    "baddbmm": lambda x: torch.baddbmm(
        x[:, None, :101], x[:, None, :4], x.view(len(x), 4, -1), beta=0.5, alpha=3
    ),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "sum of few": lambda x: x.view(len(x), 4, -1).transpose(0, 1).sum(0),
    "mean": lambda x: x.view(len(x), -1, 4).mean(1),
    "mean of two": lambda x: x.view(len(x), -1, 4).mean((1, 2)),
    "normalize": functional.normalize,
    "sigmoid": torch.sigmoid,
    "transposed": lambda x: x.T.sigmoid().T,
    "in place": lambda x: functional.silu(x.clone(), inplace=True),
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: functional.softplus(x, beta=2),
    "powers": lambda x: x.abs() ** 1.3 + x**2 + 2.5**x + x.abs() ** WEIGHT[0].abs(),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_in_pieces(function, x):
    whole = function(x).clone()
    with threads(1):
        pieces = [function(piece).clone() for piece in x.split(PIECES)]
    assert torch.equal(whole, torch.cat(pieces))
    return whole


@pytest.mark.parametrize("name", OPERATIONS)
def test_torchs_operations_keep_their_values_and_gain_the_same_bits(name):
    x = torch.randn(ROWS, WIDTH)
    operation = OPERATIONS[name]
    before = operation(x)
    with torch.inference_mode(), same_bits(CpuOps(torch.float32, batch_invariant=True)):
        result = assert_same_in_pieces(operation, x)
    torch.testing.assert_close(result, before, atol=1e-4, rtol=1e-5)
    assert torch.equal(operation(x), before)


def test_a_trainer_in_the_same_process_keeps_torchs_own_results_and_gradients():
    x = torch.randn(3, WIDTH, requires_grad=True)

    def gradient():
        return torch.autograd.grad((x @ WEIGHT.T).sigmoid().sum(1).mean(), x)[0]

    before = gradient()
    with same_bits(CpuOps(torch.float32, batch_invariant=True)):
        assert torch.arange(6).view(2, 3).sum(1).tolist() == [3, 12]
        assert torch.ones(0, 3).sum(0).tolist() == [0, 0, 0]
    assert torch.equal(gradient(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_a_cpu_matrix_gives_a_row_the_same_bits_among_any_rows(dtype, quantization):
    weight = torch.randn(70, 640)
    format = quantization and format_for(quantization, 640)
    matrix = CpuOps(dtype, batch_invariant=True).matrix(*weight.shape, format)
    matrix.write(0, quantise(weight, format) if format else weight)
    assert_same_in_pieces(matrix.multiply, torch.randn(ROWS, 640))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sight", [{}, {"window": 37}, {"window": 24, "chunked": True}])
def test_a_cpu_attends_with_the_same_bits_however_a_sequence_is_cut(dtype, sight):
    ops = CpuOps(dtype)
    attending = Attending(0.3, soft_cap=9.0, sinks=torch.randn(6), **sight)
    queries = torch.randn(ROWS, 6, 24)
    keys, values = torch.randn(2, ROWS, 2, 24)

    def attend(counts):
        sequences = Sequences(ops, [{0: count} for count in counts], 2, 24, dtype)
        results = []
        for batch, pick in sequences.run(attending):
            ops.store(pick([keys]), pick([values]), batch, 1)
            results.append(ops.attend(pick([queries]), batch, 1, attending).clone())
        return torch.cat(results)

    alone = attend([1] * ROWS)
    assert torch.equal(attend([ROWS]), alone)
    assert torch.equal(attend(random.Random(0).sample(PIECES, len(PIECES))), alone)
