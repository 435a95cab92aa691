"""Each device's storing and attending against plain torch."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hocket.models.batch import Batch, Cache
from hocket.models.caches import PAGE_SIZE, pages_for
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.ops import Attending, Rotation
from tests.support.kernels import EPS, assert_close, is_interpreted, plain, randn, rms_norm
from tests.support.paging import Sequences, attention_of

STEPS = [{0: 70, 1: 1, 2: 5}, {2: 19, 0: 1, 1: 3}, {0: 1, 1: 1}]  # each slot's rows
FEW_STEPS = [{0: 37}, {0: 6, 1: 1}, {0: 1}]


def assert_attends(ops, attending, heads=2, kv_heads=1, dim=8, steps=FEW_STEPS, scales=None):
    sequences = Sequences(ops, steps, kv_heads, dim)
    qkv = sequences.randn(heads + 2 * kv_heads, dim)
    sizes = [heads, kv_heads, kv_heads]
    expected = [attention_of(*plain(whole).split(sizes, 1), attending) for whole in qkv]
    for batch, pick in sequences.run(attending):
        queries, keys, values = pick(qkv).split(sizes, 1)  # None of them is contiguous.
        ops.store(keys, values, batch, 1, scales)
        assert_close(ops, ops.attend(queries, batch, 1, attending, scales), pick(expected))
    return sequences, qkv


@pytest.mark.parametrize(
    ("window", "chunked"), [(1, False), (5, False), (17, False), (5, True), (20, True)]
)
def test_a_row_sees_its_window_and_no_stale_page(ops, window, chunked):
    assert_attends(ops, Attending(0.4, window, chunked))


@pytest.mark.parametrize("window", [0, 9])
def test_sinks_take_weight_and_a_soft_cap_bounds_the_scores(ops, window):
    sinks = torch.tensor([2.0, -1.0, 0.5, 30.0], device=ops.device)
    assert_attends(ops, Attending(0.9, window, False, 1.5, sinks), heads=4, kv_heads=2)


ROWS = torch.arange(80)
SIGHTS = {
    "a span in a window": {
        "stops": torch.where((ROWS >= 3) & (ROWS < 70), 70, ROWS + 1),
        "window": 9,
    },
    "an encoder": {"stops": torch.where(ROWS < 75, 75, ROWS + 1), "distance_bias": 6},
    "a decoder": {"firsts": torch.full([80], 32), "distance_bias": 6},
    "a source": {"stops": torch.full([80], 21)},
    "no source": {"stops": ROWS * 0},
}


def assert_sees(ops, name):
    given = dict(SIGHTS[name])
    if "distance_bias" in given:
        given["distance_bias"] = torch.randn(4, 2 * given["distance_bias"] + 1).to(ops.device)
    attending = Attending(0.4, **given)
    sequences = Sequences(
        ops, [{0: 32}, {0: 47}, {0: 1}] if "firsts" in given else [{0: 75}, {0: 4}, {0: 1}], 2, 8
    )
    qkv = sequences.randn(8, 8)
    expected = [attention_of(*plain(qkv[0]).split([4, 2, 2], 1), attending)]
    for batch, pick in sequences.run(attending):
        queries, keys, values = pick(qkv).split([4, 2, 2], 1)
        ops.store(keys, values, batch, 1)
        by_row = {
            key: pick([given[key]]).to(ops.device) for key in given.keys() & {"firsts", "stops"}
        }
        assert_close(
            ops, ops.attend(queries, batch, 1, replace(attending, **by_row)), pick(expected)
        )


@pytest.mark.parametrize("name", SIGHTS)
def test_a_row_sees_from_its_first_to_its_stop_with_a_bias_by_distance(ops, name):
    assert_sees(ops, name)


def test_a_whole_input_sees_itself_and_no_other(ops):
    qkv = randn(ops, 3, 2, 70, 2, 12)
    expected = scaled_dot_product_attention(*plain(qkv).transpose(2, 3), scale=0.3).transpose(1, 2)
    assert_close(ops, ops.attend_whole(*qkv, 0.3), expected)


@pytest.mark.parametrize("dim", [1, 5, 80, 512])
def test_a_head_has_any_size(ops, dim):
    assert_attends(ops, Attending(dim**-0.5), heads=1, dim=dim)


@pytest.mark.parametrize(("dim", "window"), [(5, 0), (64, 0), (80, 35)])
def test_a_cpu_attends_to_a_bf16_pool_with_no_more_than_its_rounding(dim, window):
    torch.manual_seed(0)
    ops = CpuOps(torch.bfloat16)
    attending = Attending(0.125, window)
    sequences = Sequences(ops, STEPS, 1, dim, torch.bfloat16)
    qkv = [whole.bfloat16().float() for whole in sequences.randn(5, dim)]
    expected = [attention_of(*whole.split([3, 1, 1], 1), attending) for whole in qkv]
    for batch, pick in sequences.run(attending):
        queries, keys, values = pick(qkv).split([3, 1, 1], 1)
        ops.store(keys, values, batch, 1)
        actual = ops.attend(queries, batch, 1, attending)
        torch.testing.assert_close(actual, pick(expected), atol=5e-3, rtol=0)


def test_more_heads_than_a_tile_has_may_share_a_kv_head(ops):
    assert_attends(ops, Attending(0.3), heads=36, kv_heads=2, steps=[{0: 2}])


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(6))
def test_random_layers_and_steps(ops, seed):
    draw = random.Random(seed)
    for _ in range(1 if is_interpreted(ops) else 25):
        kv_heads = draw.randint(1, 2)
        heads = kv_heads * draw.choice([1, 2, 3])
        dim = draw.choice([2, 7, 33, 64, 96, 192, 256, 300])
        attending = Attending(
            scale=dim**-0.5,
            window=draw.choice([0, 1, 2, 15, 16, 17, 32, 50, 4096]),
            chunked=draw.random() < 0.4,
            soft_cap=draw.choice([0, 2, 50]),
            sinks=draw.choice([None, torch.randn(heads).to(ops.device)]),
        )
        counts = [1, 1, 2, 4, 16, 17, 67]
        steps = [{slot: draw.choice(counts) for slot in draw.sample([0, 1], 2)} for _ in range(4)]
        assert_attends(ops, attending, heads, kv_heads, dim, steps)


@pytest.mark.parametrize("chunked", [False, True])
def test_work_follows_the_window_and_not_the_context(ops, chunked):
    """A kernel that went through all 2**30 positions would meet pages far outside the pool."""
    start = 2**30 + 3 * PAGE_SIZE
    attending = Attending(0.3, 1, chunked)
    table = torch.empty(1, pages_for(start + 5), dtype=torch.int32, device=ops.device)
    table[0, :64] = 2**31 - 1
    table[0, -64:] = 2**31 - 1
    table[0, -1] = 0
    caches = {0: Cache(ops.kv_pool((1, 2, 1, 1), 8, ops.dtype)[0], table)}
    upload = partial(torch.tensor, device=ops.device)
    positions = start + upload([0, 1, 2, 3, 4])
    batch = Batch(None, positions, positions, positions * 0, upload([4]), upload([[0, 4]]), caches)
    x = randn(ops, 5, 1, 8)
    ops.store(x, x, batch, 0)
    assert_close(ops, ops.attend(x, batch, 0, attending), plain(x))


def test_scales_divide_what_is_stored_and_leave_the_result_alone(ops):
    scales = 2.0 ** torch.randint(-3, 4, (2, 2, 24))
    steps = [{0: 5, 1: 1}]
    sequences, qkv = assert_attends(ops, Attending(0.2), 4, 2, 24, steps, scales.to(ops.device))
    assert_close(ops, sequences.values(0)[..., :24], plain(qkv[0][:, 6:]) / scales[1])


def rotated(x, cos_sin):
    cos, sin = cos_sin[:, None].chunk(2, 2)
    low, high = x.chunk(2, 2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(3, 1, 8, False), (4, 2, 24, True), (2, 1, 128, True)]
)
def test_rope_turns_by_rope_positions_and_stores_by_positions(ops, heads, kv_heads, dim, normed):
    sequences = Sequences(ops, STEPS if dim == 8 else FEW_STEPS, kv_heads, dim)
    qkv = sequences.randn(heads + 2 * kv_heads, dim)
    angles = torch.randn(160, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    norms = randn(ops, 2, dim) if normed else None
    scales = 2.0 ** torch.randint(-1, 2, (2, kv_heads, dim), device=ops.device) if normed else None
    attending = Attending(dim**-0.5)
    expected = []
    for whole in qkv:
        queries, keys, values = plain(whole).split([heads, kv_heads, kv_heads], 1)
        if normed:
            queries = rms_norm(queries, plain(norms[0]))
            keys = rms_norm(keys, plain(norms[1]))
        turns = cos_sin[: 2 * len(whole) : 2]
        expected.append(
            attention_of(rotated(queries, turns), rotated(keys, turns), values, attending)
        )
    rotation = Rotation(cos_sin.to(ops.device), norms, EPS)
    for batch, pick in sequences.run():
        batch = replace(batch, rope_positions=2 * batch.positions)
        queries = ops.rotate_store(pick(qkv).flatten(1), rotation, batch, 1, scales)
        assert_close(ops, ops.attend(queries, batch, 1, attending, scales), pick(expected))


def fp8_rounded(x, dtype):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_pool_holds_the_nearest_values_and_saturates(ops, fp8):
    sequences = Sequences(ops, [{0: 40}], 1, 32, fp8)
    queries = randn(ops, 40, 2, 32)
    kv = randn(ops, 2, 40, 1, 32)
    kv[1, 0, 0, 2:4] = torch.tensor([3e-3, 2e-5])
    if is_interpreted(ops):  # It does not round as the hardware does.
        kv = fp8_rounded(kv, fp8).to(ops.dtype)
    kv[1, 0, 0, :2] = torch.tensor([6e4, -6e4])
    keys, values = fp8_rounded(plain(kv), fp8)
    attending = Attending(0.2)
    ((batch, _),) = sequences.run()
    ops.store(*kv, batch, 1)
    assert sequences.values(0).equal(values)
    expected = attention_of(plain(queries), keys, values, attending)
    assert_close(ops, ops.attend(queries, batch, 1, attending)[..., 2:], expected[..., 2:])


@pytest.mark.parametrize(
    ("heads", "rank", "fp8"), [(3, 28, None), (20, 64, None), (3, 32, torch.float8_e4m3fn)]
)
def test_latent_attention_over_chunks(ops, heads, rank, fp8):
    dim = rank + 8
    sequences = Sequences(ops, [{0: 34, 1: 2}, {0: 1, 1: 1}], 1, dim, fp8, parts=1)
    queries = sequences.randn(heads, dim)
    latents = sequences.randn(dim)
    if fp8:
        latents = [fp8_rounded(whole, fp8).to(ops.dtype) for whole in latents]
    expected = []
    for ours, whole in zip(queries, latents, strict=True):
        keys = plain(whole).expand(heads, -1, -1)
        by_head = scaled_dot_product_attention(
            plain(ours).transpose(0, 1), keys, keys[..., :rank], is_causal=True, scale=0.2
        )
        expected.append(by_head.transpose(0, 1))
    for batch, pick in sequences.run():
        out = ops.latent_attention(pick(queries), pick(latents), rank, 0.2, batch, 1)
        assert_close(ops, out, pick(expected))


@pytest.mark.parametrize("soft_cap", [0, 30])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_a_key_that_is_nan_shows_in_the_rows_that_see_it(ops, soft_cap, nan):
    """The runtime fails a request by its hidden states, so a softmax must not hide a NaN."""
    ((batch, _),) = Sequences(ops, [{0: 6}], 1, 8).run()
    x = randn(ops, 6, 1, 8)
    keys = x.clone()
    keys[2, 0, 0] = nan
    ops.store(keys, x, batch, 1)
    out = ops.attend(x, batch, 1, Attending(0.3, 3, False, soft_cap))
    assert out.isnan().flatten(1).any(1).tolist() == [False, False, True, True, True, False]
