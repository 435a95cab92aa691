"""Each device's labels, its choice of tokens and its attention to them, against plain torch."""

import random

import numpy as np
import pytest
import torch

from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.cpu.pages import page_starts
from hocket.models.kernels.ops import EVERY_TOKEN, Attending, Choosing
from tests.support.kernels import assert_close, is_interpreted, plain
from tests.support.paging import LABELS, Sequences, attention_of
from tests.support.sparse import kept_by, products

STEPS = [{0: 38, 1: 4}, {0: 3, 1: 1}, {0: 1}]
PROMPTS = [36, 4]


def small_integers(sequences, *shape):
    """Their products are exact in any dtype, and many of them tie."""
    return [whole.mul(1.5).round().clamp(-3, 3) for whole in sequences.randn(*shape)]


def assert_chosen(chosen, rows, batch, kept, choosing):
    for ours, row in zip(chosen.tolist(), rows, strict=True):
        if row < 0:
            continue
        position = batch.positions[row].item()
        for positions, flags in zip(ours, kept[batch.slots[row]][:, position], strict=True):
            expected = flags.nonzero().flatten().tolist()
            if positions[0] == EVERY_TOKEN:
                assert expected == list(range(expected[0], position + 1))
            else:
                assert positions == expected and len(positions) == choosing.count


def assert_double_sparsity(
    ops, choosing, attending, heads=4, kv_heads=2, dim=8, width=4, steps=STEPS, dtype=None
):
    sequences = Sequences(ops, steps, kv_heads, dim, dtype)
    sequences.add_labels(width)
    sizes = [heads, kv_heads, kv_heads]
    qkv = sequences.randn(sum(sizes), dim)
    if dtype:
        qkv = [whole.to(dtype).to(ops.dtype) for whole in qkv]
    picked = small_integers(sequences, heads, width)
    labels = small_integers(sequences, kv_heads, width)
    kept = [
        kept_by(products(plain(ours), plain(theirs)).amax(1), choosing, prompt_len)
        for ours, theirs, prompt_len in zip(picked, labels, PROMPTS, strict=True)
    ]
    expected = [
        attention_of(*plain(whole).split(sizes, 1), attending, flags)
        for whole, flags in zip(qkv, kept, strict=True)
    ]
    results = []
    for batch, pick in sequences.run(attending, PROMPTS):
        queries, keys, values = pick(qkv).split(sizes, 1)
        ops.store(keys, values, batch, 1)
        ops.store_labels(pick(labels), batch, LABELS)
        chosen = ops.choose(pick(picked), None, batch, LABELS, choosing)
        assert_chosen(chosen, batch.singles.tolist(), batch, kept, choosing)
        results.append((ops.attend(queries, batch, 1, attending, None, chosen), pick(expected)))
    actual, wanted = map(torch.cat, zip(*results, strict=True))
    if dtype == torch.bfloat16:
        torch.testing.assert_close(actual, wanted, atol=2e-2, rtol=0)
    else:
        assert_close(ops, actual, wanted)


def test_a_reply_attends_to_its_best_tokens_and_a_prompt_to_all(ops):
    assert_double_sparsity(ops, Choosing(9, 1, 2, replies_only=True), Attending(0.4))


def test_the_choice_keeps_to_a_window_and_works_with_sinks_and_a_soft_cap(ops):
    attending = Attending(0.9, 19, False, 1.5, torch.tensor([2.0, -1.0], device=ops.device))
    choosing = Choosing(5, 0, 1, 19, replies_only=True)
    assert_double_sparsity(ops, choosing, attending, heads=2, kv_heads=1, dim=5, width=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("pool", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_cpu_reads_single_tokens_of_every_type(pool):
    torch.manual_seed(0)
    ops = CpuOps(getattr(torch, "bfloat16" if "float8" in pool else pool))
    choosing = Choosing(33, 1, 2, replies_only=True)
    dtype = getattr(torch, pool)
    assert_double_sparsity(ops, choosing, Attending(0.125), dim=65, width=5, dtype=dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_random_choices(ops, monkeypatch, seed):
    draw = random.Random(seed)
    if not ops.host_reads_are_free:  # Then rows, and a row's keys, go in several turns.
        monkeypatch.setattr("hocket.models.kernels.cuda.attention_ops._SCORES", 1)
        monkeypatch.setattr("hocket.models.kernels.cuda.attention_ops._CHOICE_BLOCK", 32)
    for _ in range(1 if is_interpreted(ops) else 20):
        count = draw.choice([1, 2, 16, 17, 40, 500])
        window = draw.choice([0, 0, 18, 33])
        chunked = draw.random() < 0.4
        choosing = Choosing(count, count // 8, max(1, count // 4), window, chunked, True)
        kv_heads = draw.randint(1, 2)
        dim = draw.choice([2, 33, 64, 128])
        sizes = kv_heads * draw.choice([1, 3, 18]), kv_heads, dim, draw.choice([1, 16, 70])
        steps = [{0: 30, 1: 3}, {0: draw.choice([7, 20]), 1: 2}, {0: 1, 1: 1}]
        assert_double_sparsity(ops, choosing, Attending(dim**-0.5, window, chunked), *sizes, steps)


@pytest.mark.parametrize("index_heads", [3, pytest.param(70, marks=pytest.mark.exhaustive)])
def test_an_indexer_chooses_the_latents_of_every_row(ops, index_heads):
    rank = 28
    choosing = Choosing(14)
    sequences = Sequences(ops, [{0: 18, 1: 2}, {0: 1, 1: 1}], 1, rank + 8, parts=1)
    sequences.add_labels(12)
    queries = sequences.randn(3, rank + 8)
    latents = sequences.randn(1, rank + 8)
    index_queries = small_integers(sequences, index_heads, 12)
    labels = small_integers(sequences, 1, 12)
    gates = [whole.float() + 0.5 for whole in small_integers(sequences, index_heads)]
    kept = []
    expected = []
    for slot in range(2):
        positive = products(plain(index_queries[slot]), plain(labels[slot])).relu()
        kept.append(kept_by(torch.einsum("hgqk,qg->hqk", positive, plain(gates[slot])), choosing))
        keys = plain(latents[slot])
        given = plain(queries[slot]), keys, keys[..., :rank]
        expected.append(attention_of(*given, Attending(0.2), kept[slot]))
    for batch, pick in sequences.run():
        ops.store_labels(pick(labels), batch, LABELS)
        chosen = ops.choose(pick(index_queries), pick(gates), batch, LABELS, choosing)
        assert_chosen(chosen, range(len(chosen)), batch, kept, choosing)
        out = ops.latent_attention(pick(queries), pick(latents)[:, 0], rank, 0.2, batch, 1, chosen)
        assert_close(ops, out, pick(expected))


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf, 0.0])
def test_scores_that_are_no_numbers_still_give_distinct_positions(ops, value):
    sequences = Sequences(ops, [{0: 20}], 1, 8)
    sequences.add_labels(4)
    ((batch, _),) = sequences.run(None, [19])
    labels = torch.full((20, 1, 4), value).to(ops.device, ops.dtype)
    ops.store_labels(labels, batch, LABELS)
    choosing = Choosing(6, 1, 1, replies_only=True)
    chosen = ops.choose(torch.ones_like(labels), None, batch, LABELS, choosing)[0, 0].tolist()
    assert len(set(chosen)) == 6 and set(chosen) <= set(range(20))


def test_a_cpu_never_looks_past_the_end_of_a_pool_of_labels():
    pool = CpuOps(torch.float32).label_pool((1, 1, 4, 2), 4)[0].numpy()
    assert page_starts(pool, np.array([3], np.int32), 1).max() < pool.size
