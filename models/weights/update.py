"""New weights, checked and set aside while the old ones still serve, then written in place.

What was checked stays mapped, or on the device, until it is written. So the write meets no page
fault, and is one pass over memory.
"""

from collections import defaultdict

import torch
from safetensors.torch import load
from torch import Tensor

from hocket.models.weights.bindings import Weights
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import kv_scale_kind
from hocket.models.weights.pieces import SAFETENSORS, Piece
from hocket.models.weights.places import Block
from hocket.models.weights.reader import Reader, SentTensors, StoredTensors, untied_error
from hocket.models.weights.staging import Keep, finish


class Update:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._ties = weights.ties_to_check()
        self._checkpoint: tuple[Checkpoint, Reader] | None = None
        self._devices: set[torch.device] = set()
        self._given: set[str] = set()
        self._plain: dict[str, list[Block]] = defaultdict(list)  # cuts of what this shard holds
        self._quantised: dict[str, list[Tensor]] = defaultdict(list)  # files of their parts
        self._kv_scales: dict[str, Tensor] = {}

    def add(self, part: Checkpoint | list[Piece[Tensor]], keep: Keep = list) -> None:
        """Without `keep`, the pieces' data must stay as it is until the write."""
        if isinstance(part, Checkpoint):
            self._checkpoint = part, self._check_files(part)
            return
        cuts = [(piece, *cut) for piece in part for cut in self._held_of(piece)]
        if not cuts:
            return
        pieces, starts, views = zip(*cuts, strict=True)
        for piece, start, kept in zip(pieces, starts, keep(list(views)), strict=True):
            self._devices.add(kept.device)
            if piece.dtype == SAFETENSORS:
                self._quantised[piece.name].append(kept)
            else:
                self._weights.check_values(self._target(piece), piece.given_as, kept)
                self._plain[piece.name].append(Block(piece.name, start, kept))

    def check(self) -> None:
        """A `state_dict` lists a tied head beside the embedding. It must be the same tensor."""
        if self._kv_scales:
            self._weights.kv_scales.check(self._kv_scales, partial=True)
        for alias, name in self._ties.items():
            if alias in self._given and not (name in self._given and self._are_equal(alias, name)):
                raise untied_error(alias, name)
        for name in sorted(self._quantised.keys() & self._weights.bindings.keys()):
            cuts = self._cuts(name)
            for cut in cuts:
                self._weights.check_values(name, cut.name, cut.values)
            self._weights.bindings[name].check(cuts)

    def write(self) -> None:
        """After an error the weights may be half written, and must not serve."""
        weights = self._weights
        if self._checkpoint:
            checkpoint, reader = self._checkpoint
            with checkpoint.unchanged():
                reader.write(weights, check_values=False)
            weights.dropped.clear()
        if self._kv_scales:
            weights.kv_scales.write(self._kv_scales, partial=True)
        for name, binding in weights.bindings.items():
            if name in self._plain or name in self._quantised:
                binding.write(self._cuts(name))
                weights.dropped.discard(name)
        for device in self._devices:  # What was set aside there is freed next.
            finish(device)

    def close(self) -> None:
        self._checkpoint = None
        self._plain.clear()
        self._quantised.clear()

    def _cuts(self, name: str) -> list[Block]:
        weights = self._weights
        if name not in self._quantised:
            return self._plain[name]
        sent = SentTensors(load(self._file(name).numpy().tobytes()))
        binding = weights.bindings[name]
        reader = Reader(sent, weights.naming, weights.quantisation)
        return reader.cuts(weights, name, binding.held, binding.transposed)

    def _file(self, name: str) -> Tensor:
        return torch.cat([part.cpu() for part in self._quantised[name]])

    def _are_equal(self, alias: str, name: str) -> bool:
        if alias in self._quantised or name in self._quantised:
            are_both = alias in self._quantised and name in self._quantised
            return are_both and self._file(alias).equal(self._file(name))
        first = self._plain.get(alias, [])
        second = self._plain.get(name, [])
        if [cut.start for cut in first] != [cut.start for cut in second]:  # Their dtypes differ.
            held = self._weights.bindings[name].held
            return held.join(first).cpu().equal(held.join(second).cpu())
        pairs = zip(first, second, strict=True)
        return all(
            ours.tensor.equal(theirs.tensor.to(ours.tensor.device)) for ours, theirs in pairs
        )

    def _check_files(self, checkpoint: Checkpoint) -> Reader:
        with checkpoint.unchanged():
            stored = StoredTensors(checkpoint, stays_mapped=True)
            reader = Reader(stored, self._weights.naming, self._weights.quantisation)
            reader.check_names(self._weights)
            reader.check_values(self._weights)
            reader.check_ties(self._ties)
        return reader

    def _target(self, piece: Piece[Tensor]) -> str:
        return self._ties.get(piece.name, piece.name)

    def _held_of(self, piece: Piece[Tensor]) -> list[tuple[tuple[int, ...], Tensor]]:
        """Views of what this shard holds of it, each after its start."""
        weights = self._weights
        target = self._target(piece)
        if target not in weights.shapes:
            if kv_scale_kind(target) and len(piece.data):
                scales = piece.data.view(getattr(torch, piece.dtype))
                self._kv_scales[target] = scales.to("cpu", copy=True)
                return []
            if target in weights.naming.ties or weights.naming.may_be_unused(target):
                return []
            raise CheckpointError(f"the model has no tensor {piece.given_as}")
        if piece.dtype != SAFETENSORS:
            weights.check_shape(target, piece.given_as, piece.shape)
        if target not in weights.bindings or not len(piece.data):
            return []
        if not piece.first_row and piece.name in self._given:
            raise CheckpointError(f"{piece.name} is given twice")
        self._given.add(piece.name)
        if piece.dtype == SAFETENSORS:
            return [((), piece.data)]
        shape = (-1, *piece.shape[1:]) if piece.shape else ()
        rows = piece.data.view(getattr(torch, piece.dtype)).view(shape)
        start = tuple(0 if axis else piece.first_row for axis in range(rows.ndim))
        cuts = weights.bindings[target].held.cut(Block(target, start, rows))
        return [(cut.start, cut.tensor) for cut in cuts]
