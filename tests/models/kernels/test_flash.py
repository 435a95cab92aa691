"""Prompts' long runs through torch's FlashAttention, and latent attention in expanded form.

Without a GPU, a stand-in computes what FlashAttention would, and Triton runs in its interpreter.
"""

import random
import weakref
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from hocket.models.adapters.deltas import Delta
from hocket.models.batch import Cache, PromptRun
from hocket.models.kernels.cuda.ops import CudaOps
from hocket.models.kernels.ops import Attending
from hocket.models.native.expanded import expansion_pays
from hocket.models.native.families import read_spec
from hocket.models.native.latent import LatentAttention
from hocket.models.native.rope import cos_sin_table
from hocket.models.native.spec import Index, Latent
from hocket.models.partition import partition
from hocket.models.weights.bindings import AdapterRoom, Weights
from hocket.models.weights.places import Block
from tests.models.kernels.test_attention import fp8_rounded
from tests.support import cards
from tests.support.flash import flash_attention
from tests.support.kernels import assert_close, is_interpreted, plain, randn
from tests.support.paging import Sequences, attention_of
from tests.support.paper_gpu import paper_gpu

pytestmark = pytest.mark.cuda
FLASH = "hocket.models.kernels.cuda.flash"
DEEPSEEK = read_spec({"model_type": "deepseek_v3"})
SMALL = msgspec.structs.replace(
    DEEPSEEK,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    head_dim=8,
    mixture=None,
    latent=Latent(16, 64, 16, 8, rope_interleave=True),
)


@pytest.fixture(params=["float16", "bfloat16"])
def ops(request, monkeypatch):
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    if request.param == "bfloat16" and not on_gpu:
        pytest.skip("Triton's interpreter has no bf16")
    monkeypatch.setattr(f"{FLASH}.LEAST_ROWS", 8)
    monkeypatch.setattr("hocket.models.native.expanded._LEAST_ROWS", 8)
    if not on_gpu:
        monkeypatch.setattr("hocket.models.kernels.cuda.shares._MAX_SPLITS", 1)
    return CudaOps(torch.device("cuda" if on_gpu else "cpu"), getattr(torch, request.param))


@pytest.fixture
def calls():
    with flash_attention() as counts:
        yield counts


def assert_attends(ops, attending, steps, prompts=None, shape=(4, 2, 8), fp8=None):
    heads, kv_heads, dim = shape
    sizes = [heads, kv_heads, kv_heads]
    sequences = Sequences(ops, steps, kv_heads, dim, fp8)
    qkv = sequences.randn(sum(sizes), dim)
    scales = None
    if fp8:
        scales = 2.0 ** torch.randint(-2, 3, (2, kv_heads, dim), device=ops.device)
        for whole in qkv:
            whole[:, heads:] = fp8_rounded(whole[:, heads:].float(), fp8) * scales.flatten(0, 1)
    expected = [attention_of(*plain(whole).split(sizes, 1), attending) for whole in qkv]
    for batch, pick in sequences.run(attending, fused=prompts or sequences.lengths):
        queries, keys, values = pick(qkv).split(sizes, 1)
        ops.store(keys, values, batch, 1, scales)
        assert_close(ops, ops.attend(queries, batch, 1, attending, scales), pick(expected))


def test_long_runs_share_one_call_and_other_rows_keep_their_kernels(ops, calls):
    """The first sequence's reply is computed again with its prompt, and shares a tile with it."""
    steps = [{1: 9, 2: 1}, {2: 1, 1: 8, 3: 5, 0: 14}]
    assert_attends(ops, Attending(0.4), steps, prompts=[11, 17, 1, 5], shape=(2, 1, 8))
    assert calls == [9, 17 + 11]


@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fn])
def test_a_context_that_does_not_fit_is_gathered_in_pieces(ops, calls, monkeypatch, fp8):
    monkeypatch.setattr(f"{FLASH}._CONTEXT_BYTES", 3 * 64)
    assert_attends(ops, Attending(0.4), [{0: 27}, {0: 8}], fp8=fp8)
    assert calls == [27, 11, 11, 11, 2]


@pytest.mark.parametrize(("window", "keys"), [(1, [34, 8]), (4, [34, 11]), (5, [34])])
def test_a_window_is_gathered_alone_and_only_if_it_fits(ops, calls, monkeypatch, window, keys):
    monkeypatch.setattr(f"{FLASH}._CONTEXT_BYTES", 3 * 32)
    assert_attends(ops, Attending(0.4, window), [{0: 34}, {0: 8}], shape=(1, 1, 8))
    assert calls == keys


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_random_layers_and_steps(ops, calls, monkeypatch, seed):
    draw = random.Random(seed)
    counts = [1, 5, 9, 20, 70] if is_interpreted(ops) else [1, 5, 130, 256, 700]
    for _ in range(1 if is_interpreted(ops) else 12):
        dim = draw.choice([8, 64, 80, 128, 192, 256])
        monkeypatch.setattr(f"{FLASH}._CONTEXT_BYTES", draw.choice([0, 100 * dim, 1 << 27]))
        attending = Attending(dim**-0.5, draw.choice([0, 0, 2, 17, 300]))
        steps = [{slot: draw.choice(counts) for slot in draw.sample([0, 1], 2)} for _ in range(3)]
        shape = *draw.choice([(1, 1), (3, 1), (4, 2)]), dim
        assert_attends(ops, attending, steps, shape=shape)
    assert calls


def paper_batch(ops, rows, runs, parts, kv_heads, dim):
    index = cards.empty(ops, rows, dtype=torch.int64)
    step = cards.batch(ops, None, parts, kv_heads, dim)
    by_row = dict.fromkeys(["ids", "positions", "rope_positions", "slots"], index)
    return replace(step, **by_row, prompt_runs=runs)


@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({}, True),
        ({"rows": 255}, False),
        ({"dim": 264}, False),
        ({"dim": 100}, False),
        ({"dtype": torch.float32}, False),
        ({"batch_invariant": True}, False),
        ({"attending": {"window": 9, "chunked": True}}, False),
        ({"attending": {"soft_cap": 5.0}}, False),
        *(
            ({"attending": {name: torch.empty(2, 3, device="meta")}}, False)
            for name in ["sinks", "firsts", "stops", "distance_bias"]
        ),
    ],
)
def test_what_it_cannot_compute_stays_in_tiles(calls, changes, fused):
    usual = {"rows": 256, "dim": 64, "dtype": torch.bfloat16, "batch_invariant": False}
    case = SimpleNamespace(**usual | {"attending": {}} | changes)
    ops = CudaOps(torch.device("meta"), case.dtype, case.batch_invariant)
    batch = paper_batch(ops, case.rows, [PromptRun(0, case.rows, 0, 0)], 2, 1, case.dim)
    launched = set()
    with paper_gpu(lambda kernel, *_, **__: launched.add(kernel.fn.__name__)):
        queries = cards.empty(ops, case.rows, 2, case.dim)
        ops.attend(queries, batch, 0, Attending(0.1, **case.attending))
    assert bool(calls) == fused
    assert launched.isdisjoint({"attend_tiles", "attend_pairs"}) == fused


def latent_layer(ops, spec, fp8=False, adapters=0):
    weights = Weights(ops, fp8)
    weights.adapter_room = AdapterRoom(adapters, 4) if adapters else None
    cos_sin = cos_sin_table(spec, 64).to(ops.device)
    return weights, LatentAttention(weights, "a", spec, partition(spec.info(), 0, 1), cos_sin, 0)


def fill(weights):
    """At random. Adapters change `kv_b_proj` about as much as it is large."""
    for name, binding in weights.bindings.items():
        shape = weights.shapes[name]
        values = torch.randn(shape) / shape[-1] ** 0.5 + (len(shape) == 1)
        binding.write([Block(name, (0,) * len(shape), values)])
    name = "a.kv_b_proj.weight"
    outputs, inputs = weights.shapes[name]
    change = SimpleNamespace(name=name, kind="linear", rank=4)
    for place in range(weights.adapter_room.places if weights.adapter_room else 0):
        delta = Delta(change, torch.randn(4, inputs) / inputs**0.5, torch.randn(outputs, 4) / 2)
        for site in weights.sites:
            site.write(place, site.pack({name: [delta]}))


@pytest.mark.parametrize(
    ("feature", "keys"),
    [
        ("fp8", [10, 14, 10]),
        ("indexer", [10]),
        pytest.param("adapters", [10, 14, 10], marks=pytest.mark.exhaustive),
    ],
)
def test_the_expanded_form_gives_what_the_absorbed_does(ops, calls, monkeypatch, feature, keys):
    """An indexer's rows choose from position 10 on, and are then absorbed."""
    monkeypatch.setattr(f"{FLASH}._CONTEXT_BYTES", 0)
    index = Index((0,), 2, 16, 10, rope_interleave=False) if feature == "indexer" else None
    spec = msgspec.structs.replace(SMALL, index=index)
    fp8 = torch.float8_e4m3fn if feature == "fp8" else None
    weights, layer = latent_layer(ops, spec, bool(fp8), adapters=2 * (feature == "adapters"))
    fill(weights)
    if fp8:
        layer.fit_kv_scales(torch.ones(spec.hidden_size, device=ops.device))
    steps = [{1: 1, 0: 12}] if index else [{1: 1, 0: 10}, {0: 14}]
    sequences = Sequences(ops, steps, 1, spec.cache(0).head_dim, fp8, parts=1)
    sequences.add_labels(16)
    caches = {
        0: Cache(sequences.pool[1], sequences.table),
        1: Cache(sequences.labels[0], sequences.table),
    }
    for batch, _ in sequences.run(fused=sequences.lengths):
        adapters = 1 - batch.slots if feature == "adapters" else None
        batch = replace(batch, ids=batch.slots, caches=caches, adapters=adapters)
        x = randn(ops, len(batch), spec.hidden_size)
        expanded = layer(x, batch)
        assert_close(ops, expanded, plain(layer(x, replace(batch, prompt_runs=(), memo={}))))
    assert calls == keys


@pytest.mark.parametrize(
    ("count", "position", "pays"),
    [(127, 0, False), (128, 0, True), (186, 10**6, False), (187, 10**6, True)],
)
def test_expansion_must_save_multiplications(count, position, pays):
    assert expansion_pays(PromptRun(0, count, 0, position), DEEPSEEK) == pays


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {x.untyped_storage() for x in tree_leaves(args) if torch.is_tensor(x)}
        made = {x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)}
        self._live |= {storage for storage in made - given if storage.device.type == "meta"}
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


@pytest.mark.parametrize("latent", [False, True])
def test_a_first_prompt_reaches_the_peak_of_memory_of_any_context(latent):
    ops = CudaOps(torch.device("meta"), torch.bfloat16)
    _, layer = latent_layer(ops, DEEPSEEK)

    def peak(*runs):
        with paper_gpu(lambda *_, **__: None), PeakBytes() as counter:
            if latent:
                layer(cards.empty(ops, 8192, 7168), paper_batch(ops, 8192, runs, 1, 1, 576))
            else:
                batch = paper_batch(ops, 8192, runs, 2, 8, 128)
                ops.attend(cards.empty(ops, 8192, 32, 128), batch, 0, Attending(0.1))
        return counter.peak

    warm_up = max(peak(), peak(PromptRun(0, 8192, 0, 0)))
    assert peak(PromptRun(0, 8192, 0, 100_000)) <= warm_up
    assert peak(PromptRun(1, 300, 0, 50_000), PromptRun(301, 7891, 1, 50_000)) <= warm_up
    assert peak(PromptRun(0, 256, 0, 50_000)) <= warm_up
