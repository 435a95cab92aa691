"""Each device's recurrences against plain torch. Without a GPU, Triton runs in its interpreter."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from hocket.models.batch import Batch, Cache
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.kernels.cpu.progress import take_progress
from hocket.runtime.devices.rows import Rows
from tests.support.kernels import assert_close, plain, randn

SEQUENCES = 2
PADDING = SEQUENCES  # its slot


def steps_for(ring):
    """Each is its runs, as slot, first position and rows, and whether it runs as a graph does."""
    drafted = ring - 1
    return [
        ([(0, 0, 6), (1, 0, 1)], False),
        ([(1, 1, 1), (0, 6, 2)], False),  # Both runs are cut, and have fewer rows than taps.
        ([(PADDING, 0, 1), (PADDING, 0, 1), (0, 8, 1 + drafted), (1, 2, 1 + drafted)], True),
        ([(0, 9, 1), (1, 3 + drafted, 1), (PADDING, 0, 1)], True),  # No draft accepted; all.
        ([(1, 0, 2), (0, 10, 1)], False),  # A slot is used again.
    ]


def batch_of(ops, runs, as_graph, cache):
    counts = [count for _, _, count in runs]
    rows = Rows.of(np.array([slot for slot, _, _ in runs]), np.array(counts))
    positions = np.repeat([start for _, start, _ in runs], counts) + rows.offsets
    slots, _, singles, tiles, *_ = rows.arrays(None if as_graph else ops.tile_rows)
    upload = partial(torch.tensor, device=ops.device)
    return Batch(
        ids=upload(slots),
        positions=upload(positions),
        rope_positions=upload(positions),
        slots=upload(slots),
        singles=upload(singles),
        tiles=upload(tiles).view(-1, 2),
        caches={3: cache},
        padding_slot=PADDING,
    )


def assert_follows(ops, steps, ring, state_values, draw, operation, reference):
    """`draw(rows)` gives a step's inputs, and `reference` takes those of one whole sequence."""
    blocks = 1 + torch.randperm(SEQUENCES * ring).view(SEQUENCES, ring)
    table = torch.cat([blocks, torch.zeros(1, ring)]).to(ops.device, torch.int32)
    pool = torch.full((1 + SEQUENCES * ring, 1, state_values), torch.nan, device=ops.device)
    sequences = {}
    for runs, as_graph in steps:
        batch = batch_of(ops, runs, as_graph, Cache(pool, table))
        inputs = draw(len(batch.slots))
        actual = operation(*inputs, batch=batch, cache=3)
        assert actual.dtype == ops.dtype
        first = 0
        for slot, start, count in runs:
            rows = slice(first, first + count)
            first += count
            if slot == PADDING:
                continue
            new = [plain(tensor[rows]) for tensor in inputs]
            if start:
                pairs = zip(sequences[slot], new, strict=True)
                new = [torch.cat([earlier[:start], later]) for earlier, later in pairs]
            sequences[slot] = new
            assert_close(ops, actual[rows], reference(*new)[start:])


def assert_convolves(ops, steps, ring, channels, width, activated):
    weight = randn(ops, channels, width)
    bias = randn(ops, channels) if activated else None

    def draw(rows):
        if activated:
            return [randn(ops, rows, channels + 3)[:, 3:]]
        return [randn(ops, channels, rows).T]

    def reference(x):
        padded = functional.pad(x.T, (width - 1, 0))
        out = functional.conv1d(padded, plain(weight)[:, None], groups=channels).T
        return functional.silu(out + plain(bias)) if activated else out

    convolve = partial(ops.recurrences.convolve, weight=weight, bias=bias, silu=activated)
    assert_follows(ops, steps, ring, channels * (width - 1), draw, convolve, reference)


@pytest.mark.parametrize(
    ("ring", "channels", "width", "activated"), [(3, 24, 4, True), (1, 530, 3, False)]
)
def test_convolve(ops, ring, channels, width, activated):
    assert_convolves(ops, steps_for(ring), ring, channels, width, activated)


def test_a_convolution_of_the_held_channels_leaves_zeros_in_the_others(ops):
    held = torch.tensor([7, 8, 2, 3, 11])
    weight = randn(ops, 12, 3)
    bias = randn(ops, 12)

    def reference(x):
        padded = functional.pad(x.T, (2, 0))
        out = functional.conv1d(padded, plain(weight)[:, None], plain(bias), groups=12).T
        return torch.zeros_like(out).index_copy(1, held, out[:, held])

    given = {"weight": weight, "bias": bias, "silu": False, "held": held.to(ops.device)}
    convolve = partial(ops.recurrences.convolve, **given)
    steps = steps_for(2)[:3]
    assert_follows(ops, steps, 2, 10, lambda rows: [randn(ops, rows, 12)], convolve, reference)


@pytest.mark.exhaustive
def test_a_run_of_many_tiles_is_one_run(ops):
    steps = [([(0, 0, 2), (1, 0, 300)], False), ([(1, 299, 1), (0, 2, 1)], True)]
    assert_convolves(ops, steps, ring=2, channels=8, width=2, activated=False)


def scan_of(queries, keys, values, log_decay, beta=None):
    rows, heads, value_dim = values.shape
    queries = queries.repeat_interleave(heads // queries.shape[1], 1)
    keys = keys.repeat_interleave(heads // keys.shape[1], 1)
    state = torch.zeros(heads, keys.shape[2], value_dim)
    results = []
    for row in range(rows):
        state = state * log_decay[row].exp().view(heads, -1, 1)
        value = values[row]
        if beta is not None:
            value = beta[row, :, None] * (value - torch.einsum("hk,hkv->hv", keys[row], state))
        state = state + keys[row, :, :, None] * value[:, None]
        results.append(torch.einsum("hk,hkv->hv", queries[row], state))
    return torch.stack(results)


@pytest.mark.parametrize(
    ("ring", "groups", "heads", "key_dim", "value_dim", "decay_per_key", "delta"),
    [
        pytest.param(3, 2, 4, 12, 6, False, True, id="gated-delta"),
        pytest.param(2, 1, 1, 100, 16, True, True, id="kimi"),
        pytest.param(1, 1, 2, 128, 8, False, False, id="mamba2"),
        pytest.param(2, 1, 70, 16, 1, True, False, id="mamba"),
    ],
)
def test_scan(ops, ring, groups, heads, key_dim, value_dim, decay_per_key, delta):
    def draw(rows):
        both = functional.normalize(randn(ops, rows, 2 * groups, key_dim), dim=2)
        queries, keys = both.chunk(2, 1)
        values = randn(ops, value_dim, heads, rows).permute(2, 1, 0)
        log_decay = -0.2 * torch.rand(rows, heads, key_dim, device=ops.device)
        if not decay_per_key:
            log_decay = log_decay[:, :, 0]
        if delta:
            return [queries, keys, values, log_decay, randn(ops, rows, heads).sigmoid()]
        return [queries, keys, values, log_decay]

    scan = ops.recurrences.scan if delta else partial(ops.recurrences.scan, beta=None)
    assert_follows(ops, steps_for(ring), ring, heads * key_dim * value_dim, draw, scan, scan_of)


def test_the_cpu_kernels_report_progress():
    ops = CpuOps(torch.float32)
    cache = Cache(torch.zeros(1, 1, 4), torch.zeros(1, 1, dtype=torch.int32))
    batch = batch_of(ops, [(0, 0, 1)], True, cache)
    x = torch.ones(1, 1, 2)
    take_progress()
    ops.recurrences.convolve(x[0], torch.ones(2, 3), None, False, batch, 3)
    assert take_progress()
    ops.recurrences.scan(x, x, x, -x, None, batch, 3)
    assert take_progress()
