"""New weights, checked and set aside while the old ones still serve, then written in place.

Nothing is set aside on the device: a checkpoint stays in its files, and this rank's slices of
named tensors go to temporary ones.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.models.pieces import Piece
from hocket.models.weights import EMBEDDING, HEAD, Weights, open_tensors, stores_another_head


class Update:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._open = weights, ExitStack()
        self._tied = HEAD not in weights.shapes
        self._stored: dict[str, Any] = {}
        self._spooled: dict[str, tuple[Path, torch.dtype, list[int]]] = {}
        self._folder = Path(self._open.enter_context(tempfile.TemporaryDirectory(prefix="hocket-")))

    def add(self, part: Checkpoint | list[Piece]) -> None:
        if isinstance(part, Checkpoint):
            self._stored = self._open.enter_context(open_tensors(part))
            self._weights.check_stored(self._stored, part.name)
        else:
            for piece in part:
                self._spool(piece)

    def check(self) -> None:
        """A `state_dict` lists a tied head beside the embedding. It must be the same tensor."""
        if not self._tied or EMBEDDING not in self._weights.bindings:
            return
        (rows,) = self._weights.bindings[EMBEDDING].index
        differs = stores_another_head(self._stored, rows)
        if HEAD in self._spooled:
            differs = EMBEDDING not in self._spooled or not self._read(HEAD).equal(
                self._read(EMBEDDING)
            )
        if differs:
            raise CheckpointError(f"{HEAD} is tied to {EMBEDDING} in this model, and must equal it")

    def write(self) -> None:
        if self._stored:
            self._weights.load(self._stored)
        for name in self._spooled.keys() & self._weights.bindings.keys():
            self._weights.bindings[name].write(self._read(name))

    def close(self) -> None:
        self._open.close()

    def _spool(self, piece: Piece) -> None:
        """A tensor's pieces come in the order of their rows."""
        name = EMBEDDING if self._tied and piece.name == HEAD else piece.name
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
        entry = self._folder / str(len(self._spooled)), dtype, [stop - start, *ours.shape[1:]]
        with self._spooled.setdefault(piece.name, entry)[0].open("ab") as file:
            file.write(ours.flatten().contiguous().view(torch.uint8).numpy().data)

    def _read(self, name: str) -> Tensor:
        path, dtype, shape = self._spooled[name]
        return torch.from_file(str(path), size=torch.Size(shape).numel(), dtype=dtype).view(shape)
