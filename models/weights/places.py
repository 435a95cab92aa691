"""Where stored tensors go in a model's own, which may have other names and other layouts.

Views are made here, so that nothing is read from a file that is mapped into memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats.packed import Packed

_EXPERT = re.compile(r"(?<=experts\.)\d+")


class Slot(NamedTuple):
    """One of `total` tensors that lie side by side."""

    number: int
    total: int


ALONE = Slot(0, 1)


@dataclass(frozen=True)
class Place:
    """A stored tensor as the whole of one of the model's, or as a part of it."""

    name: str  # as it is stored
    target: str  # the model's name for it
    view: Callable[..., Any] | None = None  # picks or rearranges what belongs there
    expert: Slot | None = None  # where the target is a stack of experts that are stored apart
    joined: Slot = ALONE  # among those that are given to `view`, or else joined along `dim`
    dim: int = 0

    @property
    def group_size(self) -> int:
        """How many stored tensors make the target."""
        return self.joined.total * (self.expert.total if self.expert else 1)


class Naming(Protocol):
    """The names under which one model's tensors may come."""

    head: str  # the name of the output head's matrix
    ties: dict[str, str]  # for each further name of a shared tensor, the name that is bound
    buffers: dict[str, Tensor]  # those that are stored, as they are before any load

    def places(self, name: str) -> list[Place]:
        """Empty for a known spare. An unknown tensor gets a target that no layer binds."""

    def may_be_unused(self, target: str) -> bool:
        """Whether a tensor that no layer has bound is known to have no part in the results."""


@dataclass(frozen=True)
class Block:
    """A box within one of the model's tensors."""

    name: str  # of the stored tensor that it is from
    start: tuple[int, ...]
    values: Tensor | Packed

    @property
    def tensor(self) -> Tensor:
        """Its values, where they are known to be plain."""
        assert isinstance(self.values, Tensor)
        return self.values


def check_group(places: Sequence[Place], origin: str) -> None:
    """Whether these are exactly the stored tensors that make one target."""
    first = places[0]
    taken: dict[tuple[Slot | None, Slot], Place] = {}
    for place in places:
        same_layout = place.group_size == first.group_size
        other = taken.setdefault((place.expert, place.joined), place) if same_layout else first
        if other is not place:
            raise CheckpointError(f"{origin} has one tensor as both {other.name} and {place.name}")
    if len(places) == first.group_size:
        return
    for place in places:
        total = place.expert.total if place.expert else 0
        for expert in range(total):
            if (Slot(expert, total), place.joined) not in taken:
                missing = _EXPERT.sub(str(expert), place.name, count=1)
                raise CheckpointError(f"{origin} lacks the tensor {missing}")
    raise CheckpointError(
        f"{origin} lacks a tensor that is joined with {first.name} to make {first.target}"
    )


def arrange(
    places: Sequence[Place], stored: Mapping[str, Tensor | Packed]
) -> tuple[tuple[int, ...], list[Block]]:
    """The shape of one target, and its blocks. `places` may leave whole experts out."""
    experts: dict[Slot | None, list[Place]] = defaultdict(list)
    for place in sorted(places, key=lambda place: place.joined):
        experts[place.expert].append(place)
    shapes: dict[tuple[int, ...], str] = {}
    blocks: list[Block] = []
    for expert, parts in experts.items():
        shape, joined = _join(parts, stored)
        if expert:
            shape = (expert.total, *shape)
            joined = [
                Block(block.name, (expert.number, *block.start), block.values.unsqueeze(0))
                for block in joined
            ]
        shapes.setdefault(shape, " with ".join(part.name for part in parts))
        blocks += joined
    if len(shapes) > 1:
        found = " but ".join(f"{name} has shape {shape[1:]}" for shape, name in shapes.items())
        raise CheckpointError(found)
    return next(iter(shapes)), blocks


def _join(
    parts: Sequence[Place], stored: Mapping[str, Tensor | Packed]
) -> tuple[tuple[int, ...], list[Block]]:
    views = [stored[part.name] for part in parts]
    if parts[0].view:
        views = [parts[0].view(*views)]
    if len(views) == 1:
        return tuple(views[0].shape), [Block(parts[0].name, (0,) * views[0].ndim, views[0])]
    dim = parts[0].dim
    before = views[0].shape[:dim]
    after = views[0].shape[dim + 1 :]
    length = 0
    blocks = []
    for part, view in zip(parts, views, strict=True):
        if view.ndim <= dim or view.shape[:dim] != before or view.shape[dim + 1 :] != after:
            raise CheckpointError(
                f"{part.name} has shape {tuple(view.shape)}, which cannot be joined with "
                f"{tuple(views[0].shape)} of {parts[0].name}"
            )
        start = tuple(length if axis == dim else 0 for axis in range(view.ndim))
        blocks.append(Block(part.name, start, view))
        length += view.shape[dim]
    return (*before, length, *after), blocks
