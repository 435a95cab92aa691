"""An adapter's changes under the names that layers bind: the way of a checkpoint's tensors.

It may have been trained on a model that holds its experts apart, or its projections joined.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hocket.models.adapters.adapter import Adapter, Change, Factor
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.places import ALONE, Naming, Place, Slot


@dataclass(frozen=True)
class Delta:
    """`b @ a`, which is added to one matrix. Those of one change and one expert share their `a`."""

    change: Change
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    expert: Slot | None = None  # where the weight is a stack
    joined: Slot = ALONE  # which of its rows, in equal parts

    def turned(self) -> "Delta":
        return replace(self, a=self.b.T, b=self.a.T)


def deltas_of(adapter: Adapter, naming: Naming, bound: Collection[str]) -> dict[str, list[Delta]]:
    """By the names of the model's weights. One of `bound` needs no conversion."""
    found: dict[str, list[Delta]] = defaultdict(list)
    for change in adapter.changes:
        deltas = _deltas(change)
        name = change.name
        places = [Place(name, name)] if name in bound else naming.places(name)
        if not places:
            check_idle(deltas)
        for place in places:
            found[place.target] += _placed(deltas, place)
    return found


def check_idle(deltas: list[Delta]) -> None:
    """For a layer that takes no adapter. Training on text leaves a tower's `b` at zero."""
    for delta in deltas:
        if delta.a.any() and delta.b.any():
            raise CheckpointError(
                f"the adapter changes {delta.change.name}, which takes none: only linear layers "
                "and embeddings on a text's tokens do, unless the model shares or reads their "
                "weights itself. Merge it with PEFT's merge_and_unload"
            )


def _deltas(change: Change) -> list[Delta]:
    """One, or one for each expert."""
    a = _floats(change.a)
    b = _floats(change.b) * change.scale
    if change.kind != "experts":
        delta = Delta(change, a, b)
        return [delta.turned() if change.kind == "embedding" else delta]
    count = len(a) // change.rank
    by_expert = zip(a.split(change.rank), b.view(len(b), -1, count).unbind(2), strict=True)
    return [Delta(change, *each, Slot(number, count)) for number, each in enumerate(by_expert)]


def _floats(factor: Factor) -> Tensor:
    values = torch.frombuffer(bytearray(factor.data), dtype=getattr(torch, factor.dtype))
    return values.view(factor.shape).float()


def _placed(deltas: list[Delta], place: Place) -> Iterator[Delta]:
    if place.joined.total > 1 and (place.view or place.dim):
        raise _no_low_rank(place)
    if place.view:
        yield _viewed(deltas, place)
        return
    for delta in deltas:
        yield replace(delta, expert=place.expert or delta.expert, joined=place.joined)


def _viewed(deltas: list[Delta], place: Place) -> Delta:
    """The view is given a weight that holds its rows' numbers, and so shows which it picks."""
    assert place.view is not None
    outputs = len(deltas[0].b)
    inputs = deltas[0].a.shape[1]
    numbers = torch.arange(len(deltas) * outputs).view(-1, outputs, 1).expand(-1, -1, inputs)
    picked = place.view(numbers if deltas[0].expert else numbers[0])
    if picked.shape[1:] != (inputs,) or picked.stride(1):
        raise _no_low_rank(place)
    rows = picked[:, 0]
    delta = deltas[int(rows[0]) // outputs]
    return replace(delta, b=delta.b[rows % outputs], expert=None)


def _no_low_rank(place: Place) -> CheckpointError:
    return CheckpointError(
        f"the adapter changes {place.name}, which this model holds rearranged as {place.target}"
    )
