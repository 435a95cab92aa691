"""New weights, checked and set aside while the old ones still serve, then written in place.

Nothing is set aside on the device: a checkpoint stays in its pinned files, and this rank's slices
of named tensors go to temporary ones.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from hocket.models.weights.bindings import Weights
from hocket.models.weights.buckets import as_bytes
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import kv_scale_kind
from hocket.models.weights.pieces import SAFETENSORS, Piece
from hocket.models.weights.places import Block
from hocket.models.weights.reader import Reader, SentTensors, open_tensors, untied_error
from hocket.models.weights.scratch import Scratch, naming_the_disk


@dataclass(frozen=True)
class _Spooled:
    """What this shard holds of one tensor, in a file."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    def write(self, first_row: int, rows: Tensor) -> None:
        """Not through a memory map, where a full disk would kill the process."""
        with self.path.open("r+b") as file:
            file.seek(first_row * math.prod(self.shape[1:]) * self.dtype.itemsize)
            file.write(as_bytes(rows.to(self.dtype)))

    def read(self) -> Tensor:
        size = math.prod(self.shape)
        return torch.from_file(str(self.path), size=size, dtype=self.dtype).view(self.shape)


class Update:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._ties = weights.ties_to_check()
        self._checkpoint: Checkpoint | None = None
        self._spooled: dict[str, _Spooled] = {}
        self._quantised: set[str] = set()  # those of `_spooled` that are files of their parts
        self._kv_scales: dict[str, Tensor] = {}
        self._scratch: Scratch | None = None

    def add(self, part: Checkpoint | list[Piece]) -> None:
        if isinstance(part, Checkpoint):
            self._check_files(part)
            self._checkpoint = part
            return
        with naming_the_disk():
            for piece in part:
                self._spool(piece)

    def check(self) -> None:
        """A `state_dict` lists a tied head beside the embedding. It must be the same tensor."""
        if self._kv_scales:
            self._weights.kv_scales.check(self._kv_scales, partial=True)
        spooled = self._spooled
        for alias, name in self._ties.items():
            if alias not in spooled:
                continue
            if name not in spooled or not spooled[alias].read().equal(spooled[name].read()):
                raise untied_error(alias, name)
        for name in sorted(self._quantised):
            cuts = self._cuts(name)
            for cut in cuts:
                self._weights.check_values(name, cut.name, cut.values)
            self._weights.bindings[name].check(cuts)

    def write(self) -> None:
        """After an error the weights may be half written, and must not serve."""
        weights = self._weights
        if self._checkpoint:
            with open_tensors(self._checkpoint) as stored:
                reader = Reader(stored, weights.naming, weights.quantisation)
                reader.write(weights, check_values=False)
        if self._kv_scales:
            weights.kv_scales.write(self._kv_scales, partial=True)
        for name, binding in weights.bindings.items():
            if name in self._spooled:
                binding.write(self._cuts(name))

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def _cuts(self, name: str) -> list[Block]:
        weights = self._weights
        if name not in self._quantised:
            values = self._spooled[name].read()
            return [Block(name, (0,) * values.ndim, values)]
        sent = SentTensors(load_file(self._spooled[name].path))
        binding = weights.bindings[name]
        reader = Reader(sent, weights.naming, weights.quantisation)
        return reader.cuts(weights, name, binding.held, binding.transposed)

    def _check_files(self, checkpoint: Checkpoint) -> None:
        with open_tensors(checkpoint) as stored:
            reader = Reader(stored, self._weights.naming, self._weights.quantisation)
            reader.check_names(self._weights)
            reader.check_values(self._weights)
            reader.check_ties(self._ties)

    def _spool(self, piece: Piece) -> None:
        weights = self._weights
        target = self._ties.get(piece.name, piece.name)
        if target not in weights.shapes:
            if kv_scale_kind(target) and piece.data:
                dtype = getattr(torch, piece.dtype)
                self._kv_scales[target] = torch.frombuffer(bytearray(piece.data), dtype=dtype)
                return
            if target in weights.naming.ties or weights.naming.may_be_unused(target):
                return
            raise CheckpointError(f"the model has no tensor {piece.given_as}")
        if piece.dtype != SAFETENSORS:
            weights.check_shape(target, piece.given_as, piece.shape)
        if target not in weights.bindings or not piece.data:
            return
        if not piece.first_row and piece.name in self._spooled:
            raise CheckpointError(f"{piece.name} is given twice")
        if piece.dtype == SAFETENSORS:
            self._quantised.add(piece.name)
            given = torch.frombuffer(bytearray(piece.data), dtype=torch.uint8)
            self._file(piece.name, torch.uint8, piece.shape).write(piece.first_row, given)
            return
        held = weights.bindings[target].held
        dtype = getattr(torch, piece.dtype)
        file = self._file(piece.name, dtype, held.shape)
        given = torch.frombuffer(bytearray(piece.data), dtype=dtype).view(-1, *piece.shape[1:])
        for first_row, rows in held.rows_of(piece.first_row, given):
            weights.check_values(target, piece.given_as, rows)
            file.write(first_row, rows)

    def _file(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> _Spooled:
        if name not in self._spooled:
            self._scratch = self._scratch or Scratch()
            path = self._scratch.path / str(len(self._spooled))
            path.touch()
            self._spooled[name] = _Spooled(path, dtype, shape)
        return self._spooled[name]
