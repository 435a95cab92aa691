"""New weights, checked and set aside while the old ones still serve, then written in place.

Nothing is set aside on the device: a checkpoint stays in its pinned files, and this rank's slices
of named tensors go to temporary ones.
"""

from pathlib import Path

import torch
from torch import Tensor

from hocket.models.weights.bindings import (
    EMBEDDING,
    HEAD,
    Weights,
    open_tensors,
    stores_another_head,
)
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.names import is_spare
from hocket.models.weights.pieces import Piece
from hocket.models.weights.scratch import Scratch, naming_the_disk

_UNTIED = f"{HEAD} is tied to {EMBEDDING} in this model, and must equal it"


class Update:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._tied = HEAD not in weights.shapes
        self._checkpoint: Checkpoint | None = None
        self._spooled: dict[str, tuple[Path, torch.dtype, list[int]]] = {}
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
        if not self._tied or HEAD not in self._spooled:
            return
        if EMBEDDING not in self._spooled or not self._read(HEAD).equal(self._read(EMBEDDING)):
            raise CheckpointError(_UNTIED)

    def write(self) -> None:
        """After an error the weights may be half written, and must not serve."""
        bindings = self._weights.bindings
        if self._checkpoint:
            with open_tensors(self._checkpoint) as stored:
                for name, tensor in self._weights.slices(stored):
                    bindings[name].write(tensor)
        for name in self._spooled.keys() & bindings.keys():
            bindings[name].write(self._read(name))

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def _check_files(self, checkpoint: Checkpoint) -> None:
        weights = self._weights
        with open_tensors(checkpoint) as stored:
            weights.check_stored(stored, checkpoint.name)
            for name, tensor in weights.slices(stored):
                weights.check_values(stored[name].name, tensor)
            if self._tied and EMBEDDING in weights.bindings:
                (rows,) = weights.bindings[EMBEDDING].index
                if stores_another_head(stored, rows):
                    raise CheckpointError(_UNTIED)

    def _spool(self, piece: Piece) -> None:
        """A tensor's pieces come in the order of their rows."""
        name = EMBEDDING if self._tied and piece.name == HEAD else piece.name
        if is_spare(name, self._weights.spec):
            return
        self._weights.check(name, piece.shape, piece.dtype)
        if name not in self._weights.bindings:
            return
        rows, *columns = self._weights.bindings[name].index
        if not piece.first_row and piece.name in self._spooled:
            raise CheckpointError(f"{piece.name} is given twice")
        dtype = getattr(torch, piece.dtype)
        given = torch.frombuffer(bytearray(piece.data), dtype=dtype).view(-1, *piece.shape[1:])
        start, stop, _ = rows.indices(piece.shape[0])
        ours = given[
            slice(max(start - piece.first_row, 0), max(stop - piece.first_row, 0)), *columns
        ]
        self._weights.check_values(piece.given_as, ours)
        self._scratch = self._scratch or Scratch()
        path = self._scratch.path / str(len(self._spooled))
        entry = path, dtype, [stop - start, *ours.shape[1:]]
        with self._spooled.setdefault(piece.name, entry)[0].open("ab") as file:
            file.write(ours.flatten().contiguous().view(torch.uint8).numpy().data)

    def _read(self, name: str) -> Tensor:
        path, dtype, shape = self._spooled[name]
        return torch.from_file(str(path), size=torch.Size(shape).numel(), dtype=dtype).view(shape)
