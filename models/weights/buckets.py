"""Named tensors, put in the model's own layout and cut by rows into buckets of bounded size."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hocket.models.quantisation import Quantisation
from hocket.models.weights.bindings import Selection
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.distributed import whole_tensor
from hocket.models.weights.flat import as_bytes, padded_size
from hocket.models.weights.formats.parts import part_of, quantised_layers, scales_activations
from hocket.models.weights.names import kv_scale_kind
from hocket.models.weights.pieces import SAFETENSORS, Piece
from hocket.models.weights.places import Naming, Place, arrange, check_group

BUCKET_BYTES = 32 << 20

# A name that the model knows, and the tensors that stand for it: itself, or its quantised parts.
_Given = tuple[str, dict[str, Tensor]]


def buckets(
    named: Iterable[tuple[str, Any]], naming: Naming, quantisation: Quantisation | None = None
) -> Iterator[list[Piece[Tensor]]]:
    """A bucket's pieces are on one device, and may be views of the given tensors.

    With no tensors at all, this raises.
    """
    # A generator may fill one buffer again for each tensor that it yields.
    keep = Tensor.detach if isinstance(named, Collection) else Tensor.clone
    given = _whole_tensors(named)
    if quantisation and not quantisation.on_load:
        given = _with_quantised_layers(given, keep)
    bucket: list[Piece[Tensor]] = []
    size = 0
    for places, tensors in _groups(given, naming, keep):
        is_plain = tensors.keys() == {place.name for place in places}
        for piece in _pieces(places, tensors) if is_plain else _file_pieces(places, tensors):
            is_full = size + len(piece.data) > BUCKET_BYTES
            if bucket and (is_full or piece.data.device != bucket[0].data.device):
                yield bucket
                bucket = []
                size = 0
            bucket.append(piece.having(keep(piece.data)))
            size += padded_size(len(piece.data))
    if not bucket:
        raise CheckpointError("no tensors of the model were given")
    yield bucket


def _whole_tensors(named: Iterable[tuple[str, Any]]) -> Iterator[_Given]:
    for entry in named:
        match entry:
            case (str() as name, Tensor() as tensor):
                yield name, {name: whole_tensor(name, tensor)}
            case _:
                raise CheckpointError("expected a checkpoint, or pairs of a name and a tensor")


def _with_quantised_layers(
    given: Iterable[_Given], keep: Callable[[Tensor], Tensor]
) -> Iterator[_Given]:
    """These come last, since only the end shows that a layer has no further parts."""
    waiting = {}
    for name, tensors in given:
        if part_of(name) or tensors[name].element_size() == 1:
            waiting[name] = keep(tensors[name])
        elif kv_scale_kind(name) or not scales_activations(name):
            yield name, tensors
    for name, parts in quantised_layers(waiting).items():
        yield name, {part: waiting.pop(part) for part in sorted(parts.values())}
    for name, tensor in waiting.items():
        if not scales_activations(name):
            yield name, {name: tensor}


def _groups(
    given: Iterable[_Given], naming: Naming, keep: Callable[[Tensor], Tensor]
) -> Iterator[tuple[list[Place], dict[str, Tensor]]]:
    """The tensors that make each of the model's, as soon as all of them have come."""
    waiting: dict[str, list[Place]] = defaultdict(list)
    kept: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensors in given:
        as_kv_scale = [Place(name, name)] if kv_scale_kind(name) else []
        places = naming.places(name) or as_kv_scale
        if len(places) > 1 and list(tensors) != [name]:
            raise CheckpointError(
                f"{name} is quantised, and the model holds it in parts: send it in 16 bits, "
                "or in a checkpoint"
            )
        for place in places:
            group = waiting[place.target]
            group.append(place)
            for part, tensor in tensors.items():
                kept[place.target][part] = keep(tensor) if place.group_size > 1 else tensor
            if len(group) >= place.group_size:
                check_group(group, "the update")
                yield waiting.pop(place.target), kept.pop(place.target)
    for group in waiting.values():
        check_group(group, "the update")


def _file_pieces(places: list[Place], tensors: dict[str, Tensor]) -> Iterator[Piece[Tensor]]:
    """The shards read these as they read a checkpoint, so codes and scales arrive unchanged."""
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    file = torch.frombuffer(bytearray(safetensors.torch.save(copies)), dtype=torch.uint8)
    for first in range(0, len(file), BUCKET_BYTES):
        data = file[first : first + BUCKET_BYTES]
        yield Piece(places[0].target, places[0].name, (len(file),), SAFETENSORS, first, data)


def _pieces(places: list[Place], tensors: dict[str, Tensor]) -> Iterator[Piece[Tensor]]:
    shape, blocks = arrange(places, tensors)
    target = places[0].target
    given_as = places[0].name if len(places) == 1 else target
    if not shape or not math.prod(shape):
        yield _piece(target, given_as, shape, 0, Selection.of(shape).gather(blocks))
        return
    row_bytes = math.prod(shape[1:]) * tensors[places[0].name].element_size()
    step = max(1, BUCKET_BYTES // row_bytes)
    for first in range(0, shape[0], step):
        rows = Selection.of(shape, range(first, min(first + step, shape[0])))
        yield _piece(target, given_as, shape, first, rows.gather(blocks))


def _piece(
    target: str, given_as: str, shape: tuple[int, ...], first: int, rows: Tensor
) -> Piece[Tensor]:
    dtype = str(rows.dtype).removeprefix("torch.")
    return Piece(target, given_as, shape, dtype, first, as_bytes(rows))
