"""Each device's operations against plain torch. Without a GPU, Triton runs in its interpreter."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch

from hocket.models.batch import Batch, Cache
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.ops import Rotation
from hocket.runtime.devices.rows import Rows
from tests.support import reference

TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(
    params=[
        "numba",
        pytest.param("float32", marks=[pytest.mark.cuda, pytest.mark.exhaustive]),
        pytest.param("float16", marks=pytest.mark.cuda),
        pytest.param("bfloat16", marks=pytest.mark.cuda),
    ]
)
def ops(request):
    torch.manual_seed(0)
    if request.param == "numba":
        return CpuOps(torch.float32)
    pytest.importorskip("triton")
    from hocket.models.kernels.cuda.ops import CudaOps

    on_gpu = torch.cuda.is_available()
    if request.param == "bfloat16" and not on_gpu:
        pytest.skip("Triton's interpreter has no bf16")
    return CudaOps(torch.device("cuda" if on_gpu else "cpu"), getattr(torch, request.param))


def randn(ops, *shape):
    return torch.randn(shape).to(ops.device, ops.dtype)


def plain(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def assert_close(ops, actual, expected):
    tolerance = TOLERANCE[ops.dtype]
    torch.testing.assert_close(plain(actual), expected, atol=tolerance, rtol=tolerance)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


@pytest.mark.parametrize("width", [72, 4096])
def test_add_norm(ops, width):
    x, residual, weight = randn(ops, 3, width), randn(ops, 3, width), randn(ops, width)
    total = plain(x) + plain(residual)
    assert_close(ops, ops.add_norm(x, residual, weight, 1e-5), rms_norm(total, plain(weight)))
    assert_close(ops, residual, total)


def test_silu_mul(ops):
    x = randn(ops, 3, 2 * 1100)
    x[0, :4] = torch.tensor([-10.0, 10.0, -80.0, 200.0])
    gate, up = plain(x).chunk(2, 1)
    assert_close(ops, ops.silu_mul(x), torch.nn.functional.silu(gate) * up)


def attention_of(qkv, heads, kv_heads, cos_sin, norms):
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads], 1)
    if norms is not None:
        q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
    cos, sin = cos_sin[: len(qkv), None].chunk(2, 2)

    def rotated(x):
        low, high = x.chunk(2, 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], 2).transpose(0, 1)

    out = torch.nn.functional.scaled_dot_product_attention(
        rotated(q), rotated(k), v.transpose(0, 1), is_causal=True, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(3, 1, 8, False), (4, 2, 24, True), (2, 1, 128, True)]
)
def test_paged_attention_over_mixed_batches(ops, heads, kv_heads, dim, normed):
    steps = [{0: 70, 1: 1, 2: 5}, {2: 19, 0: 1, 1: 3}, {0: 1, 1: 1}]
    lengths = [sum(step.get(slot, 0) for step in steps) for slot in range(3)]
    inputs = [randn(ops, length, (heads + 2 * kv_heads) * dim) for length in lengths]
    angles = torch.randn(80, dim // 2)
    cos_sin, norms = (
        torch.cat([angles.cos(), angles.sin()], 1),
        randn(ops, 2, dim) if normed else None,
    )
    expected = [
        attention_of(plain(x), heads, kv_heads, cos_sin, plain(norms) if normed else None)
        for x in inputs
    ]
    table = torch.tensor(random.Random(0).sample(range(15), 15), dtype=torch.int32).view(3, 5)
    kv = ops.kv_pool((2, 2, 15, kv_heads), dim, ops.dtype).fill_(
        torch.nan
    )  # Unwritten KV must never be used.
    rotation, done = Rotation(cos_sin.to(ops.device), norms, 1e-5), np.zeros(3, np.int64)
    for step in steps:
        rows = Rows.of(np.array([*step]), np.array([*step.values()]))
        slots, _, singles, tiles = (
            torch.tensor(a, device=ops.device) for a in rows.arrays(ops.tile_rows)
        )
        positions = torch.tensor(done[rows.slots] + rows.offsets, device=ops.device)
        caches = dict(enumerate(Cache(pool, table.to(ops.device)) for pool in kv))
        batch = Batch(None, positions, positions, slots, singles, tiles.view(-1, 2), caches)
        qkv, wanted = (
            torch.cat([whole[slot][done[slot] :][:count] for slot, count in step.items()])
            for whole in (inputs, expected)
        )
        assert_close(ops, ops.attention(qkv, rotation, batch, 1), wanted)
        done[[*step]] += [*step.values()]
    assert kv[0].isnan().all()


def batch_of(ops, counts, done, kv):
    rows = Rows.of(np.arange(len(counts)), np.array(counts))
    slots, offsets, singles, tiles = (
        torch.tensor(a, device=ops.device) for a in rows.arrays(ops.tile_rows)
    )
    table = torch.arange(kv.shape[2] - 1, -1, -1, dtype=torch.int32).view(len(counts), -1)
    caches = dict(enumerate(Cache(pool, table.to(ops.device)) for pool in kv))
    return Batch(None, offsets + done, offsets + done, slots, singles, tiles.view(-1, 2), caches)


def fp8_rounded(x, dtype):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_pool_holds_the_nearest_values_and_saturates(ops, fp8):
    dim, length = 32, 40
    qkv = randn(ops, length, 4 * dim)
    qkv[0, 3 * dim :][:4] = torch.tensor([6e4, -6e4, 3e-3, 2e-5])
    rounded = plain(qkv)
    rounded[:, 2 * dim :] = fp8_rounded(rounded[:, 2 * dim :], fp8)
    if not ops.host_reads_are_free and not torch.cuda.is_available():
        qkv[1:] = rounded[1:]  # Triton's interpreter does not round as the hardware does.
        qkv[0, :-16], qkv[0, -14:] = rounded[0, :-16], rounded[0, -14:]
    still = torch.cat([torch.ones(length, dim // 2), torch.zeros(length, dim // 2)], 1)
    kv = ops.kv_pool((1, 2, 3, 1), dim, fp8)
    kv.view(torch.uint8).fill_(255)
    assert kv.nbytes == 2 * 3 * 16 * dim
    out = ops.attention(
        qkv, Rotation(still.to(ops.device), None, 0), batch_of(ops, [length], 0, kv), 0
    )
    assert kv[0, 1].cpu().flip(0).float().view(-1, dim)[:length].equal(rounded[:, 3 * dim :])
    assert_close(ops, out[:, 2:16], attention_of(rounded, 2, 1, still, None)[:, 2:16])


def test_more_heads_than_a_tile_has_may_share_a_kv_head(ops):
    qkv = randn(ops, 2, (36 + 2 * 2) * 8)
    still = torch.tensor([[1.0] * 4 + [0.0] * 4] * 2)
    batch = batch_of(ops, [2], 0, ops.kv_pool((1, 2, 1, 2), 8, ops.dtype))
    expected = attention_of(plain(qkv), 36, 2, still, None)
    with patch("hocket.models.kernels.cuda.ops._MAX_SPLITS", 1):  # The interpreter is slow.
        out = ops.attention(qkv, Rotation(still.to(ops.device), None, 0), batch, 0)
    assert_close(ops, out, expected)


def test_scales_divide_what_is_stored_and_leave_the_result_alone(ops):
    dim, counts = 24, [5, 1]
    qkv = randn(ops, sum(counts), 8 * dim)
    angles = torch.randn(5, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    scales = 2.0 ** torch.randint(-3, 4, (2, 2, dim))
    runs = plain(qkv).split(counts)
    expected = torch.cat([attention_of(run, 4, 2, cos_sin, None) for run in runs])
    first_values = plain(qkv)[0, 6 * dim :].view(2, dim)
    kv = ops.kv_pool((1, 2, 4, 2), dim, ops.dtype)
    rotation = Rotation(cos_sin.to(ops.device), None, 0)
    with patch("hocket.models.kernels.cuda.ops._MAX_SPLITS", 1):  # The interpreter is slow.
        out = ops.attention(qkv, rotation, batch_of(ops, counts, 0, kv), 0, scales.to(ops.device))
    assert_close(ops, out, expected)
    assert_close(ops, kv[0, 1, 3, :, 0, :dim], first_values / scales[1])


@pytest.mark.parametrize(
    ("heads", "rank", "fp8"), [(3, 28, None), (20, 64, None), (3, 32, torch.float8_e4m3fn)]
)
def test_latent_attention_over_chunks(ops, heads, rank, fp8):
    dim, length = rank + 8, 35
    queries, latents = randn(ops, 2, length, heads, dim), randn(ops, 2, length, dim)
    latents = fp8_rounded(latents, fp8).to(ops.dtype) if fp8 else latents
    keys = plain(latents).unsqueeze(1).expand(-1, heads, -1, -1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        plain(queries).transpose(1, 2), keys, keys[..., :rank], is_causal=True, scale=0.2
    ).transpose(1, 2)
    kv = ops.kv_pool((1, 1, 6, 1), dim, fp8 or ops.dtype)
    kv.view(torch.uint8).fill_(255)  # NaN
    with patch("hocket.models.kernels.cuda.ops._MAX_SPLITS", 2):  # The interpreter is slow.
        for part in slice(0, 34), slice(34, 35):
            batch = batch_of(ops, [part.stop - part.start] * 2, part.start, kv)
            given = (x[:, part].flatten(0, 1).contiguous() for x in (queries, latents))
            out = ops.latent_attention(*given, rank, 0.2, batch, 0)
            assert_close(ops, out, expected[:, part].flatten(0, 1))


@pytest.mark.parametrize(("rows", "fan", "held"), [(1, 2, 3), (150, 3, 5), (9, 1, 1), (4, 2, 0)])
def test_each_pair_meets_its_own_expert(ops, rows, fan, held):
    weights, x = randn(ops, 7, 136, 72) / 8, randn(ops, rows, 72)
    stack, first = ops.stack(held, 136, 72), 1
    for expert in range(held):
        stack.write(expert, 100, weights[first + expert, 100:])
        stack.write(expert, 0, weights[first + expert, :100])
    chosen = torch.tensor([0, 1, 1, 1, 2, 4, 5, 6])[torch.randint(8, (rows * fan,))]
    experts, order = chosen.to(ops.device).sort()
    bounds = torch.searchsorted(experts, torch.arange(first, first + held + 1, device=ops.device))
    expected = (plain(weights)[chosen] @ plain(x).repeat_interleave(fan, 0).unsqueeze(2)).squeeze(2)
    ours = (first <= chosen) & (chosen < first + held)
    assert_close(ops, stack.multiply(x, order, bounds), expected * ours.unsqueeze(1))


def test_every_device_draws_the_same_noise(ops):
    logits = torch.randn(12, 5000)
    logits[:, ::3] = -torch.inf
    streams = torch.cat([torch.randint(1 << 32, (12, 2)), torch.arange(-2, 10)[:, None] * 999], 1)
    expected = [
        (row + reference.noise(key, position, 5000) if position >= 0 else row).argmax().item()
        for row, (*key, position) in zip(logits, streams.tolist(), strict=True)
    ]
    assert ops.gumbel_argmax(logits.to(ops.device), streams.to(ops.device)).tolist() == expected


def test_samples_follow_the_distribution_across_positions_and_across_keys():
    chances, draws = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01]), 40_000
    for column in range(3):
        streams = torch.zeros(draws, 3, dtype=torch.int64)
        streams[:, column] = torch.arange(draws)
        tokens = CpuOps(torch.float32).gumbel_argmax(chances.log().repeat(draws, 1), streams)
        pairs = (tokens[::2] * 5 + tokens[1::2]).bincount(minlength=25)
        expected = torch.outer(chances, chances).flatten() * draws / 2
        assert ((pairs - expected) ** 2 / expected).sum() < 52  # chi-squared, 24 degrees, p = 0.001
