"""How CUDA shares out the contexts of rows that attend one at a time."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from hocket.models.batch import UNUSED_SINGLE, Batch
from hocket.models.kernels.cuda.shares import share_out

pytestmark = pytest.mark.cuda


def splits_of(lengths, unused=0, **options):
    """Of each row, where a share takes 8 programs."""
    upload = partial(torch.tensor, device="cuda" if torch.cuda.is_available() else "cpu")
    positions = upload(lengths) - 1
    singles = upload([*reversed(range(len(lengths))), *[UNUSED_SINGLE] * unused])
    batch = Batch(positions, positions, positions, positions, singles, singles[:0], {})
    shares = share_out(batch, range(len(singles)), 8, of_singles=True, **options)
    splits = shares.bounds.diff().tolist()
    expected = [
        [row, index, split, count]
        for index, (row, count) in enumerate(zip(singles.tolist(), splits, strict=True))
        for split in range(count)
    ]
    assert shares.rows.tolist() == singles.tolist()
    assert shares.shares[: len(expected)].tolist() == expected
    assert shares.shares[len(expected) :, 0].eq(UNUSED_SINGLE).all()
    assert not any(splits[len(lengths) :])
    return splits[: len(lengths)][::-1]


def test_a_long_context_among_short_ones_is_split():
    assert splits_of([100_000] + [200] * 140) == [32] + [1] * 140


def test_a_graphs_padding_takes_no_splits_from_its_few_real_rows():
    assert splits_of([8000, 4000, 100] + [1] * 20, unused=300) == [32, 22, 1] + [1] * 20


def test_a_window_bounds_what_is_shared():
    assert splits_of([2**30, 100], longest=128) == [2, 2]


def test_a_fixed_count_of_splits_holds_for_any_lengths():
    assert splits_of([1, 100_000], splits=8) == [8, 8]
