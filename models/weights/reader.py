"""Reads a shard's slices from a checkpoint, and opens only the files that hold them.

Names are checked on every shard, against the list of all tensors. A shape and its values are
checked by the shards that read them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hocket.models.quantisation import Quantisation
from hocket.models.weights.bindings import Selection, Weights
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.formats.parts import part_of
from hocket.models.weights.formats.tensors import LogicalTensors
from hocket.models.weights.names import is_spare
from hocket.models.weights.places import Block, Naming, Place, arrange, check_group

_NAMED = 5  # tensors, in one message
_MAPPED_VALUES = 1 << 25  # that are read before the files are let go of


class StoredTensors(Mapping[str, Tensor]):
    """Views of files that are mapped into memory. A file is fetched when it is first asked for."""

    def __init__(self, checkpoint: Checkpoint, stays_mapped: bool = False) -> None:
        """With `stays_mapped`, a second pass over the tensors meets no page fault."""
        self.stays_mapped = stays_mapped
        self.origin = checkpoint.name
        self._checkpoint = checkpoint
        self._files = checkpoint.tensor_files()
        self._opened: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, name: str) -> Tensor:
        file = self._files[name]
        with self._checkpoint.naming_the_file(file):
            if file not in self._opened:
                self._opened[file] = self._open(file)
            return self._opened[file].get_tensor(name)

    def release(self) -> None:
        """Pages that were read count as this process's memory until the last view is gone."""
        if not self.stays_mapped:
            self._opened.clear()

    def _open(self, file: str) -> Any:
        opened = self._checkpoint.open_file(file, "pt")
        for name in opened.keys():  # noqa: SIM118
            if name not in self._files and not is_spare(name):
                raise CheckpointError(f"{file} of {self.origin} has {name}, which its index lacks")
        return opened


class SentTensors(dict[str, Tensor]):
    """In place of `StoredTensors`, for some that an update has sent by name."""

    origin = "the update"
    stays_mapped = False

    def release(self) -> None:
        pass


@contextmanager
def open_tensors(checkpoint: Checkpoint) -> Iterator[StoredTensors]:
    """What was read may be trusted only once this has ended without an error."""
    with checkpoint.unchanged():
        stored = StoredTensors(checkpoint)
        try:
            yield stored
        finally:
            stored.release()


class Reader:
    """Stored tensors under the names of one model."""

    def __init__(
        self,
        stored: StoredTensors | SentTensors,
        naming: Naming,
        quantisation: Quantisation | None = None,
    ) -> None:
        self._stored = stored
        self._tensors = LogicalTensors(stored, quantisation)
        self._naming = naming
        self._views: dict[str, list[Block]] = {}  # by binding, so that a second pass only copies
        places = defaultdict(list)
        for name in sorted(self._tensors):
            for place in naming.places(name):
                places[place.target].append(place)
        self._places: dict[str, list[Place]] = dict(places)
        for alias, name in naming.ties.items():  # A shared tensor may be saved under any name.
            if name not in self._places and alias in self._places:
                self._places[name] = self._places.pop(alias)

    @property
    def is_quantised(self) -> bool:
        return bool(self._tensors.layers)

    def differs(self, alias: str) -> bool:
        """Whether a tied tensor is stored twice, with different values. All ranks agree on it."""
        if alias not in self._places:
            return False
        return not torch.equal(self._whole(alias), self._whole(self._naming.ties[alias]))

    def check_names(self, weights: Weights) -> None:
        """That every tensor of the model is stored once, and that no other is."""
        origin = self._stored.origin
        for target in weights.shapes:
            if target not in weights.zero_if_absent:
                self._places_of(target)
        left = self._places.keys() - weights.shapes.keys() - self._naming.ties.keys()
        left = {target for target in left if not self._naming.may_be_unused(target)}
        left = {target for target in left if not self._is_idle_bias(weights, target)}
        if unused := sorted({place.name for target in left for place in self._places[target]}):
            more = f" and {len(unused) - _NAMED} more" if len(unused) > _NAMED else ""
            raise CheckpointError(
                f"{origin} has tensors that no layer of its config.json uses: "
                f"{', '.join(unused[:_NAMED])}{more}"
            )

    def check_ties(self, aliases: Iterable[str]) -> None:
        for alias in aliases:
            if self.differs(alias):
                raise untied_error(alias, self._naming.ties[alias])

    def check_values(self, weights: Weights) -> None:
        weights.kv_scales.check(self._stored)
        for target, cuts in self._cuts(weights):
            for cut in cuts:
                weights.check_values(target, cut.name, cut.values)
            binding = weights.bindings[target]
            binding.check(cuts)
            binding.check_rounding(cuts, self.is_quantised)

    def write(self, weights: Weights, check_values: bool) -> None:
        """Checking here reads each file once, but an error leaves the weights half written."""
        weights.kv_scales.write(self._stored)
        for target, cuts in self._cuts(weights):
            if check_values:
                for cut in cuts:
                    weights.check_values(target, cut.name, cut.values)
            binding = weights.bindings[target]
            binding.prepare(partial(self.cuts, weights))
            binding.write(cuts)

    def cuts(self, weights: Weights, target: str, held: Selection, transposed: bool) -> list[Block]:
        """Views of what is held of one of the model's tensors."""
        places = [
            place
            for place in self._places_of(target)
            if place.expert is None or held.has_row(place.expert.number)
        ]
        if not places:
            return []
        shape, blocks = self._arrange(places, transposed)
        name = places[0].name
        if places[0].group_size > 1:
            name = f"{target}, which is made of {name} and others,"
        weights.check_shape(target, name, shape)
        return [cut for block in blocks for cut in held.cut(block)]

    def _cuts(self, weights: Weights) -> Iterator[tuple[str, list[Block]]]:
        """For each binding, what it holds."""
        mapped = 0
        for target, binding in weights.bindings.items():
            if target in weights.zero_if_absent and target not in self._places:
                shape = binding.held.shape
                yield target, [Block(target, (0,) * len(shape), torch.zeros(shape))]
                continue
            cuts = self._views.get(target)
            if cuts is None:
                cuts = self.cuts(weights, target, binding.held, binding.transposed)
            if self._stored.stays_mapped and all(_is_stored(cut) for cut in cuts):
                self._views[target] = cuts
            yield target, list(map(_contiguous, cuts))
            mapped += math.prod(binding.held.shape)
            if mapped > _MAPPED_VALUES:
                self._stored.release()
                mapped = 0

    def _places_of(self, target: str) -> list[Place]:
        if target not in self._places:
            raise self._lack(target)
        check_group(self._places[target], self._stored.origin)
        return self._places[target]

    def _lack(self, target: str) -> CheckpointError:
        message = f"{self._stored.origin} lacks the tensor {target}"
        for other, places in self._places.items():
            part = part_of(other)
            if part and part[0] == target:
                return CheckpointError(
                    f"{message}. It has {places[0].name} of a quantised layer, but that layer's "
                    "codes are missing, or no config declares their format"
                )
        return CheckpointError(message)

    def _arrange(
        self, places: list[Place], transposed: bool
    ) -> tuple[tuple[int, ...], list[Block]]:
        tensors = {place.name: self._tensors.get(place.name, transposed) for place in places}
        return arrange(places, tensors)

    def _whole(self, target: str) -> Tensor:
        shape, blocks = self._arrange(self._places_of(target), transposed=False)
        return Selection.of(shape).gather(blocks)

    def _is_idle_bias(self, weights: Weights, target: str) -> bool:
        """AutoGPTQ stores zeros for layers that have no bias. Those who hold the layer look."""
        name = self._places[target][0].name
        if "qweight" not in self._tensors.layers.get(_weight_beside(name), ()):
            return False
        return _weight_beside(target) not in weights.bindings or not self._stored[name].any()


def _weight_beside(bias: str) -> str:
    return bias.removesuffix(".bias") + ".weight"


def _is_stored(cut: Block) -> bool:
    """Not what is unpacked or rearranged, which may have memory of its own."""
    return isinstance(cut.values, Tensor) and not cut.values.untyped_storage().resizable()


def _contiguous(cut: Block) -> Block:
    return replace(cut, values=cut.values.contiguous()) if isinstance(cut.values, Tensor) else cut


def untied_error(alias: str, name: str) -> CheckpointError:
    return CheckpointError(f"{alias} is tied to {name} in this model, and must equal it")
