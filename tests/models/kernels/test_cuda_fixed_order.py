"""With `batch_invariant`, CUDA's kernels are right, and give a row the same bits among any others.

The interpreter shows that the order of the sums is fixed. That the hardware follows it shows only
on a GPU, where these tests run with the real sizes of segments and pieces.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from hocket.models.batch import Cache
from hocket.models.kernels.ops import Attending
from hocket.models.kernels.same_bits import same_bits
from tests.models.kernels.test_attention import SIGHTS, assert_sees
from tests.models.kernels.test_experts import ROUTINGS, Mixture
from tests.models.kernels.test_matrices import ODD_SHAPES, assert_takes_any_shape_and_strides
from tests.models.kernels.test_quantised import FORMATS, TOLERANCE, assert_product, random_rows
from tests.models.kernels.test_recurrences import batch_of
from tests.models.kernels.test_sampling import varied_logits
from tests.support.kernels import EPS, assert_close, is_interpreted, plain, randn
from tests.support.paging import Sequences, attention_of

pytest.importorskip("triton")
pytestmark = pytest.mark.cuda
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
KERNELS = "hocket.models.kernels.cuda"
CHAIN_TOLERANCE = TOLERANCE | {torch.float32: 1e-4}  # Thousands of sums round, one after another.


def chained_dot(builder, a, b, total, *options):
    """A tensor core adds 16 inputs at a time. BLAS's order would depend on the tile's shape."""
    from triton.runtime.interpreter import TensorHandle

    sums = total.data
    for first in range(0, len(b.data), 16):
        ours = slice(first, first + 16)
        sums = (sums + a.data[:, ours].astype(float) @ b.data[ours].astype(float)).astype(
            np.float32
        )
    return TensorHandle(sums, total.dtype.scalar)


@pytest.fixture(params=["float16", "bfloat16", exhaustive("float32")])
def ops(request, monkeypatch):
    from hocket.models.kernels.cuda.ops import CudaOps

    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        if request.param == "bfloat16":
            pytest.skip("Triton's interpreter has no bf16")
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", chained_dot)
        monkeypatch.setattr(f"{KERNELS}.fixed_products._PROGRAMS", 1)
        monkeypatch.setattr(f"{KERNELS}.fixed_attention._PARTIAL_BYTES", 1)
        segment = 16 if request.param == "float32" else 64
        monkeypatch.setattr(f"{KERNELS}.fixed_attention._SEGMENT", segment)
        for module in "fixed_attention", "attention_ops":
            monkeypatch.setattr(f"{KERNELS}.{module}.SPLITS", 2)
    device = torch.device("cuda" if on_gpu else "cpu")
    return CudaOps(device, getattr(torch, request.param), batch_invariant=True)


def sized(ops, interpreted, on_gpu):
    return interpreted if is_interpreted(ops) else on_gpu


def assert_rows_stand_alone(operation, x, counts=(1, 3)):
    """Returns the result for all of `x`."""
    whole = operation(x)
    for count in counts:
        assert operation(x[-count:]).equal(whole[-count:]), f"among {count} rows"
    return whole


def test_a_matrix(ops):
    rows, outputs, inputs = sized(ops, (130, 70, 200), (3000, 4100, 4104))
    weight = randn(ops, outputs, inputs) / inputs**0.5
    weight[:, -2] = weight[:, 1]
    bias = randn(ops, outputs)
    matrix = ops.matrix(outputs, inputs)
    matrix.write(0, weight)
    multiply = partial(matrix.multiply, bias=bias)
    x = randn(ops, rows, inputs)
    x[::2, 1] *= 4096  # Large terms that cancel show any other order, even in 16 bits.
    x[::2, -2] = -x[::2, 1]
    actual = assert_rows_stand_alone(multiply, x, [2, 16, 17, 65])
    assert_product(actual, x, plain(weight), CHAIN_TOLERANCE[ops.dtype], plain(bias))


@pytest.mark.parametrize(("outputs", "inputs"), ODD_SHAPES)
def test_a_matrix_has_any_shape_and_its_input_any_strides(ops, outputs, inputs):
    assert_takes_any_shape_and_strides(ops, outputs, inputs)


@pytest.mark.parametrize("rows", [5, exhaustive(1200)])
def test_each_head_has_a_product_of_its_own(ops, rows):
    weight = randn(ops, 2, 140, 30)[:, :, 4:28].mT / 4

    def multiply(x):
        return ops.products(x.transpose(0, 1), weight).transpose(0, 1)

    x = randn(ops, rows, 2, 24)
    expected = torch.einsum("rhi,hio->rho", plain(x), plain(weight))
    assert_close(ops, assert_rows_stand_alone(multiply, x), expected)


@pytest.mark.parametrize("name", ["int4", exhaustive("fp8 by block"), exhaustive("nvfp4")])
def test_a_quantised_matrix(ops, name):
    count, outputs, inputs = sized(ops, (260, 8, 512), (3000, 2048, 4096))
    rows = random_rows(FORMATS[name], outputs, inputs)
    matrix = ops.matrix(outputs, inputs, rows.format)
    matrix.write(0, rows)
    x = randn(ops, count if ops.dtype != torch.float32 else count // 8, inputs)
    actual = assert_rows_stand_alone(matrix.multiply, x, [1, 17])
    assert_product(actual, x, rows.dequantise(), CHAIN_TOLERANCE[ops.dtype])


@pytest.mark.parametrize("name", [None, exhaustive("mxfp4")])
def test_experts(ops, name):
    count, outputs, inputs = sized(ops, (40, 8, 256), (1000, 1024, 2048))
    stack = ops.stack(2, outputs, inputs, FORMATS.get(name))
    for expert in range(2):
        rows = random_rows(FORMATS["mxfp4"], outputs, inputs)
        stack.write(expert, 0, rows if name else rows.dequantise())

    def multiply(x):
        pairs = ops.experts.dispatch((x[:, :1] > 0).long(), range(2), 2, None)
        return ops.experts.multiply(stack, x, pairs)

    assert assert_rows_stand_alone(multiply, randn(ops, count, inputs)).any(1).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the results that nothing has written
@pytest.mark.parametrize(
    ("activation", "name"),
    [("gpt-oss", None), exhaustive("swiglu", "nvfp4"), exhaustive("relu2", None)],
)
def test_a_mixture_whether_its_pairs_are_sorted_and_its_steps_fused(ops, activation, name):
    hidden, width = sized(ops, (32, 16), (2048, 768))
    mixture = Mixture(ops, activation, FORMATS.get(name), hidden=hidden, width=width)
    x = randn(ops, sized(ops, 9, 3000), hidden)
    x[-1, 3:6] = 3  # All its experts are held.
    whole = assert_rows_stand_alone(mixture.fused, x, sized(ops, [1], [1, 4, 9, 500]))
    assert mixture.step_by_step(x[-2:]).equal(whole[-2:])


@pytest.mark.exhaustive
def test_routing(ops):
    weight = torch.randn(15, 200, device=ops.device) / 14

    def shares(x):
        with same_bits(ops):
            return ops.experts.route(x, weight, ROUTINGS["groups"])[1]

    assert_rows_stand_alone(shares, randn(ops, sized(ops, 9, 700), 200))


@pytest.mark.parametrize("width", [0, 3, 129, 5001])
def test_sums_of_rows_that_begin_anywhere(ops, width):
    x = randn(ops, sized(ops, 5, 700), width)
    expected = plain(x).double().sum(1).float()
    actual = plain(assert_rows_stand_alone(ops.row_sums, x))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_a_log_softmax_of_an_odd_vocabulary(ops):
    logits = varied_logits()[:, 1:].contiguous()
    actual = assert_rows_stand_alone(ops.log_softmax, logits.to(ops.device), [1, 2, 3])
    torch.testing.assert_close(plain(actual), logits.log_softmax(1))


def test_a_norm_is_the_same_where_a_stage_ends_before_it(ops):
    x, residual = randn(ops, 2, 5, 1000)
    weight = randn(ops, 1000)
    assert ops.add_norm(x, residual, weight, EPS).equal(ops.rms_norm(residual, weight, EPS))


def outputs_of_first_slot(sequences, attending, operation):
    """`operation` picks a step's rows from one whole sequence, which every slot has."""
    outputs = []
    for batch, pick in sequences.run(attending):
        outputs.append(operation(batch, lambda x, pick=pick: pick([x, x]))[batch.slots == 0])
    return torch.cat(outputs)


def assert_attends_alike(ops, attending, heads, kv_heads, dim, ways):
    sizes = [heads, kv_heads, kv_heads]
    qkv = randn(ops, ways[0][0][0], sum(sizes), dim)

    def attend(batch, pick):
        queries, keys, values = pick(qkv).split(sizes, 1)
        ops.store(keys, values, batch, 1)
        return ops.attend(queries, batch, 1, attending)

    whole, pieces = (
        outputs_of_first_slot(Sequences(ops, steps, kv_heads, dim), attending, attend)
        for steps in ways
    )
    assert_close(ops, whole, attention_of(*plain(qkv).split(sizes, 1), attending))
    assert whole.equal(pieces)


@pytest.mark.parametrize(
    ("window", "chunked", "extras", "heads", "kv_heads"),
    [
        (0, False, False, 3, 1),
        (0.5, False, True, 1, 1),
        exhaustive(0.3, True, False, 4, 2),
    ],
)
def test_attention(ops, window, chunked, extras, heads, kv_heads):
    """The window is a share of the length."""
    length = sized(ops, 50 if ops.dtype == torch.float32 else 140, 5000)
    third = length // 3
    pieces = [{1: 1, 0: third}, {0: 2}, {0: length - third - 3}, {0: 1}]
    ways = [{0: length}], pieces
    dim = sized(ops, 8, 128)
    attending = Attending(dim**-0.5, int(window * length), chunked)
    if extras:
        attending = replace(attending, soft_cap=3, sinks=randn(ops, heads).float())
    assert_attends_alike(ops, attending, heads, kv_heads, dim, ways)


@pytest.mark.exhaustive
def test_more_heads_than_a_program_has_may_share_a_kv_head(ops):
    assert_attends_alike(ops, Attending(0.3), 71, 1, 8, [[{0: 4}], [{0: 3}, {0: 1}]])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SIGHTS)
def test_attention_from_firsts_to_stops_with_a_bias(ops, name):
    assert_sees(ops, name)


@pytest.mark.exhaustive
def test_a_key_that_is_nan_shows_in_the_row_that_begins_a_split(ops):
    from hocket.models.kernels.cuda.fixed_attention import _SEGMENT

    ((batch, _),) = Sequences(ops, [{0: _SEGMENT + 1}], 1, 8).run()
    x = randn(ops, _SEGMENT + 1, 1, 8)
    keys = x.clone()
    keys[-1] = torch.nan
    ops.store(keys, x, batch, 1)
    out = ops.attend(x, batch, 1, Attending(0.3))
    assert out.isnan().flatten(1).any(1).nonzero().tolist() == [[_SEGMENT]]


def test_latent_attention(ops):
    length, heads, rank = sized(ops, (10, 2, 16), (1500, 16, 512))
    queries = randn(ops, length, heads, rank + 16)
    latents = randn(ops, length, 1, rank + 16)
    attending = Attending(rank**-0.5)

    def attend(batch, pick):
        ours = pick(latents).squeeze(1)
        return ops.latent_attention(pick(queries), ours, rank, attending.scale, batch, 1)

    whole, pieces = (
        outputs_of_first_slot(Sequences(ops, steps, 1, rank + 16, parts=1), None, attend)
        for steps in ([{0: length}], [{0: length - 3}, {0: 2}, {0: 1}])
    )
    keys = plain(latents)
    assert_close(ops, whole, attention_of(plain(queries), keys, keys[..., :rank], attending))
    assert whole.equal(pieces)


def test_whole_inputs(ops):
    qkv = randn(ops, sized(ops, 2, 40), 3, sized(ops, 9, 1024), 2, 64)
    assert_rows_stand_alone(lambda x: ops.attend_whole(*x.unbind(1), 0.1), qkv, [1])


def test_a_recurrence_may_be_cut_anywhere(ops):
    length, dim = sized(ops, (6, 8), (300, 128))
    x = randn(ops, length, 3 * dim) / dim**0.5
    weight = randn(ops, 3 * dim, 4)
    log_decay = -torch.rand(length, 1, device=ops.device)
    beta = randn(ops, length, 1).sigmoid()

    def run(counts):
        table = torch.zeros(1, 1, dtype=torch.int32, device=ops.device)
        inputs, state = (Cache(x.new_zeros(1, 1, 9 * dim * dim).float(), table) for _ in range(2))
        outputs = []
        for first, count in zip(np.cumsum([0, *counts]), counts, strict=False):
            rows = slice(first, first + count)
            batch = partial(batch_of, ops, [(0, first, count)], False)
            mixed = ops.recurrences.convolve(x[rows], weight, None, True, batch(inputs), 3)
            qkv = mixed.unsqueeze(1).split(dim, 2)
            outputs.append(ops.recurrences.scan(*qkv, log_decay[rows], beta[rows], batch(state), 3))
        return torch.cat(outputs)

    whole = run([length])
    assert whole.any()
    assert whole.equal(run([1, length - 2, 1]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("width", [8, 60, 512])
def test_what_routers_and_norms_leave_to_torch(ops, width):
    """Above 4,000 rows, `topk` takes another kernel. It must break ties as the first does."""
    x = randn(ops, 5000, width).mul(4).round()
    assert_rows_stand_alone(lambda x: x.topk(6).indices, x, [1, 300])
    assert_rows_stand_alone(lambda x: x.softmax(1), x, [1, 300])
    assert_rows_stand_alone(lambda x: torch.layer_norm(x.clone(), [width]), x, [1, 300])


def launches(monkeypatch, work):
    """Each kernel that `work` launches, with all that it is compiled for, and its splits."""
    found = set()

    def record(kernel, *args, grid, warmup, **kwargs):
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        fixed = [(name, value) for name, value in given.items() if isinstance(value, int)]
        counts = {"rows", "height"}
        if "MOST_SPLITS" in given and given["MOST_SPLITS"] == given["LEAST_SPLITS"]:
            counts = {"first", "count", "room"}  # They then have no say in the splits.
        fixed = [(name, value) for name, value in fixed if name not in counts]
        found.add((kernel.fn.__name__, grid[2:], *fixed))

    for kind in "jit.JITFunction", "interpreter.InterpretedFunction":
        monkeypatch.setattr(f"triton.runtime.{kind}.run", record)
    work()
    return found


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_launches_are_the_same_for_any_rows_only_when_asked(monkeypatch, batch_invariant):
    from hocket.models.kernels.cuda.ops import CudaOps
    from tests.support.cards import batch, empty

    ops = CudaOps(torch.device("meta"), torch.bfloat16, batch_invariant)

    def attention(singles, tiles):
        step = batch(ops, None, 2, 2, 128)
        step = replace(step, singles=empty(ops, singles), tiles=empty(ops, tiles, 2))
        ops.attend(empty(ops, singles + 64 * tiles, 8, 128), step, 0, Attending(0.1))

    def latent(singles, tiles):
        rows = singles + 64 * tiles
        step = batch(ops, None, 1, 1, 576)
        ops.latent_attention(empty(ops, rows, 16, 576), empty(ops, rows, 576), 512, 0.1, step, 0)

    def quantised(singles, tiles):
        ops.matrix(1024, 4096, FORMATS["int4"]).multiply(empty(ops, singles + 64 * tiles, 4096))

    for layer in attention, latent, quantised:
        steps = [(1, 0), (200, 0), (0, 1), (7, 100)]
        first, *others = (launches(monkeypatch, partial(layer, *step)) for step in steps)
        assert first
        assert all(each == first for each in others) == batch_invariant, layer.__name__
