"""The one owner of an engine's weights: their version, and what that version consists of.

A replica that starts later is brought to exactly this, or does not serve.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hocket.actors.replica import Replica
from hocket.actors.supervision.feed import Bucket
from hocket.actors.tasks import off_loop
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint
from hocket.models.weights.digests import digest_bytes, fingerprint_of
from hocket.models.weights.pieces import Piece
from hocket.models.weights.scratch import Scratch, naming_the_disk
from hocket.runtime.errors import EngineError


@dataclass(frozen=True)
class _Saved:
    """A piece of a tensor, on disk."""

    path: Path  # of its bucket
    piece: Piece[range]
    digest: str


_Tensors = dict[str, list[_Saved]]


@dataclass(frozen=True)
class Version:
    """A pinned checkpoint, and the latest of each tensor that was sent by name since."""

    number: int
    checkpoint: Checkpoint
    dummy: bool = False  # random weights stand in for the checkpoint's
    tensors: _Tensors = field(default_factory=dict)
    tokenizer: Checkpoint | None = None  # the files of the `tokenizer` setting
    superseded: bool = False  # the tensors leave nothing of the checkpoint's, which may then go

    @property
    def base(self) -> Checkpoint | None:
        """What a replica loads first."""
        return None if self.dummy or self.superseded else self.checkpoint

    def changed(self, earlier: _Tensors) -> _Tensors:
        """Those of its tensors that were sent after an earlier version's."""
        return {name: ours for name, ours in self.tensors.items() if ours is not earlier.get(name)}

    @property
    def digests(self) -> dict[str, str]:
        """By file, and by tensor that was sent."""
        sent = {
            name: digest_bytes("".join(piece.digest for piece in pieces).encode())
            for name, pieces in sorted(self.tensors.items())
        }
        files = self.tokenizer.digests if self.tokenizer else {}
        tokenizer = {f"tokenizer/{file}": digest for file, digest in files.items()}
        return self.checkpoint.digests | tokenizer | sent

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.digests)


@dataclass
class Change:
    """An update that has not been accepted yet."""

    checkpoint: Checkpoint | None = None
    tensors: _Tensors = field(default_factory=dict)
    superseding: list[str] | None = None  # the names that would leave nothing of a checkpoint


class History:
    def __init__(self, first: Version) -> None:
        self.current = first
        self._scratch: Scratch | None = None
        self._paths: set[Path] = set()
        self._numbers = itertools.count()
        self._closed = False

    def record(
        self, change: Change, info: ModelInfo, named: Iterable[tuple[str, Any]]
    ) -> Iterator[Bucket]:
        """Each step blocks. An engine's process has torch only if its caller has tensors."""
        from hocket.actors.supervision.saving import saved_buckets

        for bucket, digests in saved_buckets(info, named, self._new_file):
            for piece, digest in zip(bucket.pieces, digests, strict=True):
                change.tensors.setdefault(piece.name, []).append(_Saved(bucket.file, piece, digest))
            yield bucket

    def _new_file(self) -> Path:
        if self._closed:
            raise EngineError("the engine is closed")
        with naming_the_disk():
            self._scratch = self._scratch or Scratch()
        path = self._scratch.path / str(next(self._numbers))
        self._paths.add(path)
        return path

    def accept(self, change: Change, number: int) -> None:
        """The version before stays whole until `prune`, so it can be put back."""
        old = self.current
        if change.checkpoint:
            self.current = Version(number, change.checkpoint, tokenizer=old.tokenizer)
        else:
            tensors = old.tensors | change.tensors
            covered = change.superseding is not None and tensors.keys() >= set(change.superseding)
            self.current = replace(
                old, number=number, tensors=tensors, superseded=old.superseded or covered
            )

    def prune(self) -> None:
        """Removes every file that the current version does not need. This blocks."""
        needed = {piece.path for piece in itertools.chain(*self.current.tensors.values())}
        for path in self._paths - needed:
            path.unlink(missing_ok=True)
        self._paths = needed

    async def bring_up(self, replica: Replica, loaded: Checkpoint | None) -> None:
        """`loaded` is what the replica started from."""
        await self._load(replica, loaded, {})

    async def catch_up(self, replica: Replica, since: Version) -> None:
        """Writes what has changed since that version. No step may be running."""
        await self._load(replica, since.base, since.tensors)

    async def _load(self, replica: Replica, base: Checkpoint | None, held: _Tensors) -> None:
        current = self.current
        if current.base is not base and not current.superseded:
            if current.base is None:
                raise EngineError("it started from an update that was then refused")
            await replica.load_weights([current.base])
            await off_loop(current.base.verify_weights)
        if changed := current.changed(held):
            await replica.load_weights(_buckets(changed))

    def close(self) -> None:
        self._closed = True
        if self._scratch:
            self._scratch.close()


def _buckets(tensors: _Tensors) -> list[Bucket]:
    """In the order in which they were saved, which is that of each tensor's rows."""
    by_file: dict[Path, list[Piece[range]]] = defaultdict(list)
    for saved in itertools.chain(*tensors.values()):
        by_file[saved.path].append(saved.piece)
    return [Bucket(by_file[file], file) for file in sorted(by_file, key=lambda f: int(f.name))]
