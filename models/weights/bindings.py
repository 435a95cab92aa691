"""A shard's storage, bound to the names of the model's tensors and to its part of each."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from hocket.models.formats import Format
from hocket.models.kernels.ops import Matrix, Ops, Stack
from hocket.models.quantisation import Quantisation
from hocket.models.weights.checkpoint import CheckpointError
from hocket.models.weights.formats.packed import Packed
from hocket.models.weights.kv_scales import KvScales
from hocket.models.weights.places import Block, Naming

if TYPE_CHECKING:
    from hocket.models.adapters.sites import Site

Part = range | tuple[range, ...]  # of one dimension; several ranges are joined in their order


@dataclass(frozen=True)
class Selection:
    """Some ranges of each dimension of a tensor, which together make a smaller tensor."""

    ranges: tuple[tuple[range, ...], ...]

    @classmethod
    def of(cls, shape: Sequence[int], *part: Part) -> Self:
        """`part` is for the leading dimensions. The others are selected whole."""
        parts = [*part, *map(range, shape[len(part) :])]
        return cls(tuple((each,) if isinstance(each, range) else each for each in parts))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.ranges)

    def has_row(self, row: int) -> bool:
        return any(row in rows for rows in self.ranges[0])

    def cut(self, block: Block) -> Iterator[Block]:
        """Views of what is selected from `block`, each with its start in the smaller tensor."""
        overlaps = map(_overlaps, self.ranges, block.start, block.values.shape)
        for box in itertools.product(*overlaps):
            start = tuple(first for first, _ in box)
            yield Block(block.name, start, block.values[tuple(index for _, index in box)])

    def join(self, cuts: Sequence[Block]) -> Tensor:
        """The smaller tensor, from cuts that fill it. Quantised ones are dequantised."""
        if not cuts:
            return torch.empty(self.shape)
        plain = [_plain(cut.values) for cut in cuts]
        if len(cuts) == 1:
            return plain[0].contiguous()
        dtype = reduce(torch.promote_types, (values.dtype for values in plain))
        joined = plain[0].new_empty(self.shape, dtype=dtype)
        for cut, values in zip(cuts, plain, strict=True):
            sides = zip(cut.start, values.shape, strict=True)
            joined[tuple(slice(first, first + size) for first, size in sides)] = values
        return joined

    def gather(self, blocks: Iterable[Block]) -> Tensor:
        return self.join([cut for block in blocks for cut in self.cut(block)])


def _plain(values: Tensor | Packed) -> Tensor:
    return values.dequantise() if isinstance(values, Packed) else values


def _overlaps(ranges: Sequence[range], start: int, size: int) -> list[tuple[int, slice]]:
    """Of a block's side with the ranges: where each begins once they are joined, and its index."""
    overlaps = []
    offset = 0
    for span in ranges:
        first = max(span.start, start)
        stop = min(span.stop, start + size)
        if first < stop:
            overlaps.append((offset + first - span.start, slice(first - start, stop - start)))
        offset += len(span)
    return overlaps


# Cuts that fill a selection of the tensor with this name, which may be a transposed matrix.
Read = Callable[[str, Selection, bool], list[Block]]


@dataclass(frozen=True)
class Binding:
    """Its functions are given cuts that fill what is held, as they are stored."""

    held: Selection
    write: Callable[[Sequence[Block]], object]
    check: Callable[[Sequence[Block]], object] = lambda _: None  # whether `write` can take them
    # For a checkpoint's cuts, and whether it has any quantised tensor: that a replica which starts
    # from it would hold the values that `write` leaves.
    check_rounding: Callable[[Sequence[Block], bool], object] = lambda *_: None
    transposed: bool = False  # it is a matrix, which the model has as [inputs, outputs]
    # Before `write`, if every tensor is about to be written from a checkpoint, which it may read.
    prepare: Callable[[Read], object] = lambda _: None
    # Changes plain cuts, in place, to the values that quantising them gives.
    round: Callable[[Sequence[Block]], object] = lambda _: None


class AdapterRoom(NamedTuple):
    places: int  # for as many adapters as a step may have
    rank: int


class Weights:
    """Layers allocate their storage and `bind` it to tensor names; each binding then fills it."""

    # The loader sets these before it builds the model.
    naming: Naming
    dtype: torch.dtype  # of the weights, which on a CPU is not that of the activations
    holds_head: bool
    quantisation: Quantisation | None = None
    # While it is built from quantised tensors: `Reader.cuts`, which shows each matrix its format.
    stored: Read | None = None
    adapter_room: AdapterRoom | None = None

    def __init__(self, ops: Ops, fp8_kv: bool = False) -> None:
        self.ops = ops
        self.kv_scales = KvScales(wanted=fp8_kv)
        self.bindings: dict[str, Binding] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of other shards' tensors too
        self.zero_if_absent: set[str] = set()  # a checkpoint may leave these out
        self.buffers: set[str] = set()  # a native model's tensors that are not trained
        self.dropped: set[str] = set()  # by a sleep, and not written since
        self.sites: list[Site] = []  # where adapters add their products, if there is room for any

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, device=self.ops.device, dtype=dtype or self.ops.dtype)

    def kv_scale_storage(self, *shape: int) -> Tensor | None:
        """None unless the KV cache is in fp8. It is filled in place, so that graphs stay valid."""
        return self.zeros(*shape, dtype=torch.float32) if self.kv_scales.wanted else None

    def matrix(self, outputs: int, inputs: int, format: Format | None) -> Matrix:
        return self.ops.matrix(outputs, inputs, format)

    def stack(self, count: int, outputs: int, inputs: int, format: Format | None) -> Stack:
        return self.ops.stack(count, outputs, inputs, format)

    def only_if(self, held: bool) -> "Weights":
        """A layer that another shard holds is built for its tensors' names and shapes alone."""
        return self if held else _Elsewhere(self)

    @contextmanager
    def adaptable_if(self, adaptable: bool) -> Iterator[None]:
        """Around the building of layers, whose rows must be the step's to take adapters."""
        room = self.adapter_room
        self.adapter_room = room if adaptable else None
        try:
            yield
        finally:
            self.adapter_room = room

    def expect(self, name: str, shape: Sequence[int]) -> None:
        """The model has this tensor, whichever shard holds it."""
        self.shapes[name] = tuple(shape)

    def bind(
        self, name: str, shape: Sequence[int], write: Callable[[Tensor], object], *part: Part
    ) -> None:
        """`part` gives this rank's ranges in the leading dimensions; it holds the others whole.

        `write` is given exactly that, as plain numbers. Matrices are bound in matrices.py.
        """
        self.expect(name, shape)
        held = Selection.of(shape, *part)
        self.bindings[name] = Binding(held, lambda cuts: write(held.join(cuts)))

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """New storage, bound to a tensor of which every rank holds all."""
        storage = self.zeros(*shape, dtype=dtype)
        self.bind(name, shape, storage.copy_)
        return storage

    def note_dropped(self) -> None:
        """The matrices have lost their values. No tensor counts until an update writes it."""
        self.dropped.update(self.bindings)

    def ties_to_check(self) -> dict[str, str]:
        """Only the last stage knows whether a stored head has undone its tie."""
        return {
            alias: name
            for alias, name in self.naming.ties.items()
            if name in self.bindings and (self.holds_head or alias != self.naming.head)
        }

    def check_shape(self, target: str, name: str, shape: tuple[int, ...]) -> None:
        """Here and below, `name` is what the user calls the tensor."""
        if shape != self.shapes[target]:
            raise CheckpointError(f"{name} has shape {shape}, not {self.shapes[target]}")

    def check_values(self, target: str, name: str, values: Tensor | Packed) -> None:
        if isinstance(values, Packed):
            values.check_values()
            return
        buffer = self.naming.buffers.get(target)
        if buffer is not None and not buffer.is_floating_point():
            return
        if not values.is_floating_point() or values.element_size() == 1:
            dtype = str(values.dtype).removeprefix("torch.")
            raise CheckpointError(
                f"{name} is {dtype}, but comes with no scales of a quantisation that the "
                "checkpoint declares"
            )
        extremes = torch.stack(values.aminmax())  # A NaN anywhere shows in both.
        if not extremes.isfinite().all():
            raise CheckpointError(f"{name} holds NaN or infinite values")
        if not extremes.to(self.dtype).isfinite().all():
            dtype = str(self.dtype).removeprefix("torch.")
            raise CheckpointError(
                f"{name} holds values up to {extremes.abs().max().item():.3g}, which "
                f"{dtype} cannot: choose a wider dtype"
            )


class _Elsewhere(Weights):
    """Its storage is empty, and what is built on it never runs."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.ops)
        self.shapes = weights.shapes
        self.buffers = weights.buffers

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, device="meta")

    def matrix(self, outputs: int, inputs: int, format: Format | None) -> Matrix:
        return super().matrix(0, 2, None)

    def stack(self, count: int, outputs: int, inputs: int, format: Format | None) -> Stack:
        return super().stack(0, 0, 2, None)
