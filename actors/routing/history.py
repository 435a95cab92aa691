"""The current weights, in a form that a replica which starts later can be brought to."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hocket.actors.replica import Replica
from hocket.actors.tasks import off_loop
from hocket.models.checkpoint import Checkpoint
from hocket.models.pieces import Piece


class StaleError(Exception):
    pass


@dataclass
class Draft:
    """An update that has not been accepted yet."""

    base: Checkpoint | None = None
    stamp: object = None
    tensors: dict[str, list[Path]] = field(default_factory=dict)


class History:
    """A checkpoint, and on disk the latest of each tensor that was sent by name since."""

    def __init__(self, base: Checkpoint | None) -> None:
        """With no `base` the weights are random. This blocks."""
        self._current = Draft(base, base and base.stamp())
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    @property
    def base(self) -> Checkpoint | None:
        return self._current.base

    def record(self, draft: Draft, part: Checkpoint | list[Piece]) -> None:
        """This blocks."""
        if isinstance(part, Checkpoint):
            draft.base, draft.stamp = part, part.stamp()
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="hocket-")
        for piece in part:
            path = Path(self._folder.name, str(next(self._numbers)))
            draft.tensors.setdefault(piece.name, []).append(path)
            path.write_bytes(msgspec.msgpack.encode(piece))

    def accept(self, draft: Draft) -> None:
        """Afterwards `draft` holds what it replaced, for `discard`."""
        current = self._current
        if draft.base:
            self._current, draft.tensors = Draft(draft.base, draft.stamp), current.tensors
        else:
            replaced = {name: current.tensors.get(name, []) for name in draft.tensors}
            current.tensors, draft.tensors = current.tensors | draft.tensors, replaced

    def discard(self, draft: Draft) -> None:
        for path in itertools.chain(*draft.tensors.values()):
            path.unlink(missing_ok=True)

    async def bring_up(self, replica: Replica, loaded: Checkpoint | None) -> None:
        """`loaded` is what the replica started from."""
        current = self._current
        if current.base and current.base is not loaded:
            await replica.load_weights([current.base])
        if current.base and await off_loop(current.base.stamp) != current.stamp:
            raise StaleError(
                f"{current.base.name} has changed since its weights were loaded, so no new replica "
                "can hold them; call update_weights"
            )
        if current.tensors:
            await replica.load_weights(self._pieces())

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _pieces(self) -> Iterator[list[Piece]]:
        for path in itertools.chain(*self._current.tensors.values()):
            yield [msgspec.msgpack.decode(path.read_bytes(), type=Piece)]
