import random

import pytest
import torch

from hocket.models.describe import describe
from hocket.models.kernels.cpu.ops import CpuOps
from hocket.models.loader import naming_of
from hocket.models.weights import dummy
from hocket.models.weights.bindings import Selection, Weights
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.places import Block


def random_ranges(rng, size):
    """In any order, and some may overlap or be empty."""
    edges = [sorted(rng.choices(range(size + 1), k=2)) for _ in range(rng.randint(1, 3))]
    return tuple(range(start, stop) for start, stop in edges)


def indexed(tensor, part):
    for dim, ranges in enumerate(part):
        index = torch.tensor([i for span in ranges for i in span], dtype=torch.int64)
        tensor = tensor.index_select(dim, index)
    return tensor


@pytest.mark.parametrize("seed", range(20))
def test_a_selection_is_the_same_however_its_tensor_arrives(seed):
    rng = random.Random(seed)
    whole = torch.arange(7.0 * 6 * 5).view(7, 6, 5)
    part = [random_ranges(rng, size) for size in whole.shape[: rng.randint(0, 3)]]
    selection = Selection.of(whole.shape, *part)
    expected = indexed(whole, part)

    blocks = [
        Block("", (row, column, 0), whole[row : row + 3, column : column + 4])
        for row in (6, 0, 3)
        for column in (0, 4)
    ]
    assert torch.equal(selection.gather(blocks), expected)


def test_dummy_weights_drawn_in_blocks_are_the_same_on_every_rank(llama, monkeypatch):
    monkeypatch.setattr(dummy, "_BLOCK_NUMBERS", 60)
    drawn = []
    for part in [], [(range(5, 8), range(1, 2)), (range(2, 4),)]:
        weights = Weights(CpuOps(torch.float32))
        weights.naming = naming_of(describe(Checkpoint.open(llama)))
        weights.bind("experts", (8, 5, 6), drawn.append, *part)
        dummy.randomise(weights)
    assert torch.equal(drawn[1], indexed(drawn[0], part))
    assert len(drawn[0].unique()) == 8 * 5 * 6
