"""Named tensors, put in the model's own layout and cut by rows into buckets of bounded size."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hocket.models.weights.bindings import Selection
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.distributed import whole_tensor
from hocket.models.weights.names import kv_scale_kind
from hocket.models.weights.pieces import Piece
from hocket.models.weights.places import Naming, Place, arrange, check_group

BUCKET_BYTES = 32 << 20


def buckets(named: Iterable[tuple[str, Any]], naming: Naming) -> Iterator[list[Piece]]:
    """Only one bucket is ever copied to the host. With no tensors at all, this raises."""
    bucket: list[Piece] = []
    size = 0
    for places, tensors in _groups(named, naming):
        for piece in _pieces(places, tensors):
            if bucket and size + len(piece.data) > BUCKET_BYTES:
                yield bucket
                bucket = []
                size = 0
            bucket.append(piece)
            size += len(piece.data)
    if not bucket:
        raise CheckpointError("no tensors of the model were given")
    yield bucket


def _groups(
    named: Iterable[tuple[str, Any]], naming: Naming
) -> Iterator[tuple[list[Place], dict[str, Tensor]]]:
    """The tensors that make each of the model's, as soon as all of them have come."""
    waiting: dict[str, list[tuple[Place, Tensor]]] = defaultdict(list)
    for entry in named:
        match entry:
            case (str() as name, Tensor() as given):
                tensor = whole_tensor(name, given)
            case _:
                raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")
        as_kv_scale = [Place(name, name)] if kv_scale_kind(name) else []
        for place in naming.places(name) or as_kv_scale:
            group = waiting[place.target]
            # A generator may fill one buffer again for each tensor that it yields.
            keep = place.group_size > 1 and not isinstance(named, Collection)
            group.append((place, tensor.clone() if keep else tensor))
            if len(group) >= place.group_size:
                places = [place for place, _ in waiting.pop(place.target)]
                check_group(places, "the update")
                yield places, {place.name: tensor for place, tensor in group}
    for group in waiting.values():
        check_group([place for place, _ in group], "the update")


def _pieces(places: list[Place], tensors: dict[str, Tensor]) -> Iterator[Piece]:
    shape, blocks = arrange(places, tensors)
    target = places[0].target
    given_as = places[0].name if len(places) == 1 else target
    if not shape or not math.prod(shape):
        yield _piece(target, given_as, shape, 0, Selection.of(shape).gather(blocks))
        return
    row_bytes = math.prod(shape[1:]) * blocks[0].values.element_size()
    step = max(1, BUCKET_BYTES // row_bytes)
    for first in range(0, shape[0], step):
        rows = Selection.of(shape, range(first, min(first + step, shape[0])))
        yield _piece(target, given_as, shape, first, rows.gather(blocks))


def _piece(target: str, given_as: str, shape: tuple[int, ...], first: int, rows: Tensor) -> Piece:
    dtype = str(rows.dtype).removeprefix("torch.")
    return Piece(target, given_as, shape, dtype, first, as_bytes(rows.cpu()).tobytes())


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
